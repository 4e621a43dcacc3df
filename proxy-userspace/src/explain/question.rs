//! What is asked.

use std::{net::IpAddr, str::FromStr};

use crate::{
    agent::Key,
    config,
    model::{Port, Protocol, Target, tenancy::TargetRule},
};

pub struct Question {
    pub pod: String,
    pub destination: Destination,
    pub protocol: Protocol,
    /// What the Pod gets for the name. With none, the name is looked up here.
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub host: Target,
    pub port: Port,
}

impl FromStr for Destination {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "write it as in api.example.com:443, 192.0.2.1:443 or [2001:db8::1]:443";
        let (host, port) = text.rsplit_once(':').ok_or(FORM)?;
        let bracketed = host
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'));
        let address = match bracketed {
            Some(inner) => Some(IpAddr::V6(inner.parse().or(Err(FORM))?)),
            None if host.contains([':', '/']) => return Err(FORM),
            None => host.parse().ok(),
        };
        let host = match (address, config::target_rule(host)) {
            (Some(address), _) => Target::Address(address.to_canonical()),
            (None, Some(TargetRule::Name(name))) => Target::Name(name),
            (None, _) => return Err(FORM),
        };
        let port = port.parse().or(Err("a port is a number from 1 to 65535"))?;
        Ok(Self { host, port })
    }
}

/// The Service that a Pod's search list would make of a name, and whether it can mean nothing else.
pub fn as_service(name: &str, namespace: &str) -> Option<(Key, bool)> {
    match Vec::from_iter(name.split('.'))[..] {
        [name] => Some((Key::new(namespace, name), true)),
        [name, namespace] => Some((Key::new(namespace, name), false)),
        [name, namespace, "svc"] | [name, namespace, "svc", "cluster", "local"] => {
            Some((Key::new(namespace, name), true))
        }
        [name, namespace, "svc", ..] => Some((Key::new(namespace, name), false)),
        _ => None,
    }
}
