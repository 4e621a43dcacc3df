//! A group, a node that masquerades, and a Pod on it.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::{Agent, Plan, TUNNEL_PORT, entry};
use crate::{
    Config, Host, TARGET_PORT,
    floating::{Group, KEY},
};

pub struct Rig {
    pub agent: Agent,
    /// It is behind [`Rig::node`], and has the UID [`Rig::UID`].
    pub pod: Host,
    pub group: Group,
}

impl Rig {
    pub const UID: &str = "the-pods-uid";
    /// The name and the number of the policy in [`Rig::config`], which allows any destination.
    pub const POLICY: &str = "shop/policy/partner";
    pub const NUMBER: u16 = 7;

    /// So many members, with nothing running yet and a node that does not masquerade.
    pub fn new(members: usize) -> Self {
        let group = Group::new(members);
        Self {
            agent: Agent::on(&group.lab.client),
            pod: group.lab.client.add_host_behind(),
            group,
        }
    }

    /// The members run with [`Rig::config`], the node masquerades, and there is no plan yet.
    #[track_caller]
    pub fn started(members: usize) -> Self {
        let mut rig = Self::new(members);
        rig.masquerade();
        rig.start(rig.config());
        rig
    }

    /// As [`Rig::started`], and all that the Pod opens is captured.
    #[track_caller]
    pub fn capturing(members: usize) -> Self {
        let mut rig = Self::started(members);
        rig.select(Self::everything());
        rig
    }

    /// Starts the members, and waits for an owner, and for its standby if there can be one.
    #[track_caller]
    pub fn start(&mut self, config: Config) {
        match &mut self.group.members[..] {
            [only] => only.start(config),
            _ => drop(self.group.start_all(config)),
        }
        self.group.owner();
    }

    pub fn config(&self) -> Config {
        let policy = json!({"name": Self::POLICY, "number": Self::NUMBER});
        self.group.config().set("policies", json!([policy]))
    }

    pub fn node(&self) -> &Host {
        &self.group.lab.client
    }

    pub fn target(&self) -> &Host {
        &self.group.lab.target
    }

    /// The target's echo server, over IPv4 and IPv6.
    pub fn echoes(&self) -> [SocketAddr; 2] {
        [self.target().address(), self.target().address6()].map(|to| (to, TARGET_PORT).into())
    }

    /// From now on the Pods leave the node from its address, and from ports of its choice.
    pub fn masquerade(&self) {
        self.add_snat_rule("fib saddr type != local oifname eth0 masquerade random");
    }

    /// From now on wrapped packets leave the node from its address, and from this port.
    pub fn masquerade_to(&self, port: u16) {
        self.add_snat_rule(&format!("udp dport {TUNNEL_PORT} masquerade to :{port}"));
    }

    fn add_snat_rule(&self, rule: &str) {
        self.node().nft(&format!(
            "table inet pods {{ chain out {{
                type nat hook postrouting priority srcnat
                {rule}
            }}; }}"
        ));
    }

    /// From now on the node drops what fits this nftables match, before conntrack sees it.
    pub fn drop_at_node(&self, condition: &str) {
        self.node().nft(&format!(
            "table inet lossy {{ chain early {{
                type filter hook prerouting priority raw; {condition} drop
            }}; }}"
        ));
    }

    pub fn stop_dropping_at_node(&self) {
        self.node().nft("delete table inet lossy");
    }

    /// With the group, and no Pod.
    pub fn plan(&self) -> Plan {
        Plan::new(&self.group.addresses, KEY)
    }

    pub fn everything() -> [Value; 2] {
        ["0.0.0.0/0", "::/0"].map(|network| entry(network, Self::NUMBER))
    }

    /// Makes the Pod the only one that is selected, with these entries.
    #[track_caller]
    pub fn select(&mut self, entries: impl Into<Vec<Value>>) {
        let plan = self.plan().pod(Self::UID, &self.pod, entries);
        self.agent.apply(&plan);
    }

    /// What the owner has dropped of the policy's packets for this reason.
    #[track_caller]
    pub fn drops(&self, reason: &str) -> u64 {
        let metrics = self.group.members[self.group.owner()].metrics();
        let labels = [("service", Self::POLICY), ("reason", reason)];
        metrics
            .get("outfall_drops_total", &labels)
            .unwrap_or_default() as u64
    }
}
