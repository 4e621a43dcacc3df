//! `outfall explain`

use std::{net::IpAddr, process::ExitCode, time::Duration};

use anyhow::Context;
use tokio::time::timeout;

use super::{
    client::{Cluster, block_on, object_name},
    output::{list, print_as},
};
use crate::{
    explain::{self, Destination, Explanation, Proxy, Question, Route, Verdict},
    model::{Protocol, Target},
    wait::BadInput,
};

const API_TIME: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// The Pod that opens the connection, as NAME or pod/NAME
    #[arg(value_parser = pod)]
    pod: String,
    /// What the Pod dials: an address, a DNS name or a Service's name, and a port
    #[arg(value_name = "DESTINATION:PORT")]
    destination: Destination,
    /// The Pod's namespace [default: the context's]
    #[arg(long, short, value_parser = object_name)]
    namespace: Option<String>,
    /// The connection's protocol, which is tcp or udp
    #[arg(long, default_value = "tcp", value_parser = protocol)]
    protocol: Protocol,
    /// An address that the Pod gets for the DNS name; repeatable [default: look the name up here]
    #[arg(long, value_name = "ADDRESS")]
    resolve: Vec<IpAddr>,
    #[command(flatten)]
    cluster: Cluster,
    /// Print the explanation as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if matches!(args.destination.host, Target::Address(_)) && !args.resolve.is_empty() {
        let why = "--resolve is for a name, and the destination is an address";
        return Err(BadInput(why.into()).into());
    }
    let question = Question {
        pod: args.pod,
        destination: args.destination,
        protocol: args.protocol,
        addresses: args.resolve.iter().map(IpAddr::to_canonical).collect(),
    };
    let explanation = block_on(async {
        let pods = args.cluster.open().await?;
        let work = explain::explain(&pods, args.namespace.as_deref(), &question);
        let explanation = timeout(API_TIME, work).await;
        Ok(explanation.context("the API server does not answer")??)
    })?;
    print_as(args.json, &explanation, text)?;
    Ok(ExitCode::SUCCESS)
}

fn pod(text: &str) -> Result<String, &'static str> {
    match text.split_once('/') {
        None => object_name(text),
        Some(("pod" | "pods" | "po", name)) => object_name(name),
        Some(_) => Err("name a Pod, and give its namespace with --namespace"),
    }
}

fn protocol(text: &str) -> Result<Protocol, &'static str> {
    Protocol::parse(&text.to_ascii_uppercase()).ok_or("write tcp or udp")
}

fn text(explanation: &Explanation) -> String {
    let Explanation {
        namespace,
        pod,
        destination,
        port,
        protocol,
        ..
    } = explanation;
    let node = explanation.node.as_deref().unwrap_or("no node yet");
    let mut lines = vec![
        line("From", format!("Pod {namespace}/{pod}, on {node}")),
        line("To", format!("{destination}, port {port}/{protocol}")),
    ];
    for route in &explanation.routes {
        lines.push(String::new());
        let addresses = list(&route.addresses);
        if !route.addresses.is_empty() && addresses != *destination {
            lines.push(line("Address", addresses));
        }
        lines.extend(route_lines(route, explanation.not_seen.is_empty()));
    }
    if !explanation.not_seen.is_empty() {
        lines.push("\nNot seen:".into());
        lines.extend(explanation.not_seen.iter().map(|what| format!("  {what}")));
    }
    lines.join("\n")
}

fn route_lines(route: &Route, saw_all: bool) -> Vec<String> {
    let verdict = match route.verdict {
        Verdict::Proxied => "proxied",
        Verdict::Direct => "direct",
        Verdict::Refused => "refused",
        Verdict::Waiting => "waiting",
        Verdict::Unknown => "unknown",
    };
    let caveat = match saw_all || route.verdict == Verdict::Unknown {
        true => "",
        false => ", as far as can be seen",
    };
    let one_of = |choices: Vec<String>| match choices.len() {
        0 => None,
        1 => Some(list(choices)),
        _ => Some(format!("one of {}", list(choices))),
    };
    let sources = route.sources.iter().map(IpAddr::to_string);
    let fields = [
        ("Verdict", Some(format!("{verdict}{caveat}"))),
        ("Why", Some(route.message.clone())),
        ("Group", route.group.clone()),
        ("Proxy", one_of(route.proxies.iter().map(proxy).collect())),
        ("Standby", route.standby.as_ref().map(proxy)),
        ("Source", one_of(sources.collect())),
        ("Target", route.target.clone()),
    ];
    let notes = route.notes.iter().map(|note| ("Note", Some(note.clone())));
    let fields = fields.into_iter().chain(notes);
    (fields.filter_map(|(label, value)| Some(line(label, value?)))).collect()
}

fn proxy(Proxy { pod, node }: &Proxy) -> String {
    format!("{} on {}", pod.as_deref().unwrap_or("the one"), list(node))
}

fn line(label: &str, value: String) -> String {
    format!("{:9}{value}", format!("{label}:"))
}
