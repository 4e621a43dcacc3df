//! The keys under `floating`, and what they ask of the Services and the source ports.

use std::{net::IpAddr, ops::RangeInclusive, path::PathBuf, time::Duration};

use serde::Deserialize;

use super::{
    Fault, addresses,
    error::quoted,
    key::{Key, List, Text},
    values,
};
use crate::model::{
    Family, Port, PortRange, Target,
    floating::{Announce, Floating},
    spelling::format_duration,
};

/// `default`, `main` and `local`. A host route there would swallow the node's own packets.
const KERNEL_TABLES: RangeInclusive<u32> = 253..=255;
/// Those of the policy routing for local clients.
const OWN_TABLES: RangeInclusive<u32> = 0x0fa1_0000..=0x0fa1_00ff;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct FloatingKeys {
    addresses: List,
    members: List,
    key_file: Text,
    port: Text,
    interval: Text,
    announce: Key<AnnounceKeys>,
}

pub(super) fn settings(keys: &Key<FloatingKeys>) -> Result<Floating, Fault> {
    let list = keys.require("addresses", &keys.addresses, "[192.0.2.50]")?;
    let addresses = distinct(list, Floating::MAX_ADDRESSES)?;
    if addresses.is_empty() {
        return Err(list.fault("the list is empty", "add an address, or remove `floating`"));
    }
    let list = keys.require("members", &keys.members, "[192.0.2.11, 192.0.2.12]")?;
    let key_file = keys.require("keyFile", &keys.key_file, "/etc/outfall/key")?;
    let default_port = const { Port::new(Floating::DEFAULT_PORT).unwrap() };
    Ok(Floating {
        members: members(list, &addresses)?,
        addresses,
        key_file: key_file.parse(path)?,
        port: keys.port.read_or(values::port, default_port)?,
        interval: (keys.interval).read_or(interval, Floating::DEFAULT_INTERVAL)?,
        announce: announce(&keys.announce)?,
    })
}

fn distinct(list: &List, most: usize) -> Result<Vec<IpAddr>, Fault> {
    if list.len() > most {
        let problem = format!("{} addresses are over the limit of {most}", list.len());
        return Err(list.too_long(problem, "split them among several gateways"));
    }
    let mut found = Vec::new();
    for item in list.iter() {
        let address = item.parse(addresses::host)?;
        if found.contains(&address) {
            return Err(item.fault(format!("{address} is listed twice"), "list it once"));
        }
        found.push(address);
    }
    Ok(found)
}

/// The list may be empty, as that of a group is before it has Pods.
fn members(list: &List, floating: &[IpAddr]) -> Result<Vec<IpAddr>, Fault> {
    let members = distinct(list, Floating::MAX_MEMBERS)?;
    for (item, member) in list.iter().zip(&members) {
        if floating.contains(member) {
            return Err(item.fault(
                format!("{member} is also a floating address"),
                "list each proxy's own address here, and under `addresses` only ones that no host has",
            ));
        }
        if member.is_ipv4() != members[0].is_ipv4() {
            return Err(item.fault(
                format!("{member} is not of the family of {}", members[0]),
                "list one address of each proxy, all IPv4 or all IPv6",
            ));
        }
    }
    Ok(members)
}

fn path(text: &str) -> Result<PathBuf, Fault> {
    if text.is_empty() || text.contains(char::is_control) {
        // Not quoted: it may be the key itself.
        let cure = "write the path of the file that holds the key";
        return Err(Fault::new("this is not a path", cure));
    }
    Ok(text.into())
}

