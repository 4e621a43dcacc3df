//! Measures Outfall beside its peers. `cargo xtask bench` builds and runs it.

use std::{fs, path::PathBuf};

use clap::{Parser, ValueEnum};
use outfall_tests::bench::{
    self, Effort, api,
    builds::{self, Rows},
    drain,
    failover::{self, Part},
    plot, report, targets, tunnel,
};

#[derive(Parser)]
struct Options {
    /// Fewer rounds, in under two minutes
    #[arg(long)]
    quick: bool,
    /// Measure a drain among simulated witnesses, and nothing else
    #[arg(long, conflicts_with_all = ["quick", "plot"])]
    drain: bool,
    /// Measure the API proxy beside `kubectl proxy`, and nothing else
    #[arg(long, conflicts_with_all = ["quick", "plot", "drain"])]
    api: bool,
    /// Measure overload and traffic on 1,000 flows, and nothing else
    #[arg(long, conflicts_with_all = ["plot", "drain", "api"])]
    overload: bool,
    /// Measure floating addresses, and nothing else: these parts, or all
    #[arg(long, value_name = "PART", num_args = 0..)]
    #[arg(conflicts_with_all = ["plot", "drain", "api", "overload", "against"])]
    failover: Option<Vec<Part>>,
    /// Measure the path from a Pod under a policy, and nothing else
    #[arg(long, conflicts_with_all = ["plot", "drain", "api", "overload", "failover", "against"])]
    tunnel: bool,
    /// Measure beside this other build of `outfall`, in place of the usual peers
    #[arg(long, value_name = "BINARY", value_parser = existing_file)]
    #[arg(conflicts_with_all = ["plot", "drain", "api"])]
    against: Option<PathBuf>,
    /// Print JSON in place of tables
    #[arg(long)]
    json: bool,
    /// Draw the cost over the wire into this SVG file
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
    let effort = |quick| if options.quick { quick } else { Effort::FULL };
    if options.tunnel {
        let results = tunnel::run(effort(Effort::QUICK).rounds);
        let mut all = serde_json::json!(results);
        all["targets"] = serde_json::json!(tunnel::check(&results));
        return match options.json {
            true => println!("{all:#}"),
            false => print!("{}", tunnel::markdown(&results)),
        };
    }
    if options.overload || options.against.is_some() {
        let rows = if options.overload {
            Rows::Overload
        } else {
            Rows::All
        };
        let comparison = builds::run(
            effort(Effort::QUICK_COMPARISON),
            rows,
            options.against.as_deref(),
        );
        let mut all = serde_json::json!(comparison);
        all["targets"] = serde_json::json!(builds::check(&comparison));
        return match options.json {
            true => println!("{all:#}"),
            false => print!("{}", builds::markdown(&comparison)),
        };
    }
    let results = bench::run(effort(Effort::QUICK));
    if options.json {
        let mut all = serde_json::json!(results);
        all["targets"] = serde_json::json!(targets::check(&results));
        println!("{all:#}");
    } else {
        print!("{}", report::markdown(&results));
    }
    if let Some(path) = options.plot {
        fs::write(&path, plot::svg(&results))
            .unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
    }
}
