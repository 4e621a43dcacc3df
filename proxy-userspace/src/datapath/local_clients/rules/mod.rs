//! The routing rules, as the kernel has them.

mod order;

use std::net::IpAddr;

use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::{
    AddressFamily, IpProtocol, RouteNetlinkMessage as Message,
    route::RouteProtocol,
    rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange},
};

use order::Step;

use super::{
    End,
    runs::Run,
    table::{BACK_TO_NODE, INTO_PAIR},
};
use crate::{
    datapath::{
        error::{Doing, Error},
        network::{Netlink, family},
    },
    model::Protocol,
};

const FAMILIES: [AddressFamily; 2] = [AddressFamily::Inet, AddressFamily::Inet6];

/// A rule of ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ours {
    /// For what has been through the pair. It comes first, or such packets would go round again.
    Return,
    ToPair(Run),
}

pub fn routed(netlink: &mut Netlink) -> Result<Vec<Run>, Error> {
    let runs = list(netlink)?
        .into_iter()
        .filter_map(|rule| match read(&rule) {
            Some(Ours::ToPair(run)) => Some(run),
            _ => None,
        });
    Ok(runs.collect())
}

/// Routes `runs` into the pair, in the families of `addresses`. New rules are in force before old ones go.
pub fn ensure(netlink: &mut Netlink, addresses: &[IpAddr], runs: &[Run]) -> Result<(), Error> {
    let all = list(netlink)?;
    for kind in FAMILIES {
        let mut wanted = Vec::new();
        if !runs.is_empty() && addresses.iter().any(|address| family(*address) == kind) {
            wanted.push(Ours::Return);
            wanted.extend(runs.iter().copied().map(Ours::ToPair));
        }
        let present = all.iter().filter(|rule| rule.header.family == kind);
        for step in order::steps(kind, present.cloned().collect(), &wanted) {
            match step {
                Step::Add(rule) => add(netlink, rule)?,
                Step::Delete(rule) => delete(netlink, rule)?,
            }
        }
    }
    Ok(())
}

/// True if there were any.
pub fn remove(netlink: &mut Netlink) -> Result<bool, Error> {
    let found = list(netlink)?.iter().any(|rule| read(rule).is_some());
    ensure(netlink, &[], &[]).map(|()| found)
}

/// The rules of priority 0, in the order in which they apply.
fn list(netlink: &mut Netlink) -> Result<Vec<RuleMessage>, Error> {
    let request = Message::GetRule(RuleMessage::default());
    let replies = netlink.dump(&request).doing("list routing rules")?;
    let is_later = |attribute: &RuleAttribute| matches!(attribute, RuleAttribute::Priority(1..));
    let rules = replies.into_iter().filter_map(|reply| match reply {
        Message::NewRule(rule) if !rule.attributes.iter().any(is_later) => Some(rule),
        _ => None,
    });
    Ok(rules.collect())
}

fn is_local(rule: &RuleMessage) -> bool {
    let selects_nothing = |attribute: &RuleAttribute| {
        use RuleAttribute::{Priority, Protocol, SuppressPrefixLen, Table};
        matches!(
            attribute,
            Table(_) | Priority(_) | Protocol(_) | SuppressPrefixLen(u32::MAX)
        )
    };
    rule.header.table == libc::RT_TABLE_LOCAL && rule.attributes.iter().all(selects_nothing)
}

fn read(rule: &RuleMessage) -> Option<Ours> {
    let (mut table, mut protocol, mut ports) = (0, None, None);
    for attribute in &rule.attributes {
        match attribute {
            RuleAttribute::Table(id) => table = *id,
            RuleAttribute::IpProtocol(IpProtocol::Tcp) => protocol = Some(Protocol::Tcp),
            RuleAttribute::IpProtocol(IpProtocol::Udp) => protocol = Some(Protocol::Udp),
            RuleAttribute::DestinationPortRange(range) => ports = Some(range),
            _ => {}
        }
    }
    match table {
        BACK_TO_NODE => Some(Ours::Return),
        INTO_PAIR => Some(Ours::ToPair(Run {
            protocol: protocol?,
            first: ports?.start,
            last: ports?.end,
        })),
        _ => None,
    }
}

fn compose(family: AddressFamily, ours: Ours) -> RuleMessage {
    let mut rule = RuleMessage::default();
    (rule.header.family, rule.header.action) = (family, RuleAction::ToTable);
    rule.attributes = match ours {
        Ours::Return => vec![
            RuleAttribute::Table(BACK_TO_NODE),
            RuleAttribute::Iifname(End::Far.name().into()),
        ],
        Ours::ToPair(run) => vec![
            RuleAttribute::Table(INTO_PAIR),
            RuleAttribute::IpProtocol(match run.protocol {
                Protocol::Tcp => IpProtocol::Tcp,
                Protocol::Udp => IpProtocol::Udp,
            }),
            RuleAttribute::DestinationPortRange(RulePortRange {
                start: run.first,
                end: run.last,
            }),
        ],
    };
    // systemd-networkd removes every rule that it does not know, but for the kernel's.
    let protocol = RuleAttribute::Protocol(RouteProtocol::Kernel);
    rule.attributes.push(protocol);
    rule
}

/// A listing leaves priority 0 out, and a request without it means any.
fn at_zero(mut rule: RuleMessage) -> RuleMessage {
    rule.attributes.push(RuleAttribute::Priority(0));
    rule
}

fn add(netlink: &mut Netlink, rule: RuleMessage) -> Result<(), Error> {
    let added = netlink.request(Message::NewRule(at_zero(rule)), NLM_F_CREATE);
    added.map(drop).doing("add a routing rule")
}

fn delete(netlink: &mut Netlink, rule: RuleMessage) -> Result<(), Error> {
    let deleted = netlink.request(Message::DelRule(at_zero(rule)), 0);
    deleted.map(drop).doing("delete a routing rule")
}
