//! The contestants of the mixed rows. Each serves the same Services, for TCP and UDP.

use std::{ops::RangeInclusive, path::Path, time::Duration};

use serde_json::json;

use super::Size;
use crate::{
    Config, Lab, Launch, Process, Service,
    bench::{
        Contestant,
        contestants::{forward, nat_table, offload},
        group::Group,
        lane::{Family, LISTEN_PORT, Lane, TARGET_PORT},
    },
};

/// Each has a target port, and so source ports, of its own.
pub const SERVICES: u16 = 256;
const FIRST_SOURCE_PORT: u16 = 12_000;
/// A member of a floating group takes one in so many of the source ports.
const PORT_SHARES: u16 = 4;
/// Between heartbeats. Filling the tables takes every core, and must not cause a move.
const INTERVAL: Duration = Duration::from_millis(500);

pub struct Gateway {
    pub lane: Lane,
    pub group: Option<Group>,
    family: Family,
}

/// What a row asks of a gateway.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub family: Family,
    pub size: Size,
    /// The build under test, and then any others.
    pub builds: &'a [&'a Path],
    /// The gateway is a node, which also routes the packets of others.
    pub is_host: bool,
}

impl Gateway {
    /// The error says why this machine cannot field the contestant.
    pub fn new(lab: &Lab, contestant: Contestant, setting: Setting) -> Result<Self, String> {
        let mut gateway = Self {
            lane: match contestant {
                Contestant::Wire | Contestant::Routing => Lane::new(lab, contestant)?,
                Contestant::Floating => Lane::floating(lab, contestant),
                _ => Lane::empty(lab, contestant),
            },
            group: None,
            family: setting.family,
        };
        match contestant {
            Contestant::Wire | Contestant::Routing => {}
            Contestant::Nftables => gateway.nftables(setting),
            Contestant::Flowtable => {
                gateway.nftables(setting);
                offload(&gateway.lane)?;
            }
            Contestant::Iptables => gateway.iptables(),
            Contestant::Haproxy => return Err("it needs real sockets at both ends".into()),
            Contestant::Outfall => gateway.outfall(setting.builds[0], setting),
            Contestant::Build(number) => gateway.outfall(setting.builds[number], setting),
            Contestant::Floating => gateway.floating(lab, setting),
        }
        Ok(gateway)
    }

    /// Those that a target may see.
    pub fn source_ports(&self, size: Size) -> RangeInclusive<u16> {
        let is_shared = self.lane.contestant == Contestant::Floating;
        let count = size.ports * if is_shared { PORT_SHARES } else { 1 };
        FIRST_SOURCE_PORT..=FIRST_SOURCE_PORT + count - 1
    }

    /// An owner with a standby keeps a closed connection's port for four intervals. Its clock is coarse.
    pub fn port_hold(&self) -> Option<Duration> {
        (self.group.as_ref()).map(|_| 4 * INTERVAL + Duration::from_millis(20))
    }

    fn config(&self, size: Size, adjust: impl Fn(Service) -> Service) -> Config {
        let service = |number: u16| {
            let (listen, target) = (LISTEN_PORT + number, TARGET_PORT + number);
            let service = Service::new(
                &format!("service-{number}"),
                self.lane.target(self.family).ip(),
            );
            adjust(service.tcp(listen, target).udp(listen, target))
        };
        let (first, last) = self.source_ports(size).into_inner();
        (0..SERVICES)
            .map(service)
            .fold(Config::default(), Config::service)
            .set("limits.flows", size.table)
            .set("limits.sourcePorts", format!("{first}-{last}"))
            .set("timeouts.udp", "1h")
            .set("timeouts.tcpHandshake", "1h")
    }

    fn outfall(&mut self, build: &Path, setting: Setting) {
        let launch = Launch::new(self.config(setting.size, |service| service)).binary(build);
        if !setting.is_host {
            return self.lane.middle.start(launch);
        }
        forward(&self.lane);
        let flags = ["--host-network", "--interface", "in", "--interface", "out"];
        self.lane.middle.start(launch.flags(&flags));
        for interface in ["in", "out"] {
            let hooks = self.lane.middle.tc_attachments(interface);
            assert_eq!(hooks.len(), 2, "a program each way: {hooks:?}");
        }
    }

