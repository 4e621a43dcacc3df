//! `outfall run`.

use std::{
    ffi::{OsStr, OsString},
    net::SocketAddr,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use clap::builder::BoolishValueParser;

use super::{output::refuse, pod::PodArgs};
use crate::{
    datapath::{self, FlowLogOutput},
    k8s, proxy,
};

#[derive(clap::Args)]
pub struct Args {
    /// The config, as YAML or JSON; edits apply while it runs
    #[arg(long, env = "OUTFALL_CONFIG", value_name = "FILE")]
    config: PathBuf,

    /// Start only once the Kubernetes API has given that ConfigMap, and never from the mounted file
    #[arg(long, env = "OUTFALL_AWAIT_CONFIG_MAP", value_parser = BoolishValueParser::new())]
    await_config_map: bool,

    /// Where to serve HTTP; [::] takes both families
    #[arg(long, env = "OUTFALL_LISTEN", value_name = "ADDRESS:PORT")]
    #[arg(default_value = "[::]:9002")]
    listen: SocketAddr,

    /// Where to serve only the health checks, for the Services' health ports [default: nowhere]
    #[arg(long, env = "OUTFALL_CHECKS_LISTEN", value_name = "ADDRESS:PORT")]
    checks_listen: Option<SocketAddr>,

    /// Show the Services only to callers in this Pod, and to those that send `?key=` with this text
    #[arg(
        long,
        env = "OUTFALL_STATUS_KEY",
        value_name = "KEY",
        hide_env_values = true
    )]
    status_key: Option<String>,

    /// A label of this Pod that its Services select; it is removed while a cordoned node sheds
    #[arg(long, env = "OUTFALL_SERVING_LABEL", value_name = "KEY=VALUE")]
    serving_label: Option<proxy::ServingLabel>,

    /// Attach only to this interface; repeatable [default: all but loopback, also later ones]
    #[arg(long, env = "OUTFALL_INTERFACE", value_name = "NAME")]
    #[arg(value_delimiter = ',')]
    interface: Vec<String>,

    /// Also serve processes of this network namespace, at 127.0.0.1 and ::1
    #[arg(long, env = "OUTFALL_LOOPBACK", value_parser = BoolishValueParser::new())]
    loopback: bool,

    /// Run on a node's own network, serve its Pods and processes too, and share its ports
    #[arg(long, env = "OUTFALL_HOST_NETWORK", value_parser = BoolishValueParser::new())]
    host_network: bool,

    /// On SIGTERM exit at once, and leave forwarding in place for a successor
    #[arg(long, env = "OUTFALL_KEEP_DATAPLANE", value_parser = BoolishValueParser::new())]
    keep_dataplane: bool,

    /// Write a JSON line when a flow opens and when it closes: to this file, else to stdout
    #[arg(long, env = "OUTFALL_FLOW_LOG", value_name = "FILE")]
    #[arg(num_args = 0..=1, default_missing_value = "-")]
    flow_log: Option<OsString>,

    #[command(flatten)]
    pod: PodArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let pod_ips = match args.pod.addresses() {
        Ok(pod_ips) => pod_ips,
        Err(mistake) => return Ok(refuse(&mistake)),
    };
    let cluster = match cluster_options(&args) {
        Ok(cluster) => cluster,
        Err(mistake) => return Ok(refuse(&mistake)),
    };
    let flow_log = match flow_log(&args.flow_log.unwrap_or_default()) {
        Ok(output) => output,
        Err(mistake) => return Ok(refuse(&mistake)),
    };
    let mut interfaces = args.interface;
    interfaces.retain(|name| !name.is_empty());
    let options = proxy::Options {
        config: args.config,
        listen: args.listen,
        checks_listen: args.checks_listen,
        status_key: args.status_key.filter(|key| !key.is_empty()),
        serving_label: args.serving_label,
        datapath: datapath::Options {
            interfaces,
            loopback: args.loopback,
            host_network: args.host_network,
            pod_ips: pod_ips.clone(),
            flow_log,
        },
        cluster,
        pod_ips,
        keep_dataplane: args.keep_dataplane,
        await_config_map: args.await_config_map,
        termination_log: args.pod.termination_log,
    };

    // One thread is enough: no payload passes through here, and all that blocks goes elsewhere.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the runtime")?;
    let result = runtime.block_on(proxy::run(options));
    // A scan for a caller who has gone must not hold up the exit.
    runtime.shutdown_background();
    match result {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(proxy::Error::NotRemoved) => Ok(ExitCode::FAILURE),
        Err(
            error @ (proxy::Error::Config(_)
            | proxy::Error::PortClash { .. }
            | proxy::Error::Key(_)),
        ) => Ok(refuse(&error.to_string())),
        Err(error) => Err(error.into()),
    }
}

/// The variable is also taken as a switch, like its neighbours, so `false` never names a file.
fn flow_log(place: &OsStr) -> Result<Option<FlowLogOutput>, String> {
    let output = match place.to_ascii_lowercase().to_str() {
        Some("" | "0" | "false" | "no" | "off") => return Ok(None),
        Some("-" | "1" | "true" | "yes" | "on") => FlowLogOutput::stdout(),
        _ => FlowLogOutput::file(Path::new(place)),
    };
    let refusal = |cause| format!("--flow-log: cannot write to {}: {cause}", place.display());
    output.map(Some).map_err(refusal)
}

fn cluster_options(args: &Args) -> Result<k8s::Options, String> {
    let options = args.pod.cluster()?;
    if args.await_config_map && options.config_map.is_none() {
        return Err("--await-config-map needs --config-map".into());
    }
    if args.serving_label.is_some() && options.pod.is_none() {
        return Err("--serving-label needs POD_NAME".into());
    }
    Ok(k8s::Options {
        host_network: args.host_network,
        ..options
    })
}
