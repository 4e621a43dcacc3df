//! Every metric, from a sample of what each program serves at `/metrics`.

use std::collections::BTreeSet;

use super::{code, codes, sentence, table};
use crate::{agent, api_proxy, operator, proxy, witness};

const INTRODUCTION: &str = "# Metrics

Each program serves these at `/metrics`. [Monitoring](../guides/monitoring.md) sets up the scraping, and
[Alerts](alerts.md) lists the rules that come with the chart.
";

const OF_A_PROXY: &str = "The traffic counters live in the kernel, so they survive a restart of the process. When they cannot be read,
their series are absent and never zero. A policy is counted like a Service of its name, and its pings count as `udp`.
[Forwarding](../forwarding.md#drop-reasons) explains each `reason` of a drop. Only a proxy with floating addresses has
the metrics about them, and those start from zero with each process.

";

pub fn page() -> String {
    let programs = [
        ("Proxy", OF_A_PROXY, 9002, proxy::metrics::specimen()),
        ("Operator", "", 9004, operator::metrics::specimen()),
        ("Agent", "", 9009, agent::health::specimen()),
        ("Witness", "", 9003, witness::metrics::specimen()),
        ("API proxy", "", 9002, api_proxy::metrics::specimen()),
    ];
    let mut page = INTRODUCTION.to_owned();
    for (title, notes, port, specimen) in programs {
        page += &format!("\n## {title}\n\n{notes}The default port is {port}.\n");
        let rows = Vec::from_iter(specimen.split("# HELP ").skip(1).map(row));
        page += &table(["metric", "type", "labels", "meaning"], &rows);
    }
    page
}

/// `family` is a family's text after `# HELP`: its name and help, its type, and its samples.
fn row(family: &str) -> [String; 4] {
    let mut lines = family.lines();
    let first = lines.next().and_then(|line| line.split_once(' '));
    let (name, help) = first.expect("a name and its help");
    let kind = lines.next().and_then(|line| line.rsplit(' ').next());
    let kind = kind.expect("a type");
    let samples = Vec::from_iter(lines.filter(|line| line.starts_with(name)));
    let sampled = samples
        .first()
        .and_then(|line| line.split(['{', ' ']).next());
    let sampled = sampled.unwrap_or_else(|| panic!("the specimen has no series of {name}"));
    let mut labels = BTreeSet::from_iter(samples.into_iter().flat_map(label_names));
    labels.remove("le");
    let name = if kind == "histogram" { name } else { sampled };
    [code(name), kind.into(), codes(labels), sentence(help)]
}

fn label_names(sample: &str) -> impl Iterator<Item = &str> {
    let outside_quotes = sample.split('"').step_by(2);
    outside_quotes.filter_map(|part| part.strip_suffix('=')?.rsplit(['{', ',']).next())
}