    fn floating(&mut self, lab: &Lab, setting: Setting) {
        let clients = json!([self.lane.client(self.family)]);
        let config = self
            .config(setting.size, |service| {
                service.set("allowFrom", clients.clone())
            })
            .set("floating.interval", format!("{}ms", INTERVAL.as_millis()));
        self.group = Some(Group::start(&mut self.lane, Some(lab.add_proxy()), config));
    }

    fn nftables(&self, setting: Setting) {
        self.track_connections();
        let (table, target) = (self.family.table(), self.lane.target(self.family).ip());
        let entry = |number| {
            format!(
                "{} : {target} . {}",
                LISTEN_PORT + number,
                TARGET_PORT + number
            )
        };
        let map = Vec::from_iter((0..SERVICES).map(entry)).join(", ");
        let dnat = format!("meta l4proto {{ tcp, udp }} dnat {table} to th dport map {{ {map} }}");
        self.lane.middle.nft(&nat_table(table, &dnat));
        if setting.is_host {
            self.masquerade("ct status dnat masquerade");
        }
    }

    fn masquerade(&self, rule: &str) {
        let chain = format!("{} nat postrouting", self.family.table());
        (self.lane.middle).nft(&format!(
            "flush chain {chain}\nadd rule {chain} oif \"out\" {rule}"
        ));
    }

    /// It has no map, so each Service has its rules.
    fn iptables(&self) {
        self.track_connections();
        let mut rules = "*nat\n-A POSTROUTING -o out -j MASQUERADE\n".to_owned();
        let mut target = self.lane.target(self.family);
        for number in 0..SERVICES {
            target.set_port(TARGET_PORT + number);
            for protocol in ["tcp", "udp"] {
                rules += &format!(
                    "-A PREROUTING -p {protocol} --dport {} -j DNAT --to-destination {target}\n",
                    LISTEN_PORT + number
                );
            }
        }
        let restore = (self.lane.middle).command(format!("{}-restore", self.family.iptables()));
        let end = Process::spawn_with_input(restore, &(rules + "COMMIT\n")).wait();
        assert!(end.status.success(), "iptables failed: {}", end.stderr);
    }

    fn track_connections(&self) {
        forward(&self.lane);
        // A network card would have verified the checksums, which a packet socket cannot claim.
        self.set_conntrack("checksum", "0");
        for timeout in ["udp_timeout", "udp_timeout_stream", "tcp_timeout_syn_sent"] {
            self.set_conntrack(timeout, "3600");
        }
    }

    fn set_conntrack(&self, setting: &str, value: &str) {
        (self.lane.middle).set_sysctl(&format!("netfilter/nf_conntrack_{setting}"), value);
    }

    /// Holds netfilter to the source ports that Outfall has, or lets it keep the client's again.
    /// While it is held, a closed connection frees its port at once, as with Outfall. Two minutes
    /// of TIME_WAIT would leave it no port at all.
    pub fn limit_source_ports(&self, size: Size, is_limited: bool) {
        let (first, last) = self.source_ports(size).into_inner();
        match self.lane.contestant {
            Contestant::Nftables | Contestant::Flowtable if is_limited => {
                self.masquerade(&format!("meta l4proto tcp masquerade to :{first}-{last}"));
            }
            Contestant::Nftables | Contestant::Flowtable => self.masquerade("masquerade"),
            Contestant::Iptables => {
                let (program, verb) =
                    (self.family.iptables(), if is_limited { "-I" } else { "-D" });
                self.lane.middle.exec(&format!(
                    "{program} -t nat {verb} POSTROUTING -o out -p tcp -j MASQUERADE --to-ports {first}-{last}"
                ));
            }
            _ => return,
        }
        self.set_conntrack(
            "tcp_timeout_time_wait",
            if is_limited { "0" } else { "120" },
        );
    }

    /// Keeps closed connections from taking the last room in conntrack's table.
    pub fn shorten_time_wait(&self) {
        if self.lane.contestant.is_netfilter() {
            self.set_conntrack("tcp_timeout_time_wait", "1");
        }
    }

    /// The flows that it holds, by its own count. The wire and plain routing have none.
    pub fn flows(&self) -> Option<u64> {
        let middle = &self.lane.middle;
        if self.lane.contestant.is_netfilter() {
            middle.sysctl("netfilter/nf_conntrack_count").parse().ok()
        } else {
            (middle.has_run()).then(|| middle.metrics().count("outfall_connections_active", &[]))
        }
    }
}
