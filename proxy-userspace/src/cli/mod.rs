//! The command line: a file for each command, each with its `Args` and a `run`.

mod agent;
mod api_proxy;
mod capture;
mod check_config;
mod cleanup;
mod client;
mod completions;
mod doctor;
mod drain;
mod explain;
mod flows;
mod group;
mod group_status;
mod kubeconfig;
mod log;
mod move_addresses;
mod operator;
mod output;
mod pod;
#[cfg(test)]
mod reference;
mod restart;
mod run;
mod status;
mod wait;
mod witness;

use std::{env, path::Path, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::{agent::cni::plugin, config, wait::BadInput};

#[derive(Parser)]
#[command(name = "outfall", version, about)]
#[command(after_help = "Exit status: 0 done, 1 failed or timed out, 2 bad usage or bad config.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How the log on standard error is written
    #[arg(long, global = true, env = "OUTFALL_LOG_FORMAT", value_name = "FORMAT")]
    #[arg(default_value = "text", display_order = 1000)]
    log_format: log::Format,
}

#[derive(Subcommand)]
enum Command {
    /// Say what becomes of a connection that a Pod opens, and why
    ///
    /// It names the policy or EgressService that applies, the proxy that carries the connection and
    /// the address that the target sees. Otherwise it says what refuses the connection, or why it
    /// goes directly. It opens no connection to the destination, and does not judge NetworkPolicies.
    /// It reads the Kubernetes API with your own rights, and lists what those do not let it see.
    /// The exit status is 0 for every verdict.
    Explain(explain::Args),
    /// Show the Services, counts and drain of a gateway, or of all replicas of a group
    ///
    /// With --group it works wherever kubectl does, and reports on the other replicas when one is
    /// unreachable. It takes the right to use pods/portforward in the operator's namespace. With
    /// only pods/proxy, it cannot say why a Service is down.
    Status(status::Args),
    /// List the flows of a gateway or of a group, or reset some of them
    ///
    /// With --group it works wherever kubectl does, and takes the right to use pods/portforward in
    /// the operator's namespace. It fails if no replica answers, and with --close if any does not.
    Flows(flows::Args),
    /// Restart the proxies of a group by a safe roll
    Restart(restart::Args),
    /// Wait for URLs, a node, a control plane, a config or a group
    Wait(wait::Args),
    /// Print a kubeconfig for a ProxyGroup of type kube-apiserver
    Kubeconfig(kubeconfig::Args),
    /// Begin a gateway's drain, and wait until the gateway may exit
    Drain(drain::Args),
    /// Move the floating addresses to another member, with their flows
    Move(move_addresses::Args),
    /// Validate a config file, which needs no privilege
    CheckConfig(check_config::Args),
    /// Check the kernel, capabilities, interfaces and routes, and name the cure for each fault
    Doctor(doctor::Args),
    /// Remove all that Outfall has attached in this network namespace
    Cleanup,
    /// Print a script that completes commands and flags in a shell
    ///
    /// In bash, for example, load it with `source <(outfall completions bash)`.
    Completions(completions::Args),
    /// Run a gateway, which forwards and counts connections, and drains on SIGTERM
    Run(run::Args),
    /// Run the operator, which turns Outfall's resources into Pods, Services and configs
    Operator(operator::Args),
    /// Run a node's agent, which sends the traffic that policies select through their groups
    Agent(agent::Args),
    /// Run a node's witness, which tells draining gateways whether the node still routes to them
    Witness(witness::Args),
    /// Run a proxy that serves the Kubernetes API to callers outside, and drains on SIGTERM
    ApiProxy(api_proxy::Args),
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
            Self::Explain(args) => explain::run(args),
            Self::Restart(args) => restart::run(args),
            Self::Completions(args) => completions::run(args),
            Self::Capture(args) => capture::run(args),
        }
    }
}

/// How the user has called it. kubectl runs a file named `kubectl-outfall` for `kubectl outfall`.
fn program() -> &'static str {
    let path = env::args_os().next().unwrap_or_default();
    match Path::new(&path).ends_with("kubectl-outfall") {
        true => "kubectl outfall",
        false => "outfall",
    }
}

/// The commands and their flags, under that name.
pub fn command() -> clap::Command {
    Cli::command().bin_name(program())
}

/// Runs the command that the arguments name. A [`config::Error`] or [`BadInput`] anywhere in an
/// error's chain gives exit status 2, and any other error 1.
pub fn main() -> ExitCode {
    if plugin::is_called() {
        return plugin::main();
    }
    let cli = Cli::from_arg_matches(&command().get_matches()).unwrap_or_else(|error| error.exit());
    log::start(cli.command.is_server(), cli.log_format);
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
