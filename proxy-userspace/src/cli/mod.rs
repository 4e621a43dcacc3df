//! The command line: a file for each command, each with its `Args` and a `run`.

mod api_proxy;
mod check_config;
mod cleanup;
mod client;
mod doctor;
mod drain;
mod flows;
mod group;
mod kubeconfig;
mod operator;
mod output;
mod pod;
mod run;
mod status;
mod wait;
mod witness;

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

use crate::{config, wait::BadInput};

#[derive(Parser)]
#[command(name = "outfall", version, about)]
#[command(after_help = "Exit status: 0 done, 1 failed or timed out, 2 bad usage or bad config.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Forward, count and serve HTTP; drain on SIGTERM
    Run(run::Args),
    /// Validate a config file; needs no privilege
    CheckConfig(check_config::Args),
    /// Show a gateway's Services, counts and drain, or all replicas of a group
    Status(status::Args),
    /// List a gateway's flows, or reset some
    Flows(flows::Args),
    /// Begin a drain and wait until the gateway may exit
    Drain(drain::Args),
    /// Wait for URLs, a node, a control plane, a config or a group
    Wait(wait::Args),
    /// Check the kernel, capabilities, interfaces and routes, and name each cure
    Doctor(doctor::Args),
    /// Remove all that Outfall attached in this network namespace
    Cleanup,
    /// Tell draining gateways whether this node still routes to them; needs no privilege
    Witness(witness::Args),
    /// Run ProxyGroups, EgressServices and IngressServices; needs no privilege
    Operator(operator::Args),
    /// Serve the Kubernetes API to callers outside; drain on SIGTERM; needs no privilege
    ApiProxy(api_proxy::Args),
    /// Print a kubeconfig for a ProxyGroup of type kube-apiserver
    Kubeconfig(kubeconfig::Args),
}

impl Command {
    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(args) => run::run(args),
            Self::CheckConfig(args) => check_config::run(args),
            Self::Status(args) => status::run(args),
            Self::Flows(args) => flows::run(args),
            Self::Drain(args) => drain::run(args),
            Self::Wait(args) => wait::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Cleanup => cleanup::run(),
            Self::Witness(args) => witness::run(args),
            Self::Operator(args) => operator::run(args),
            Self::ApiProxy(args) => api_proxy::run(args),
            Self::Kubeconfig(args) => kubeconfig::run(args),
        }
    }
}

/// Runs the command that the arguments name. A [`config::Error`] or [`BadInput`] anywhere in an
/// error's chain gives exit status 2, and any other error 1.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    start_logging();
    cli.command.run().unwrap_or_else(|error| {
        // With stderr closed too, the status is all that is left to say it.
        let _ = writeln!(io::stderr(), "error: {error:#}");
        let bad_config = error
            .chain()
            .any(|cause| cause.is::<config::Error>() || cause.is::<BadInput>());
        ExitCode::from(if bad_config { 2 } else { 1 })
    })
}

fn start_logging() {
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .with_env_var("OUTFALL_LOG")
        .from_env_lossy();
    // kube logs every failed request, where the gateway reports an outage once.
    let asks_for_kube = std::env::var("OUTFALL_LOG").is_ok_and(|it| it.contains("kube"));
    let filter = match "kube_client=off".parse() {
        Ok(quiet) if !asks_for_kube => filter.add_directive(quiet),
        _ => filter,
    };
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_target(false)
        // It would report a closed stderr on stderr, with a panic.
        .log_internal_errors(false)
        .init();
}
