//! `outfall api-proxy`.

use std::{net::SocketAddr, path::PathBuf, process::ExitCode, thread};

use anyhow::Context;
use tokio::runtime::{Builder, Runtime};

use super::{output::refuse, pod::PodArgs};
use crate::api_proxy::{self, Error, Options};

/// The API server is the limit long before more would help.
const MOST_THREADS: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// The config, as YAML or JSON; edits apply while it runs
    #[arg(long, env = "OUTFALL_CONFIG", value_name = "FILE")]
    config: PathBuf,

    /// Where to serve the Kubernetes API, over HTTPS; [::] takes both families
    #[arg(long, env = "OUTFALL_LISTEN", value_name = "ADDRESS:PORT")]
    #[arg(default_value = "[::]:8443")]
    listen: SocketAddr,

    /// Where to serve health checks and metrics, over HTTP
    #[arg(long, env = "OUTFALL_HEALTH_LISTEN", value_name = "ADDRESS:PORT")]
    #[arg(default_value = "[::]:9002")]
    health_listen: SocketAddr,

    #[command(flatten)]
    pod: PodArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (pod_ips, cluster) = match (args.pod.addresses(), args.pod.cluster()) {
        (Ok(pod_ips), Ok(cluster)) => (pod_ips, cluster),
        (Err(mistake), _) | (_, Err(mistake)) => return Ok(refuse(&mistake)),
    };
    let options = Options {
        config: args.config,
        listen: args.listen,
        health_listen: args.health_listen,
        cluster,
        pod_ips,
        termination_log: args.pod.termination_log,
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let requests = runtime("requests", cores.min(MOST_THREADS))?;
    let health = runtime("health", 1)?;
    let result = requests.block_on(api_proxy::run(options, health.handle()));
    requests.shutdown_background();
    health.shutdown_background();
    match result {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(error @ (Error::Config(_) | Error::Files { .. })) => Ok(refuse(&error.to_string())),
        Err(error) => Err(error.into()),
    }
}

fn runtime(name: &str, threads: usize) -> anyhow::Result<Runtime> {
    Builder::new_multi_thread()
        .thread_name(name)
        .worker_threads(threads)
        .enable_all()
        .build()
        .with_context(|| format!("cannot start the runtime for {name}"))
}
