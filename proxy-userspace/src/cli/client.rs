//! How the commands call a running gateway.

use std::{
    env,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use hyper::{Method, Uri, http::uri::Authority};
use serde::de::DeserializeOwned;

use crate::{
    k8s::lookup::Pods,
    model::{
        Port,
        status::{Problem, with_key},
    },
    net::http::{self, Request},
    wait::BadInput,
};

pub const DEFAULT_PORT: u16 = 9002;
/// For every call but the wait for a drain or a move, which the gateway bounds.
const TIME_LIMIT: Duration = Duration::from_secs(30);
pub const API_TIME: Duration = Duration::from_secs(30);
const BODY_LIMIT: usize = 64 << 20;

#[derive(clap::Args)]
pub struct Gateway {
    /// The gateway's HTTP address [default: loopback, on the port of $OUTFALL_LISTEN or 9002]
    #[arg(long, env = "OUTFALL_ADDRESS", value_name = "HOST[:PORT]", value_parser = parse_address)]
    address: Option<String>,
    /// The --status-key of a gateway in another Pod, which under the chart is that Pod's UID
    #[arg(long)]
    key: Option<String>,
}

impl Gateway {
    pub async fn call<T: DeserializeOwned>(&self, method: Method, path: &str) -> anyhow::Result<T> {
        self.send(method, path, Some(TIME_LIMIT)).await
    }

    /// A call that the gateway answers only when a drain or a move ends.
    pub async fn hold<T: DeserializeOwned>(&self, method: Method, path: &str) -> anyhow::Result<T> {
        self.send(method, path, None).await
    }

    async fn send<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        time_limit: Option<Duration>,
    ) -> anyhow::Result<T> {
        let address = self
            .address
            .clone()
            .unwrap_or_else(|| local_address(listen_variable().as_deref()).to_string());
        let url: Uri =
            format!("http://{address}{}", with_key(path, self.key.as_deref())).parse()?;
        let request = Request::new(method, url)
            .time_limit(time_limit)
            .body_limit(BODY_LIMIT);
        let response = request.send().await.map_err(|error| match error {
            http::Error::Connect(cause) => anyhow!(
                "cannot reach a gateway at {address}: {cause}; \
                 start `{} run`, or give its --listen port with --address{}",
                super::program(),
                match path.starts_with("/status") || path.starts_with("/flows") {
                    true => ", or name a ProxyGroup with --group",
                    false => "",
                },
            ),
            other => anyhow!("the gateway at {address}: {other}"),
        })?;
        let status = response.status();
        if status.is_success() {
            return serde_json::from_slice(response.body()).with_context(|| {
                format!("{address} does not answer as this version of Outfall does")
            });
        }
        match serde_json::from_slice(response.body()) {
            Ok(Problem { error }) => bail!("{error} ({status})"),
            Err(_) => bail!("{address} answered {status}; is that a gateway's --listen port?"),
        }
    }
}

// Which cluster is meant. A doc comment here would become the commands' help.
#[derive(clap::Args)]
pub struct Cluster {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or the Pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

impl Cluster {
    pub async fn open(&self) -> Result<Pods, BadInput> {
        let pods = Pods::open_in(self.kubeconfig.as_deref(), self.context.as_deref(), None).await;
        pods.map_err(BadInput::of)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Via {
    /// Through the API server
    Api,
    /// At their own addresses
    Pod,
}

impl Via {
    pub fn is_relayed(chosen: Option<Self>, pods: &Pods) -> bool {
        chosen.map_or(!pods.is_in_cluster(), |via| via == Self::Api)
    }
}

/// It becomes part of a URL's path.
pub fn object_name(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    match text.starts_with(is_plain) && text.chars().all(|c| is_plain(c) || "-.".contains(c)) {
        true => Ok(text.to_owned()),
        false => Err("a name has only lower-case letters, digits, - and ."),
    }
}

/// Runs a command's calls on this thread.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(work);
    // A name lookup that was given up on must not hold the exit back.
    runtime.shutdown_background();
    result
}

/// The address of a command that is given no `--address`.
pub fn usual_address() -> Result<String, String> {
    match env::var("OUTFALL_ADDRESS") {
        Ok(text) => parse_address(&text).map_err(|cure| format!("OUTFALL_ADDRESS: {cure}")),
        Err(_) => Ok(local_address(listen_variable().as_deref()).to_string()),
    }
}

/// In an API proxy's Pod the plain port has a variable of its own.
fn listen_variable() -> Option<String> {
    let read = |name| env::var(name).ok();
    read("OUTFALL_HEALTH_LISTEN").or_else(|| read("OUTFALL_LISTEN"))
}

/// Where a gateway with this `--listen` value is reached from its own Pod.
fn local_address(listen: Option<&str>) -> SocketAddr {
    let listen = listen.unwrap_or_default();
    let loopback = listen
        .parse::<SocketAddr>()
        .ok()
        .filter(|address| address.ip().is_loopback());
    loopback.unwrap_or_else(|| {
        let port = listen.rsplit(':').next().and_then(|port| port.parse().ok());
        (Ipv4Addr::LOCALHOST, port.unwrap_or(DEFAULT_PORT)).into()
    })
}

pub fn parse_address(text: &str) -> Result<String, &'static str> {
    const FORM: &str = "write it as in 127.0.0.1:9002, [::1]:9002 or a host's name";
    let text = text
        .strip_prefix("http://")
        .unwrap_or(text)
        .trim_end_matches('/');
    if let Ok(ip) = text.parse() {
        return Ok(SocketAddr::new(ip, DEFAULT_PORT).to_string());
    }
    if let Ok(port) = text.trim_start_matches(':').parse::<Port>() {
        return Ok(format!("{}:{port}", Ipv4Addr::LOCALHOST));
    }
    let authority: Authority = text.parse().map_err(|_| FORM)?;
    match text.strip_prefix(authority.host()) {
        _ if authority.host().is_empty() => Err(FORM),
        Some("") => Ok(format!("{text}:{DEFAULT_PORT}")),
        Some(_) if authority.port_u16().is_some() => Ok(text.to_owned()),
        _ => Err(FORM),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_address_is_loopback_on_the_listen_port() {
        for (listen, expected) in [
            (None, "127.0.0.1:9002"),
            (Some("[::]:7"), "127.0.0.1:7"),
            (Some("0.0.0.0:7"), "127.0.0.1:7"),
            (Some("[::1]:7"), "[::1]:7"),
        ] {
            assert_eq!(local_address(listen).to_string(), expected);
        }
    }

    #[test]
    fn an_address_may_lack_its_host_or_its_port() {
        for (text, expected) in [
            ("proxy", "proxy:9002"),
            ("::1", "[::1]:9002"),
            (":7", "127.0.0.1:7"),
            ("http://[::1]:7/", "[::1]:7"),
        ] {
            assert_eq!(parse_address(text).as_deref(), Ok(expected));
        }
        for text in [
            "",
            "proxy:99999",
            "https://proxy",
            "proxy/status",
            "me@proxy:7",
        ] {
            assert!(parse_address(text).is_err(), "{text}");
        }
    }
}
