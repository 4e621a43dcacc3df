//! Measures Outfall beside its peers. `cargo xtask bench` builds and runs it.

use std::{fs, path::PathBuf, time::Duration};

use clap::{CommandFactory, Parser, ValueEnum, error::ErrorKind, value_parser};
use outfall_tests::bench::{
    self, Effort, Family, Plan, Row, Summary, api,
    builds::{self, Rows},
    drain,
    failover::{self, Part},
    plot, report, tunnel,
};

/// The benchmarks that run in place of the main one.
const OTHERS: [&str; 5] = ["drain", "api", "overload", "failover", "tunnel"];

#[derive(Parser)]
struct Options {
    /// Fewer rounds and smaller tables, in under a minute
    #[arg(long)]
    quick: bool,
    /// Measure a drain among simulated witnesses, and nothing else
    #[arg(long, conflicts_with_all = ["quick", "plot"])]
    drain: bool,
    /// Measure the API proxy beside `kubectl proxy`, and nothing else
    #[arg(long, conflicts_with_all = ["quick", "plot", "drain"])]
    api: bool,
    /// Measure overload, and nothing else
    #[arg(long, conflicts_with_all = ["plot", "drain", "api"])]
    overload: bool,
    /// Measure floating addresses, and nothing else: these parts, or all
    #[arg(long, value_name = "PART", num_args = 0..)]
    #[arg(conflicts_with_all = ["plot", "drain", "api", "overload", "against"])]
    failover: Option<Vec<Part>>,
    /// Measure the path from a Pod under a policy, and nothing else
    #[arg(long, conflicts_with_all = ["plot", "drain", "api", "overload", "failover", "against"])]
    tunnel: bool,
    /// Measure beside this other build of `outfall`, with nftables as the only peer (repeatable)
    #[arg(long, value_name = "BINARY", value_parser = existing_file)]
    #[arg(conflicts_with_all = ["plot", "drain", "api"])]
    against: Vec<PathBuf>,
    /// Measure only this row (repeatable)
    #[arg(long, value_name = "ROW", value_delimiter = ',', conflicts_with_all = OTHERS)]
    only: Vec<Row>,
    /// Measure only in this IP family
    #[arg(long, conflicts_with_all = OTHERS)]
    family: Option<Family>,
    /// Make this many whole runs, and give the median and the range of each figure
    #[arg(long, value_name = "N", default_value_t = 1, conflicts_with_all = OTHERS)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    runs: u16,
    /// The rounds of each mixed row [default: 21, or 9 with --quick]
    #[arg(long, value_name = "N", conflicts_with_all = OTHERS)]
    #[arg(value_parser = value_parser!(u16).range(1..))]
    rounds: Option<u16>,
    /// Keep one mixed row's load going on Outfall alone, for a profiler, and measure nothing
    #[arg(long, value_name = "SECONDS", requires = "only")]
    #[arg(conflicts_with_all = ["against", "runs", "rounds", "json", "plot"])]
    hold: Option<u64>,
    /// Print JSON in place of tables
    #[arg(long)]
    json: bool,
    /// Draw the cost of mixed traffic into this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

fn existing_file(path: &str) -> Result<PathBuf, String> {
    let path = fs::canonicalize(path).map_err(|error| error.to_string())?;
    path.is_file().then_some(path).ok_or("not a file".into())
}

fn main() {
    let options = Options::parse();
    if options.api {
        let figures = api::measure(api::ROUNDS);
        return match options.json {
            true => println!("{:#}", serde_json::json!(figures)),
            false => print!("{}", api::markdown(&figures)),
        };
    }
    if options.drain {
        let figures = drain::SIZES.map(drain::measure);
        return match options.json {
            true => println!("{:#}", serde_json::json!(figures)),
            false => print!("{}", drain::markdown(&figures)),
        };
    }
    if let Some(parts) = &options.failover {
        let parts = match parts.is_empty() {
            true => Part::value_variants(),
            false => parts,
        };
        let effort = match options.quick {
            true => failover::Effort::QUICK,
            false => failover::Effort::FULL,
        };
        let results = failover::run(effort, parts);
        let mut all = serde_json::json!(results);
        all["targets"] = serde_json::json!(failover::check(&results));
        return match options.json {
            true => println!("{all:#}"),
            false => print!("{}", failover::markdown(&results)),
        };
    }
    let effort = match options.quick {
        true => Effort::QUICK,
        false => Effort::FULL,
    };
    if options.tunnel {
        let results = tunnel::run(effort.rounds);
        let mut all = serde_json::json!(results);
        all["targets"] = serde_json::json!(tunnel::check(&results));
        return match options.json {
            true => println!("{all:#}"),
            false => print!("{}", tunnel::markdown(&results)),
        };
    }
    if options.overload {
        let comparison = builds::run(effort, Rows::Overload, &options.against);
        let mut all = serde_json::json!(comparison);
        all["targets"] = serde_json::json!(builds::check(&comparison));
        return match options.json {
            true => println!("{all:#}"),
            false => print!("{}", builds::markdown(&comparison)),
        };
    }
    measure(&options, plan(&options, effort));
}

fn plan(options: &Options, effort: Effort) -> Plan {
    let mut plan = Plan::whole(effort);
    plan.others.clone_from(&options.against);
    if !options.only.is_empty() {
        plan.rows.clone_from(&options.only);
    } else if !plan.others.is_empty() {
        plan.rows.retain(|row| *row != Row::Gateway);
    }
    if let Some(rounds) = options.rounds {
        plan.effort.mixed.rounds = rounds.into();
    }
    if let Some(family) = options.family {
        plan.families = vec![family];
    }
    if let Some(seconds) = options.hold {
        if plan.rows.len() > 1 || plan.has(Row::OneFlow) || plan.has(Row::Gateway) {
            let complaint = "--hold takes one row of mixed traffic, named by --only";
            Options::command()
                .error(ErrorKind::ArgumentConflict, complaint)
                .exit();
        }
        plan.families.truncate(1);
        plan.hold = Some(Duration::from_secs(seconds));
    }
    plan
}

fn measure(options: &Options, mut plan: Plan) {
    // On one flow, other builds race by themselves, and only once.
    let compares = !plan.others.is_empty() && plan.has(Row::OneFlow);
    plan.rows.retain(|row| !compares || *row != Row::OneFlow);
    let runs = Vec::from_iter((0..options.runs).map(|_| bench::run(&plan)));
    if plan.hold.is_some() {
        return;
    }
    let rows = match options.only.is_empty() {
        true => Rows::All,
        false => Rows::OneFlow,
    };
    let comparison = compares.then(|| builds::run(plan.effort, rows, &plan.others));
    let summary = Summary::of(&runs);
    if options.json {
        let all = serde_json::json!({"summary": summary, "runs": runs, "builds": comparison});
        println!("{all:#}");
    } else {
        if !plan.rows.is_empty() {
            print!("{}", report::markdown(&plan, &runs));
        }
        if let Some(comparison) = &comparison {
            print!("\n{}", builds::markdown(comparison));
        }
    }
    if let Some(path) = &options.plot {
        fs::write(path, plot::svg(&summary))
            .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
    }
}
