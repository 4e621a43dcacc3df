//! Measures Outfall beside its peers. `cargo xtask bench` builds and runs it.

use std::{fs, path::PathBuf};

use clap::Parser;
use outfall_tests::bench::{self, Effort, api, drain, plot, report, targets};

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
    /// Print JSON in place of tables
    #[arg(long)]
    json: bool,
    /// Draw the cost over the wire into this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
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
    let results = bench::run(if options.quick {
        Effort::QUICK
    } else {
        Effort::FULL
    });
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
