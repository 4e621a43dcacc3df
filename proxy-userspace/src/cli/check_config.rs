//! `outfall check-config`

use std::{path::PathBuf, process::ExitCode};

use super::output::{count, print};
use crate::{config, model::settings::Config};

#[derive(clap::Args)]
pub struct Args {
    /// The config, as YAML or JSON
    file: PathBuf,
    /// Print the config as understood, with every default filled in
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = config::load(&args.file)?;
    warn_of_weak_drains(&config);
    if args.json {
        print(&config::to_json(&config))?;
    } else {
        let ports = config.services.iter().map(|s| s.ports.len()).sum();
        print(&format!(
            "{} is valid: {}, {}, hash {}",
            args.file.display(),
            count(config.services.len(), "Service"),
            count(ports, "port"),
            config::hash(&config),
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn warn_of_weak_drains(config: &Config) {
    let mut unchecked = config.services.iter().filter(|s| s.health_check.is_none());
    if let Some(first) = unchecked.next() {
        let others = match unchecked.count() {
            0 => String::new(),
            more => format!(" and {}", count(more, "other Service")),
        };
        tracing::warn!(
            "no healthCheck for {}{others}: a drain cannot prove that it is no longer routed",
            first.name
        );
    }
    if config.drain.quiet_period >= config.drain.deadline {
        tracing::warn!("drain.deadline is no longer than drain.quietPeriod: drains will time out");
    }
}
