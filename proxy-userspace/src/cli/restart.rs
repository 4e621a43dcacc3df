//! `outfall restart`

use std::{
    io::{self, Write},
    process::ExitCode,
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail};
use tokio::time::{sleep, timeout};

use super::{
    client::{API_TIME, Cluster, block_on, object_name},
    output::print,
    program,
};
use crate::{k8s::lookup::Pods, operator::inspect::Found};

const POLL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    subject: Subject,
}

#[derive(clap::Subcommand)]
enum Subject {
    /// Replace a ProxyGroup's Pods one at a time, and wait until all are new
    ///
    /// The operator does it by its usual roll, so each proxy drains or hands its connections over
    /// first. The command sets the annotation outfall.dev/restarted-at on the ProxyGroup, which
    /// takes the right to patch it. To wait, it also lists the group's Pods.
    Group(Group),
}

#[derive(clap::Args)]
struct Group {
    /// The ProxyGroup's name
    #[arg(value_parser = object_name)]
    name: String,
    /// Ask for the restart, and exit at once
    #[arg(long)]
    no_wait: bool,
    /// How long to wait; the restart goes on after that
    #[arg(
        long,
        default_value = "30m",
        value_name = "DURATION",
        conflicts_with = "no_wait"
    )]
    timeout: humantime::Duration,
    #[command(flatten)]
    cluster: Cluster,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Subject::Group(args) = args.subject;
    let name = &args.name;
    block_on(async {
        let pods = args.cluster.open().await?;
        let now = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let ask = async { Found::read(&pods, name).await?.restart(&now).await };
        (timeout(API_TIME, ask).await).context("the API server does not answer")??;
        if args.no_wait {
            return print(&format!("ProxyGroup {name} is restarting"));
        }
        let mut said = String::new();
        if (timeout(*args.timeout, watch(&pods, name, &mut said)).await).is_err() {
            bail!(
                "ProxyGroup {name} is still restarting after {}: {said}; \
                 `{} status --group {name}` says more",
                args.timeout,
                program(),
            );
        }
        print(&format!("ProxyGroup {name} has restarted"))
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Tells of each change on stderr, and keeps the last one in `said`.
async fn watch(pods: &Pods, name: &str, said: &mut String) {
    loop {
        let look = async { Found::read(pods, name).await?.check_restarted().await };
        let pending = match timeout(API_TIME, look).await {
            Ok(Ok(())) => return,
            Ok(Err(cause)) => cause.to_string(),
            Err(_) => "the API server does not answer".into(),
        };
        if pending != *said {
            let _ = writeln!(io::stderr(), "{pending}");
            *said = pending;
        }
        sleep(POLL).await;
    }
}
