//! The `floating` block of a group's config, and when its Services may lead to those addresses.
//!
//! An address carries nothing until a proxy has announced it, and a proxy that drops one resets its
//! connections. So a new address enters the config first, and the Services follow once it has an
//! owner. An old one leaves the Services first, and stays in the config for the nodes that lag.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use serde_json::json;

use super::{
    desired::{DesiredConfig, LINGER},
    objects::Route,
    reports::Report,
    request::{Group, Request},
    resources,
    snapshot::Snapshot,
};
use crate::{
    model::{
        floating::{Announce, Floating, Role},
        settings::check_target,
    },
    operator::{
        api::{GroupType, NotReady},
        names::KEY_FILE,
    },
};

/// How long a member stays listed with no Pod, so that a Pod's replacement changes no config.
pub const MEMBER_LINGER: Duration = Duration::from_secs(60);

/// The group that has each floating address.
type Holders<'a> = HashMap<IpAddr, &'a str>;

#[derive(Default)]
pub struct Planner {
    /// When each address and each member was last needed.
    needed: HashMap<IpAddr, Instant>,
}

impl Planner {
    /// Gives the snapshot's groups their blocks. Returns why some do not get what they ask for.
    /// Those keep the addresses that they have.
    pub fn plan(
        &mut self,
        snapshot: &mut Snapshot,
        configs: &BTreeMap<String, DesiredConfig>,
    ) -> HashMap<String, NotReady> {
        let (mut holders, mut withheld) = (Holders::new(), HashMap::new());
        for (name, desired) in configs {
            let block = desired.config().floating.iter();
            let held = block.flat_map(|block| &block.addresses);
            holders.extend(
                held.chain(routed(name, snapshot))
                    .map(|address| (*address, &**name)),
            );
        }
        for (name, desired) in configs {
            let (group, before) = (&snapshot.groups[name], desired.config().floating.as_ref());
            if before.is_none() && group.floating_addresses.is_empty() {
                continue;
            }
            let members = self.members(group, before, snapshot);
            let mut wanted = group.floating_addresses.clone();
            let asked = accept(group, &members, &holders, snapshot).unwrap_or_else(|why| {
                withheld.insert(name.clone(), why);
                wanted = before.map_or(&wanted, |block| &block.addresses).clone();
                None
            });
            let block = asked.or_else(|| before.cloned()).map(|block| Floating {
                addresses: self.addresses(name, &wanted, before, snapshot),
                members,
                ..block
            });
            let block = block.filter(|block| !block.addresses.is_empty());
            let held = block.iter().flat_map(|block| &block.addresses);
            holders.extend(held.map(|address| (*address, &**name)));
            if let Some(group) = snapshot.groups.get_mut(name) {
                (group.floating_addresses, group.base.floating) = (wanted, block);
            }
        }
        (self.needed).retain(|_, last| snapshot.now < *last + MEMBER_LINGER);
        count_as_inside(&holders, snapshot);
        withheld
    }

    /// The `wanted` come first, since the first address of a family is the usual source.
    fn addresses(
        &mut self,
        group: &str,
        wanted: &[IpAddr],
        before: Option<&Floating>,
        snapshot: &Snapshot,
    ) -> Vec<IpAddr> {
        self.keep(wanted.iter().chain(routed(group, snapshot)), snapshot.now);
        let mut old = before.map_or(Vec::new(), |block| block.addresses.clone());
        old.retain(|address| !wanted.contains(address) && self.lingers(*address, LINGER, snapshot));
        let addresses = wanted.iter().copied().chain(old);
        addresses.take(Floating::MAX_ADDRESSES).collect()
    }

    fn members(
        &mut self,
        group: &Group,
        before: Option<&Floating>,
        snapshot: &Snapshot,
    ) -> Vec<IpAddr> {
        let listed = before.map_or(&[][..], |block| &block.members);
        let proxies = snapshot.proxies.iter().map(|(proxy, _)| proxy);
        let proxies = proxies.filter(|proxy| proxy.group == group.name);
        let first = (listed.first().copied())
            .or_else(|| proxies.clone().map(|proxy| proxy.address.ip()).next());
        let said = snapshot.reports(&group.name).map(|report| &report.floating);
        let on_duty = Vec::from_iter(said.flat_map(|said| [said.owner, said.standby]).flatten());
        self.keep(group.addresses.iter().chain(&on_duty), snapshot.now);

        let mut candidates = group.addresses.clone();
        candidates.retain(|address| check_target(*address).is_ok());
        let lingering = listed.iter().copied();
        candidates
            .extend(lingering.filter(|member| self.lingers(*member, MEMBER_LINGER, snapshot)));
        let is_floating = |member| before.is_some_and(|block| block.addresses.contains(&member));
        let mut members = Vec::from_iter(candidates.into_iter().filter(|member| {
            first.is_some_and(|first| first.is_ipv4() == member.is_ipv4()) && !is_floating(*member)
        }));
        // Past the limit, the last in this order are left out.
        members.sort_by_cached_key(|member| {
            let is_ready =
                (proxies.clone()).any(|proxy| proxy.ready && proxy.address.ip() == *member);
            let (has_pod, is_listed) = (group.addresses.contains(member), listed.contains(member));
            (!on_duty.contains(member), !has_pod, !is_listed, !is_ready)
        });
        members.truncate(Floating::MAX_MEMBERS);
        members.sort();
        members
    }

    fn keep<'a>(&mut self, addresses: impl Iterator<Item = &'a IpAddr>, now: Instant) {
        self.needed.extend(addresses.map(|address| (*address, now)));
    }

    /// What the last leader had listed counts as needed until now.
    fn lingers(&mut self, address: IpAddr, linger: Duration, snapshot: &Snapshot) -> bool {
        snapshot.now < *self.needed.entry(address).or_insert(snapshot.now) + linger
    }
}

