//! Seeded faults under mixed traffic. `cargo xtask soak` builds and runs it.

use std::{process::ExitCode, time::Duration};

use clap::Parser;
use outfall_tests::soak;

#[derive(Parser)]
struct Options {
    #[arg(long)]
    minutes: u16,
    #[arg(long)]
    seed: Option<u64>,
    #[arg(long)]
    json: bool,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
    eprintln!("Soaking for {} min with seed {seed}.", options.minutes);
    let length = Duration::from_secs(60 * u64::from(options.minutes));
    let report = soak::run(length, seed, &soak::HARSH, |time, fault| {
        eprintln!("{:>7.1} s  {fault:?}", time.as_secs_f64());
    });
    match options.json {
        true => println!("{:#}", serde_json::json!(report)),
        false => print!("{report}"),
    }
    ExitCode::from(u8::from(!report.failures.is_empty()))
}
