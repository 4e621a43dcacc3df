//! `outfall check-config`

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
    process::ExitCode,
};

use super::{
    client::block_on,
    output::{count, print},
};
use crate::{
    api_proxy,
    config::{self, Format},
    floating::{KeyError, Settings},
    model::{api_proxy::ApiConfig, settings::Config},
    wait::BadInput,
};

#[derive(clap::Args)]
pub struct Args {
    /// The config, as YAML or JSON
    file: PathBuf,
    /// Print the config in canonical form, with every default filled in
    #[arg(long)]
    json: bool,
    /// Check it as the config of `outfall api-proxy`, with those of its files that exist here
    #[arg(long)]
    api_proxy: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.api_proxy {
        let (config, file) = (ApiConfig::load(&args.file)?, args.file.display());
        let folder = args.file.parent().unwrap_or(Path::new(""));
        let missing = block_on(async {
            let checked = api_proxy::check_files(&config, folder);
            Ok(checked.map_err(|cause| BadInput::in_file(&args.file, cause))?)
        })?;
        for cause in missing {
            tracing::warn!("not checked, and needed to start: {cause}");
        }
        print(&match args.json {
            true => format!("{:#}", config::api_to_json(&config)),
            false => format!(
                "{file} is valid: mode {}, hash {}",
                config.mode(),
                config.hash()
            ),
        })?;
        return Ok(ExitCode::SUCCESS);
    }
    let config = config::load(&args.file)?;
    check_key_file(&config, &args.file)?;
    warn_of_weak_drains(&config);
    if args.json {
        print(&config::to_json(&config))?;
    } else {
        let ports = config.services.iter().map(|s| s.ports.len()).sum();
        let policies = match config.policies.as_ref().map(Vec::len) {
            None => String::new(),
            Some(1) => ", 1 policy".to_owned(),
            Some(number) => format!(", {number} policies"),
        };
        print(&format!(
            "{} is valid: {}, {}{policies}, hash {}",
            args.file.display(),
            count(config.services.len(), "Service"),
            count(ports, "port"),
            config::hash(&config),
        ))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// A secret is seldom at hand where a config is written, or readable without privilege.
fn check_key_file(config: &Config, file: &Path) -> Result<(), BadInput> {
    match Settings::load(config, file) {
        Ok(_) => Ok(()),
        Err(KeyError::Unreadable { path, cause })
            if matches!(
                cause.kind(),
                ErrorKind::NotFound | ErrorKind::PermissionDenied
            ) =>
        {
            let path = path.display();
            tracing::warn!("not checked, and needed to start: floating.keyFile {path}: {cause}");
            Ok(())
        }
        Err(error) => Err(BadInput::in_file(
            file,
            format!("floating.keyFile: {error}"),
        )),
    }
}

fn warn_of_weak_drains(config: &Config) {
    let services = config.services.iter();
    let mut unchecked = services.filter(|service| service.health_check.is_none());
    if let Some(floating) = &config.floating {
        if floating.members.len() < 2 {
            tracing::warn!("floating.members lists fewer than two: the addresses cannot move");
        }
    } else if let Some(first) = unchecked.next() {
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
