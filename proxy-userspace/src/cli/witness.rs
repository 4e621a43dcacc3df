//! `outfall witness`.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Context;
use clap::ArgGroup;
use hyper::Uri;

use crate::{model::witness::DEFAULT_PORT, net::http::host_and_port, witness};

const KUBE_PROXY_PORT: u16 = 10256;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("subject").required(true).multiple(true)))]
pub struct Args {
    /// The marker Service, as in http://outfall-marker.egress.svc:9003
    #[arg(long, env = "OUTFALL_MARKER", value_name = "URL", group = "subject")]
    #[arg(value_parser = server)]
    marker: Option<Uri>,

    /// The gateways' config, whose healthCheck URLs the witness probes outside Kubernetes
    #[arg(long, env = "OUTFALL_CONFIG", value_name = "FILE", group = "subject")]
    config: Option<PathBuf>,

    /// Where to serve HTTP; [::] takes both families
    #[arg(long, env = "OUTFALL_LISTEN", value_name = "ADDRESS:PORT")]
    #[arg(default_value_t = (Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into())]
    listen: SocketAddr,

    /// The node that the witness speaks for [default: the host's name]
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = node_name)]
    node_name: Option<String>,

    /// kube-proxy's health server, or just the node's address for port 10256 [default: none]
    #[arg(long, env = "OUTFALL_KUBE_PROXY", value_name = "URL", value_parser = kube_proxy)]
    kube_proxy: Option<Uri>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let node = match args.node_name {
        Some(name) => name,
        None => {
            let host = nix::sys::utsname::uname().context("cannot read the host's name")?;
            host.nodename().to_string_lossy().into_owned()
        }
    };
    let options = witness::Options {
        listen: args.listen,
        node,
        marker: args.marker,
        config: args.config,
        kube_proxy: args.kube_proxy,
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the runtime")?;
    runtime.block_on(witness::run(options))?;
    Ok(ExitCode::SUCCESS)
}

/// A URL with no path.
fn server(text: &str) -> Result<Uri, &'static str> {
    let is_plain = |url: &Uri| {
        // `Uri` takes a port that is no number for none.
        let whole = host_and_port(url).ok().zip(url.host().zip(url.authority()));
        whole.is_some_and(|((name, port), (host, authority))| {
            let spellings = [host.to_owned(), format!("{host}:{port}")];
            (1..=254).contains(&name.len()) && spellings.contains(&authority.to_string())
        }) && url.path() == "/"
            && url.query().is_none()
    };
    let url = text.parse().ok().filter(is_plain);
    url.ok_or("write http://HOST[:PORT], with no path")
}

fn kube_proxy(text: &str) -> Result<Uri, &'static str> {
    match text.parse::<IpAddr>() {
        Ok(ip) => server(&format!("http://{}", SocketAddr::new(ip, KUBE_PROXY_PORT))),
        Err(_) => server(text),
    }
}

fn node_name(text: &str) -> Result<String, &'static str> {
    let fits = (1..=253).contains(&text.len()) && !text.contains(char::is_control);
    let name = fits.then(|| text.to_owned());
    name.ok_or("a name has 1 to 253 bytes, and no control character")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nodes_address_stands_for_kube_proxys_usual_port() {
        for (text, url) in [
            ("192.0.2.1", "http://192.0.2.1:10256/"),
            ("2001:db8::1", "http://[2001:db8::1]:10256/"),
            ("http://node.test:1", "http://node.test:1/"),
        ] {
            assert_eq!(kube_proxy(text).unwrap(), url);
        }
    }

    #[test]
    fn a_url_that_would_not_be_dialled_as_written_is_refused() {
        for text in [
            "",
            "a:1",
            "https://a",
            "http://a/livez",
            "http://a?b",
            "http://a:70000",
            "http://u@a",
        ] {
            assert!(server(text).is_err(), "{text}");
        }
    }
}