/// The floating addresses that a group's Services lead to.
fn routed<'a>(group: &'a str, snapshot: &'a Snapshot) -> impl Iterator<Item = &'a IpAddr> {
    let routes = snapshot.routes.values();
    let routes = routes.filter(move |route| route.group.as_deref() == Some(group));
    routes.flat_map(|route| &route.floating_addresses)
}

/// The block that a group asks for, as the gateway's own loader reads it.
fn accept(
    group: &Group,
    members: &[IpAddr],
    holders: &Holders,
    snapshot: &Snapshot,
) -> Result<Option<Floating>, NotReady> {
    if group.floating_addresses.is_empty() {
        return Ok(None);
    }
    if !holders.values().any(|holder| *holder == group.name) {
        check_releases(&group.name, snapshot)?;
    }
    let block = json!({
        "addresses": group.floating_addresses,
        "members": members,
        "keyFile": KEY_FILE,
        "announce": group.announce.clone().unwrap_or_default(),
    });
    let config = resources::load(json!({"version": "v1", "floating": block})).map_err(|error| {
        NotReady::new("Invalid", error.placeless().trim_start_matches("floating."))
    })?;
    // A cloud lists a floating address among those of the node that it is at.
    let is_l2 = (config.floating.iter()).any(|block| block.announce == Announce::L2);
    for &address in &group.floating_addresses {
        let other = match holders.get(&address) {
            Some(holder) if *holder == group.name => continue,
            Some(holder) => format!("ProxyGroup {holder}"),
            None if is_l2 && snapshot.topology.nodes.contains(address) => "a node".into(),
            None if snapshot.pods.all.contains(address) => "a Pod".into(),
            None if snapshot.topology.cluster_ips.contains(address) => "the ClusterIPs".into(),
            None => continue,
        };
        let why = format!("{address} belongs to {other}; choose an address that is unused");
        return Err(NotReady::new("AddressTaken", why));
    }
    Ok(config.floating)
}

/// A proxy that does not know `floating` would refuse the whole config. The release that brought
/// it also brought the checks port, and the Pods that have the key.
fn check_releases(group: &str, snapshot: &Snapshot) -> Result<(), NotReady> {
    let is_any_unheard = snapshot.reports(group).next().is_none()
        || (snapshot.ready(group).iter()).any(|(_, poll)| poll.report().is_none());
    if snapshot
        .reports(group)
        .any(|report| !report.has_checks_port)
    {
        let why = "a proxy runs a release without floating addresses; give it a newer image";
        Err(NotReady::new("ImageTooOld", why))
    } else if is_any_unheard {
        let why = "the addresses wait for the proxies to answer";
        Err(NotReady::new("Progressing", why))
    } else {
        Ok(())
    }
}

/// A floating address leads to a group's listen ports as a node's does, so it is no target either.
fn count_as_inside(holders: &Holders, snapshot: &mut Snapshot) {
    let groups = snapshot.groups.values_mut();
    let egress = groups.filter(|group| group.kind == GroupType::Egress && !holders.is_empty());
    for tenancy in egress.filter_map(|group| group.base.tenancy.as_mut()) {
        let floating = holders.keys().copied().map(IpNet::from);
        let others = tenancy.cluster_networks.as_slice().iter().copied();
        tenancy.cluster_networks = others.chain(floating).collect();
    }
}

/// How far the proxies of a group are with its floating addresses.
pub struct Ownership {
    /// Some proxy knows of an owner that has announced itself.
    pub is_announced: bool,
    /// That owner, and every ready proxy, has all that the group asks for.
    is_complete: bool,
}

impl Ownership {
    pub fn of(group: &Group, snapshot: &Snapshot) -> Self {
        let has_all = |report: &Report| {
            (group.floating_addresses.iter())
                .all(|wanted| report.floating.addresses.contains(wanted))
        };
        let announced = || {
            let reports = snapshot.reports(&group.name);
            reports.filter(|report| report.floating.owner.is_some() && report.floating.announced)
        };
        let ready = snapshot.ready(&group.name);
        Self {
            is_announced: announced().next().is_some(),
            is_complete: ready
                .iter()
                .all(|(_, poll)| poll.report().is_some_and(has_all))
                && announced().any(|report| report.floating.role == Role::Owner && has_all(report)),
        }
    }

    pub fn fault(&self, group: &str) -> Option<NotReady> {
        let why = || {
            format!(
                "no proxy owns the addresses of ProxyGroup {group}; tell its owner, since its status says why"
            )
        };
        (!self.is_announced).then(|| NotReady::new("NoOwner", why()))
    }

    /// The addresses that a Service with this route should lead to now, or none for the Pods.
    /// `None` if it has to wait before it leads to this group at all.
    pub fn endpoints<'a>(
        &self,
        group: &'a Group,
        route: Option<&'a Route>,
    ) -> Option<&'a [IpAddr]> {
        if self.is_complete || group.floating_addresses.is_empty() {
            return Some(&group.floating_addresses);
        }
        let route = route.filter(|route| route.group.as_ref() == Some(&group.name))?;
        Some(&route.floating_addresses)
    }
}

/// Whether a request's ClusterIP Service leads to floating addresses, or will once it is made.
pub fn is_floating(request: &Request, snapshot: &Snapshot) -> bool {
    let routed = snapshot.routes.get(&request.cluster_service);
    let routed = routed.map(|route| &route.floating_addresses);
    let wanted = || Some(&snapshot.groups.get(&request.group)?.floating_addresses);
    routed
        .or_else(wanted)
        .is_some_and(|addresses| !addresses.is_empty())
}
