//! The command line: a file for each command, each with its `Args` and a `run`.

mod agent;
mod api_proxy;
mod capture;
mod check_config;
mod cleanup;
mod client;
mod doctor;
mod drain;
mod flows;
mod group;
mod kubeconfig;
mod log;
mod move_addresses;
mod operator;
mod output;
mod pod;
mod run;
mod status;
mod wait;
mod witness;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::{agent::cni::plugin, config, wait::BadInput};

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
    /// Move the floating addresses to another member, with their flows
    Move(move_addresses::Args),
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
    /// Send the traffic that policies select, from this node's Pods, through their groups
    Agent(agent::Args),
    /// Serve the Kubernetes API to callers outside; drain on SIGTERM; needs no privilege
    ApiProxy(api_proxy::Args),
    /// Print a kubeconfig for a ProxyGroup of type kube-apiserver
    Kubeconfig(kubeconfig::Args),
    /// Capture Pods' flows by plans in JSON, one on each line of standard input
    #[command(hide = true)]
    Capture(capture::Args),
}

impl Command {
    fn is_server(&self) -> bool {
        matches!(
            self,
            Self::Run(_)
                | Self::Witness(_)
                | Self::Operator(_)
                | Self::Agent(_)
                | Self::ApiProxy(_)
        )
    }

    fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Run(args) => run::run(args),
            Self::CheckConfig(args) => check_config::run(args),
            Self::Status(args) => status::run(args),
            Self::Flows(args) => flows::run(args),
            Self::Drain(args) => drain::run(args),
            Self::Move(args) => move_addresses::run(args),
            Self::Wait(args) => wait::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Cleanup => cleanup::run(),
            Self::Witness(args) => witness::run(args),
            Self::Operator(args) => operator::run(args),
            Self::Agent(args) => agent::run(args),
            Self::ApiProxy(args) => api_proxy::run(args),
            Self::Kubeconfig(args) => kubeconfig::run(args),
            Self::Capture(args) => capture::run(args),
        }
    }
}

/// Runs the command that the arguments name. A [`config::Error`] or [`BadInput`] anywhere in an
/// error's chain gives exit status 2, and any other error 1.
pub fn main() -> ExitCode {
    if plugin::is_called() {
        return plugin::main();
    }
    let cli = Cli::parse();
    log::start(cli.command.is_server());
    let status = cli.command.run().unwrap_or_else(|error| {
        log::error(&format!("{error:#}"));
        let bad_config = error
            .chain()
            .any(|cause| cause.is::<config::Error>() || cause.is::<BadInput>());
        ExitCode::from(if bad_config { 2 } else { 1 })
    });
    log::finish();
    status
}
