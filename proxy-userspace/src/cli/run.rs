//! `outfall run`.

use std::{
    env,
    ffi::{OsStr, OsString},
    io::{self, Write},
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Context;
use clap::builder::BoolishValueParser;

use crate::{
    cluster,
    dataplane::{self, FlowLogOutput},
    gateway,
};

#[derive(clap::Args)]
pub struct Args {
    /// The config, as YAML or JSON; edits apply while it runs
    #[arg(long, env = "OUTFALL_CONFIG", value_name = "FILE")]
    config: PathBuf,

    /// The ConfigMap that the config is mounted from, to follow it through the Kubernetes API
    #[arg(long, env = "OUTFALL_CONFIG_MAP", value_name = "NAME")]
    config_map: Option<String>,

    /// Start only once the Kubernetes API has given that ConfigMap, and never from the mounted file
    #[arg(long, env = "OUTFALL_AWAIT_CONFIG_MAP", value_parser = BoolishValueParser::new())]
    await_config_map: bool,

    /// The labels of the proxies that serve the same Services, which relieve a cordoned node
    #[arg(long, env = "OUTFALL_PEER_SELECTOR", value_name = "SELECTOR")]
    peer_selector: Option<String>,

    /// The selectorless Service in which a drain publishes its marker, for the witnesses to find
    #[arg(long, env = "OUTFALL_MARKER_SERVICE", value_name = "NAME")]
    marker_service: Option<String>,

    /// The DaemonSet of the witnesses that a drain asks whether each node has let go
    #[arg(long, env = "OUTFALL_WITNESS_DAEMON_SET", value_name = "NAME")]
    witness_daemon_set: Option<String>,

    /// Where to serve HTTP; [::] takes both families
    #[arg(long, env = "OUTFALL_LISTEN", value_name = "ADDRESS:PORT")]
    #[arg(default_value = "[::]:9002")]
    listen: SocketAddr,

    /// Attach only to this interface; repeatable [default: all but loopback, also later ones]
    #[arg(long, env = "OUTFALL_INTERFACE", value_name = "NAME")]
    #[arg(value_delimiter = ',')]
    interface: Vec<String>,

    /// Also serve processes of this network namespace, at 127.0.0.1 and ::1
    #[arg(long, env = "OUTFALL_LOOPBACK", value_parser = BoolishValueParser::new())]
    loopback: bool,

    /// This is a node's own network: also serve its Pods and processes, and share its ports
    #[arg(long, env = "OUTFALL_HOST_NETWORK", value_parser = BoolishValueParser::new())]
    host_network: bool,

    /// The Pod's addresses, comma-separated [default: $POD_IPS, else those of the default route's
    /// interface]
    #[arg(long, env = "OUTFALL_POD_IP", value_name = "ADDRESSES")]
    pod_ip: Vec<String>,

    /// On SIGTERM exit at once, and leave forwarding in place for a successor
    #[arg(long, env = "OUTFALL_KEEP_DATAPLANE", value_parser = BoolishValueParser::new())]
    keep_dataplane: bool,

    /// Write a JSON line when a flow opens and when it closes: to this file, else to stdout
    #[arg(long, env = "OUTFALL_FLOW_LOG", value_name = "FILE")]
    #[arg(num_args = 0..=1, default_missing_value = "-")]
    flow_log: Option<OsString>,

    /// Where to leave the drain's report, if this file exists
    #[arg(long, env = "OUTFALL_TERMINATION_LOG", value_name = "FILE")]
    #[arg(default_value = "/dev/termination-log")]
    termination_log: PathBuf,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let pod_ips = match pod_ips(&args.pod_ip, &env::var("POD_IPS").unwrap_or_default()) {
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
    let options = gateway::Options {
        config: args.config,
        listen: args.listen,
        dataplane: dataplane::Options {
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
        termination_log: args.termination_log,
    };

    // One thread is enough: no payload passes through here, and all that blocks goes elsewhere.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the runtime")?;
    let result = runtime.block_on(gateway::run(options));
    // A scan for a caller who has gone must not hold up the exit.
    runtime.shutdown_background();
    match result {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(gateway::Error::NotRemoved) => Ok(ExitCode::FAILURE),
        Err(error @ (gateway::Error::Config(_) | gateway::Error::Misfit { .. })) => {
            Ok(refuse(&error.to_string()))
        }
        Err(error) => Err(error.into()),
    }
}

/// Ends for bad usage or a bad config.
fn refuse(mistake: &str) -> ExitCode {
    let _ = writeln!(io::stderr(), "error: {mistake}");
    ExitCode::from(2)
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

fn cluster_options(args: &Args) -> Result<cluster::Options, String> {
    if args.await_config_map && args.config_map.as_deref().is_none_or(str::is_empty) {
        return Err("--await-config-map needs --config-map".into());
    }
    let variable = |name| object_name(name, env::var(name).ok());
    Ok(cluster::Options {
        namespace: variable("POD_NAMESPACE")?,
        pod: variable("POD_NAME")?,
        node: variable("NODE_NAME")?,
        config_map: object_name("--config-map", args.config_map.clone())?,
        peer_selector: args
            .peer_selector
            .clone()
            .filter(|it| !it.trim().is_empty()),
        marker_service: object_name("--marker-service", args.marker_service.clone())?,
        witness_daemon_set: object_name("--witness-daemon-set", args.witness_daemon_set.clone())?,
        host_network: args.host_network,
    })
}

/// These names go into paths and selectors, where other characters would have a meaning.
fn object_name(origin: &str, name: Option<String>) -> Result<Option<String>, String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
    match name {
        Some(name) if name.len() > 253 || !name.chars().all(is_plain) => Err(format!(
            "{origin}: {name:?} is not a Kubernetes name; use up to 253 letters, digits, - and ."
        )),
        name => Ok(name.filter(|name| !name.is_empty())),
    }
}

/// An empty text counts as none, as templates often set variables to that.
fn pod_ips(flags: &[String], variable: &str) -> Result<Vec<IpAddr>, String> {
    let from_flags = addresses("--pod-ip", &flags.join(","))?;
    if from_flags.is_empty() {
        return addresses("POD_IPS", variable);
    }
    Ok(from_flags)
}

fn addresses(origin: &str, list: &str) -> Result<Vec<IpAddr>, String> {
    let parse = |text: &str| {
        let address = text.parse::<IpAddr>().ok();
        let address = address.filter(|it| !it.to_canonical().is_unspecified());
        address.ok_or_else(|| {
            format!("{origin}: {text:?} is not a host's address; write as in 10.0.0.7,fd00::7")
        })
    };
    let texts = list.split(',').map(str::trim);
    texts.filter(|text| !text.is_empty()).map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_would_change_a_request_is_refused_and_an_empty_one_is_none() {
        let read = |name: &str| object_name("--config-map", Some(name.into()));
        assert_eq!(read("egress.v-1"), Ok(Some("egress.v-1".into())));
        assert_eq!(read(""), Ok(None));
        for name in ["egress/outfall", "a,b=c", &"a".repeat(254)] {
            assert!(read(name).unwrap_err().starts_with("--config-map: "));
        }
    }

    #[test]
    fn the_flag_outranks_the_variable_unless_it_is_empty() {
        let read = |flag: &str, variable| format!("{:?}", pod_ips(&[flag.into()], variable));
        assert_eq!(read("10.0.0.1", "nonsense"), "Ok([10.0.0.1])");
        assert_eq!(read("", "10.0.0.2, fd00::2"), "Ok([10.0.0.2, fd00::2])");
        assert!(read("", "nonsense").starts_with("Err(\"POD_IPS: "));
        assert!(read("0.0.0.0", "").starts_with("Err(\"--pod-ip: "));
    }
}