fn interval(text: &str) -> Result<Duration, Fault> {
    let interval = values::duration(text)?;
    if !Floating::INTERVALS.contains(&interval) {
        let least = format_duration(*Floating::INTERVALS.start());
        let most = format_duration(*Floating::INTERVALS.end());
        return Err(Fault::new(
            format!("{} is out of range", quoted(text)),
            format!("write a time from {least} to {most}"),
        ));
    }
    Ok(interval)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct AnnounceKeys {
    mode: Text,
    table: Text,
    url: Text,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    L2,
    Route,
    Webhook,
}

fn announce(keys: &Key<AnnounceKeys>) -> Result<Announce, Fault> {
    let mode = keys.mode.read_or(mode, Mode::L2)?;
    for (key, needed) in [(&keys.table, Mode::Route), (&keys.url, Mode::Webhook)] {
        if key.given().is_some() && mode != needed {
            return Err(key.fault(
                format!("this key has no meaning in mode {mode:?}"),
                format!("remove it, or write `mode: {needed:?}`"),
            ));
        }
    }
    Ok(match mode {
        Mode::L2 => Announce::L2,
        Mode::Route => Announce::Route {
            table: keys.require("table", &keys.table, "100")?.parse(table)?,
        },
        Mode::Webhook => {
            let url = keys.require("url", &keys.url, "http://127.0.0.1:9006/move")?;
            let url = url.parse(addresses::webhook)?;
            Announce::Webhook { url }
        }
    })
}

fn mode(text: &str) -> Result<Mode, Fault> {
    match text.to_ascii_lowercase().as_str() {
        "l2" => Ok(Mode::L2),
        "route" => Ok(Mode::Route),
        "webhook" => Ok(Mode::Webhook),
        _ => Err(Fault::new(
            format!("{} is not a way to announce", quoted(text)),
            "write L2, Route or Webhook",
        )),
    }
}

fn table(text: &str) -> Result<u32, Fault> {
    let table = values::number(text, 1..=u32::MAX)?;
    if KERNEL_TABLES.contains(&table) || OWN_TABLES.contains(&table) {
        return Err(Fault::new(
            format!("table {table} is reserved, since the node routes by it"),
            "choose a table that only the routing daemon reads, such as 100",
        ));
    }
    Ok(table)
}

pub(super) fn check_target(floating: &Floating, target: &Target) -> Result<(), Fault> {
    let Target::Address(target) = *target else {
        return Ok(());
    };
    let family = Family::of(target);
    if floating.addresses.contains(&target) {
        return Err(Fault::new(
            format!("{target} is a floating address"),
            "write the address of the host that the connections are for",
        ));
    }
    if !(floating.addresses.iter()).any(|address| Family::of(*address) == family) {
        return Err(Fault::new(
            format!("there is no floating {family} address from which to reach {target}"),
            "add one to floating.addresses, or write a target of the other family",
        ));
    }
    Ok(())
}

pub(super) fn check_sources(floating: &Floating, sources: &[IpAddr]) -> Result<(), Fault> {
    match (sources.iter()).find(|source| !floating.addresses.contains(source)) {
        None => Ok(()),
        Some(source) => Err(Fault::new(
            format!("{source} is not a floating address, so its flows could not move"),
            "write one of floating.addresses, or remove the key",
        )),
    }
}

pub(super) fn check_listen_port(floating: &Floating, port: Port) -> Result<(), Fault> {
    if port == floating.port {
        return Err(Fault::new(
            format!("port {port} is floating.port, on which the members talk"),
            "choose another listenPort, or another floating.port",
        ));
    }
    Ok(())
}

/// Every member must be left with a port of its own.
pub(super) fn check_source_ports(
    range: PortRange,
    is_listen_port: impl Fn(Port) -> bool,
) -> Result<(), Fault> {
    let shares = Floating::PORT_SHARES;
    let is_free = |port| range.contains(port) && !is_listen_port(port);
    let is_whole_run = |first: u16| {
        (first..=first + (shares - 1)).all(|port| Port::new(port).is_some_and(is_free))
    };
    let mut starts = (range.first.get()..=range.last.get()).filter(|port| port % shares == 0);
    if !starts.any(is_whole_run) {
        return Err(Fault::new(
            format!("{range} has too few free ports for the members to share"),
            format!("widen it to hold {shares} in a row that start at a multiple of {shares}"),
        ));
    }
    Ok(())
}
