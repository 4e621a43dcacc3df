//! The results as Markdown.

use std::{fmt::Write, fs, thread};

use super::{
    Contestant, Race, Results, Spread,
    race::CONNECTION,
    targets::{self, Target},
};

pub(super) fn machine() -> String {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let processors = read("/proc/cpuinfo");
    let model = processors
        .lines()
        .find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
    let release = read("/proc/sys/kernel/osrelease");
    let cores = thread::available_parallelism().map_or(0, usize::from);
    format!(
        "{}, {cores} cores, Linux {}",
        model.unwrap_or("unknown processor"),
        release.trim().split('-').next().unwrap_or_default()
    )
}

pub fn markdown(results: &Results) -> String {
    let mut text = format!(
        "{}. Medians of {} rounds: the whole path, and then the difference from the wire with its quartiles.\n",
        results.machine, results.rounds
    );
    results
        .absent
        .iter()
        .for_each(|absent| text += &format!("Left out, {absent}.\n"));
    for races in results.races.chunk_by(|a, b| a.family == b.family) {
        text += &table(races[0].family, races);
    }
    let programs: Vec<String> = results
        .program_ns
        .iter()
        .map(|(family, ns)| format!("{ns:.0} ns for {family}"))
        .collect();
    let scale = &results.scale;
    let _ = write!(
        text,
        "\nThe program alone takes {} a packet.\n\nAt scale: {} Services and {} flows; nftables holds {}.\n{}",
        programs.join(" and "),
        scale.services,
        scale.flows,
        scale.nftables_flows,
        table("one way, IPv4", &scale.races)
    );
    let gateway = &results.gateway;
    text += "\n| the gateway | figure |\n|---|---|\n";
    for (measure, figure) in [
        ("start to ready, 10 Services, ms", gateway.start_ms_few),
        ("start to ready, at scale, ms", gateway.start_ms_many),
        ("process, 10 Services, MB", gateway.process_mb),
        (
            "process, 10 Services, at its peak, MB",
            gateway.process_peak_mb,
        ),
        ("process at scale, MB", gateway.process_mb_many),
        ("idle proxy with its maps, MB", gateway.idle_mb_with_maps),
    ] {
        let _ = writeln!(text, "| {measure} | {} |", number(figure));
    }
    text + &verdicts(&targets::check(results))
}

pub(super) fn verdicts(targets: &[Target]) -> String {
    let mut text = "\n| target | figure | bound | |\n|---|---|---|---|\n".to_owned();
    for target in targets {
        let (sign, verdict) = (
            if target.least { "≥" } else { "≤" },
            if target.met { "met" } else { "**missed**" },
        );
        let _ = writeln!(
            text,
            "| {} | {} | {sign} {} | {verdict} |",
            target.measure,
            number(target.figure),
            target.bound
        );
    }
    text
}

fn table(title: &str, races: &[Race]) -> String {
    let present = Contestant::ALL
        .into_iter()
        .filter(|contestant| races.iter().any(|race| race.entry(*contestant).is_some()));
    let present: Vec<Contestant> = present.collect();
    let row = |first: &str, cell: &dyn Fn(Contestant) -> String| {
        format!(
            "| {first} | {} |\n",
            present
                .iter()
                .map(|contestant| cell(*contestant))
                .collect::<Vec<_>>()
                .join(" | ")
        )
    };
    let mut text = format!(
        "\n{}{}",
        row(title, &|contestant| contestant.name().into()),
        row("---", &|_| "---".into())
    );
    for race in races {
        text += &row(
            &format!("{}, {}", race.measure, race.unit),
            &|contestant| match race.entry(contestant) {
                None => String::new(),
                Some(entry) if contestant == Contestant::Wire => number(entry.whole.median),
                Some(entry) => format!(
                    "{}, {}",
                    number(entry.whole.median),
                    difference(entry.over_wire)
                ),
            },
        );
        if race.measure == CONNECTION {
            text += &row("connections a second", &|contestant| {
                race.entry(contestant)
                    .map_or(String::new(), |entry| number(1e9 / entry.whole.median))
            });
        }
    }
    text
}

fn difference(figure: Spread) -> String {
    let sign = if figure.median < 0.0 { "" } else { "+" };
    format!("{sign}{}", spread(figure))
}

pub(super) fn spread(Spread { median, low, high }: Spread) -> String {
    format!("{} ({} to {})", number(median), number(low), number(high))
}

pub(super) fn number(value: f64) -> String {
    let decimals = if value.abs() >= 20.0 || value == 0.0 {
        0
    } else if value.abs() >= 3.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}
