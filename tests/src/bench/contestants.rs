//! What stands in the middle of a lane.

use super::lane::{Family, Lane, TARGET_PORT, spare_ports};
use crate::{Config, Process, Service, eventually, raw::Program};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Contestant {
    /// A bare eBPF redirect with no NAT: the floor.
    Wire,
    Routing,
    Nftables,
    Flowtable,
    Iptables,
    Haproxy,
    Outfall,
    /// Outfall as the owner in a floating group, with a standby.
    Floating,
    /// Another build of Outfall, numbered from 1.
    Build(usize),
}

impl Contestant {
    /// Those of the rows with one flow.
    pub const ALL: [Self; 7] = [
        Self::Wire,
        Self::Routing,
        Self::Nftables,
        Self::Flowtable,
        Self::Iptables,
        Self::Haproxy,
        Self::Outfall,
    ];

    pub fn name(self) -> String {
        match self {
            Self::Haproxy => "HAProxy".into(),
            Self::Outfall => "Outfall".into(),
            Self::Floating => "Outfall, floating".into(),
            Self::Build(number) => format!("build {number}"),
            _ => format!("{self:?}").to_lowercase(),
        }
    }

    pub(super) fn absence(self, cause: &str) -> String {
        format!("Left out, {}: {cause}", self.name())
    }

    pub fn is_netfilter(self) -> bool {
        matches!(self, Self::Nftables | Self::Flowtable | Self::Iptables)
    }

    /// Whether the target sees the proxy's address in place of the client's.
    pub fn translates(self) -> bool {
        !matches!(self, Self::Wire | Self::Routing)
    }

    pub(super) fn enter(self, lane: &mut Lane) -> Result<(), String> {
        match self {
            Self::Wire => wire(lane),
            Self::Routing => forward(lane),
            Self::Nftables => nftables(lane),
            Self::Flowtable => {
                nftables(lane);
                return offload(lane);
            }
            Self::Iptables => iptables(lane),
            Self::Haproxy => haproxy(lane),
            Self::Outfall => lane.middle.start(outfall_config(lane)),
            Self::Floating | Self::Build(_) => return Err("it runs only mixed traffic".into()),
        }
        Ok(())
    }
}

fn wire(lane: &Lane) {
    for (from, to) in [("in", "out"), ("out", "in")] {
        let (program, from) = (
            Program::redirecting(lane.interface(to)),
            lane.interface(from),
        );
        lane.middle
            .run(|| program.attach_first(from))
            .expect("attach by TCX, which needs Linux 6.6");
    }
}

pub(super) fn forward(lane: &Lane) {
    lane.middle.set_sysctl("ipv4/ip_forward", "1");
    lane.middle.set_sysctl("ipv6/conf/all/forwarding", "1");
}

fn nftables(lane: &Lane) {
    forward(lane);
    for family in Family::BOTH {
        let (port, target) = (family.listen_port(), lane.target(family));
        lane.middle.nft(&nat_table(
            family.table(),
            &format!("meta l4proto {{ tcp, udp }} th dport {port} dnat to {target}"),
        ));
    }
}

pub(super) fn nat_table(family: &str, dnat: &str) -> String {
    format!(
        "table {family} nat {{
            chain prerouting {{ type nat hook prerouting priority dstnat; {dnat}; }}
            chain postrouting {{ type nat hook postrouting priority srcnat; oif \"out\" masquerade; }}
        }}"
    )
}

/// Adds a flowtable to nftables.
pub(super) fn offload(lane: &Lane) -> Result<(), String> {
    let mut nft = lane.middle.command("nft");
    nft.args(["-f", "-"]);
    let script = "table inet fast {
        flowtable flows { hook ingress priority 0; devices = { \"in\", \"out\" }; }
        chain forward { type filter hook forward priority 0; meta l4proto { tcp, udp } flow add @flows; }
    }\n";
    let end = Process::spawn_with_input(nft, script).wait();
    let complaint = end
        .stderr
        .lines()
        .next()
        .and_then(|line| line.rsplit(": ").next())
        .unwrap_or_default();
    if end.status.success() {
        Ok(())
    } else {
        Err(format!("this kernel has none ({complaint})"))
    }
}

fn iptables(lane: &Lane) {
    forward(lane);
    for family in Family::BOTH {
        let program = family.iptables();
        let (port, target) = (family.listen_port(), lane.target(family));
        for protocol in ["tcp", "udp"] {
            lane.middle.exec(&format!("{program} -t nat -A PREROUTING -p {protocol} --dport {port} -j DNAT --to-destination {target}"));
        }
        lane.middle.exec(&format!(
            "{program} -t nat -A POSTROUTING -o out -j MASQUERADE"
        ));
    }
}

/// One thread, since a race runs on one core; no logging, and splicing where it pays.
fn haproxy(lane: &mut Lane) {
    spare_ports(&lane.middle);
    let mut config =
        "global\n nbthread 1\n maxconn 1000\ndefaults\n mode tcp\n option splice-auto\n \
                      timeout connect 5s\n timeout client 1h\n timeout server 1h\n"
            .to_owned();
    for family in Family::BOTH {
        let (name, front, target) = (family.name(), lane.front(family), lane.target(family));
        config += &format!(
            "listen {name}\n bind {}:{}\n server target {}:{TARGET_PORT}\n",
            front.ip(),
            front.port(),
            target.ip()
        );
    }
    let mut command = lane.middle.command("haproxy");
    command.args(["-db", "-f", "/dev/stdin"]);
    let haproxy = Process::spawn_with_input(command, &config);
    eventually("HAProxy listens", || {
        assert!(haproxy.is_running(), "HAProxy exited: {}", haproxy.stderr());
        lane.middle.exec("ss -Hltn").lines().count() == Family::BOTH.len()
    });
    lane.daemon = Some(haproxy);
}

pub(super) fn outfall_config(lane: &Lane) -> Config {
    Family::BOTH
        .into_iter()
        .fold(Config::default(), |config, family| {
            let (service, port) = (
                Service::new(family.name(), lane.target(family).ip()),
                family.listen_port(),
            );
            config.service(service.tcp(port, TARGET_PORT).udp(port, TARGET_PORT))
        })
}
