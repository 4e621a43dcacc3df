//! The flags that tell a proxy of either kind where it runs.

use std::{env, net::IpAddr, path::PathBuf};

use crate::k8s;

#[derive(clap::Args)]
pub struct PodArgs {
    /// The Pod's addresses, comma-separated [default: $POD_IPS, else for a gateway those of the
    /// default route's interface]
    #[arg(long, env = "OUTFALL_POD_IP", value_name = "ADDRESSES")]
    pod_ip: Vec<String>,

    /// The ConfigMap that the config is mounted from, to follow it through the Kubernetes API
    #[arg(long, env = "OUTFALL_CONFIG_MAP", value_name = "NAME")]
    config_map: Option<String>,

    /// The labels of the proxies that serve the same Services, which relieve a cordoned node
    #[arg(long, env = "OUTFALL_PEER_SELECTOR", value_name = "SELECTOR")]
    peer_selector: Option<String>,

    /// The selectorless Service in which a drain publishes its marker, for the witnesses to find
    #[arg(long, env = "OUTFALL_MARKER_SERVICE", value_name = "NAME")]
    marker_service: Option<String>,

    /// The DaemonSet of the witnesses that a drain asks whether each node has let go
    #[arg(long, env = "OUTFALL_WITNESS_DAEMON_SET", value_name = "NAME")]
    witness_daemon_set: Option<String>,

    /// Where to leave the drain's report, if this file exists
    #[arg(long, env = "OUTFALL_TERMINATION_LOG", value_name = "FILE")]
    #[arg(default_value = "/dev/termination-log")]
    pub termination_log: PathBuf,
}

impl PodArgs {
    pub fn addresses(&self) -> Result<Vec<IpAddr>, String> {
        pod_ips(&self.pod_ip, &env::var("POD_IPS").unwrap_or_default())
    }

    pub fn cluster(&self) -> Result<k8s::Options, String> {
        let variable = |name| object_name(name, env::var(name).ok());
        Ok(k8s::Options {
            namespace: variable("POD_NAMESPACE")?,
            pod: variable("POD_NAME")?,
            node: variable("NODE_NAME")?,
            config_map: object_name("--config-map", self.config_map.clone())?,
            peer_selector: (self.peer_selector.clone())
                .filter(|selector| !selector.trim().is_empty()),
            marker_service: object_name("--marker-service", self.marker_service.clone())?,
            witness_daemon_set: object_name(
                "--witness-daemon-set",
                self.witness_daemon_set.clone(),
            )?,
            host_network: false,
        })
    }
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
        let address = address.filter(|address| !address.to_canonical().is_unspecified());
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
