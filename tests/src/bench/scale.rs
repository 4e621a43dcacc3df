//! The cost of a packet among many Services and flows.

use std::{
    fs,
    net::{IpAddr, SocketAddr, UdpSocket},
    ops::Range,
    sync::Arc,
};

use indicatif::ProgressBar;
use serde::Serialize;

use super::{
    Contestant, Effort, Race,
    contestants::{forward, nat_table},
    lane::{Family::V4, LISTEN_PORT, Lane, TARGET_PORT},
    race,
    workloads::{Slice, each},
};
use crate::{Config, Lab, Service};

/// Services share this many target ports, each of which has its own source ports.
const TARGET_PORTS: u32 = 64;
/// The last slots of a table go only to Services that hold few, so a fill stops short of them.
pub(super) const SPARE_SLOTS: u32 = 512;
/// A prime, which spreads consecutive packets over the table.
const STRIDE: u64 = 1_299_709;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Scale {
    pub services: u16,
    pub flows: u32,
    /// Fewer where the machine's `nf_conntrack_max` allows no more.
    pub nftables_flows: u32,
    /// With traffic on one flow of an empty table, on 1,000 flows, and on all.
    pub races: Vec<Race>,
}

/// Flows from many sockets of the client to many Services.
#[derive(Clone)]
pub(super) struct ManyFlows {
    sockets: Arc<Vec<UdpSocket>>,
    services: u32,
    front: SocketAddr,
    translated: bool,
}

impl ManyFlows {
    pub fn new(lab: &Lab, lane: &Lane, services: u16, flows: u32) -> Self {
        let front = lane.front(V4);
        let ports = front.port()..front.port() + services;
        Self {
            translated: lane.contestant.translates(),
            ..Self::between(lab, lane.client(V4), front.ip(), ports, flows)
        }
    }

    /// From one of the client's addresses to a Service at each of the `ports`.
    pub fn between(
        lab: &Lab,
        client: IpAddr,
        front: IpAddr,
        ports: Range<u16>,
        flows: u32,
    ) -> Self {
        let services = u32::from(ports.end - ports.start);
        let bind = |_| UdpSocket::bind((client, 0)).expect("bind");
        let sockets = lab
            .client
            .run(|| (0..flows.div_ceil(services)).map(bind).collect());
        Self {
            sockets: Arc::new(sockets),
            services,
            front: (front, ports.start).into(),
            translated: true,
        }
    }

    fn send(&self, flow: u32) {
        let service = flow % self.services;
        let port = self.front.port()
            + if self.translated {
                service
            } else {
                service % TARGET_PORTS
            } as u16;
        self.sockets[(flow / self.services) as usize]
            .send_to(&[0; 64], (self.front.ip(), port))
            .expect("send");
    }

    /// Opens the flows, and checks that each got through.
    pub fn fill(&self, lab: &Lab, flows: u32) {
        // Neighbours are resolved first, or a burst would overflow their queue.
        let start = lab.target.counter("IpInDelivers");
        self.send(0);
        crate::eventually("the first datagram arrives", || {
            lab.target.counter("IpInDelivers") > start
        });
        (1..flows).for_each(|flow| self.send(flow));
        crate::eventually_eq("every flow opens", u64::from(flows), || {
            lab.target.counter("IpInDelivers") - start
        });
    }

    /// Sends on `busy` of the table's `flows`, scattered over it.
    pub fn slice(&self, flows: u32, busy: u32) -> Slice {
        let (many, mut turn) = (self.clone(), 0);
        Box::new(move || {
            // Enough for the untimed tenth to touch 1,000 flows.
            vec![each(10_000, || {
                turn = (turn + 1) % u64::from(busy);
                many.send((turn * STRIDE % u64::from(flows)) as u32);
            })]
        })
    }
}

/// The target's ports. Nothing reads them, so all lanes' packets end alike, at a full buffer.
pub(super) fn sinks(lab: &Lab) -> Vec<UdpSocket> {
    sinks_at(lab, TARGET_PORT..TARGET_PORT + TARGET_PORTS as u16)
}

pub(super) fn sinks_at(lab: &Lab, ports: Range<u16>) -> Vec<UdpSocket> {
    let sink = |port| {
        let socket = UdpSocket::bind(("0.0.0.0", port)).expect("bind");
        socket2::SockRef::from(&socket)
            .set_recv_buffer_size(0)
            .expect("shrink a buffer");
        socket
    };
    lab.target.run(|| ports.map(sink).collect())
}

fn target_port(service: u16) -> u16 {
    TARGET_PORT + service % TARGET_PORTS as u16
}

pub(super) fn config(lane: &Lane, services: u16) -> Config {
    let service = |number| {
        Service::new(&format!("service-{number}"), lane.target(V4).ip())
            .udp(LISTEN_PORT + number, target_port(number))
    };
    (0..services)
        .map(service)
        .fold(Config::default(), Config::service)
        .set("timeouts.udp", "1h")
}

pub(super) fn large_config(lane: &Lane, effort: Effort) -> Config {
    config(lane, effort.services)
        .set("limits.flows", effort.flows + SPARE_SLOTS)
        .set("drain.quietPeriod", "1h")
}

fn nftables(lab: &Lab, services: u16) -> Lane {
    let lane = Lane::empty(lab, Contestant::Nftables);
    forward(&lane);
    let target = lane.target(V4).ip();
    let map: Vec<String> = (0..services)
        .map(|number| {
            format!(
                "{} : {target} . {}",
                LISTEN_PORT + number,
                target_port(number)
            )
        })
        .collect();
    lane.middle.nft(&nat_table(
        "ip",
        &format!("dnat ip to udp dport map {{ {} }}", map.join(", ")),
    ));
    lane.middle
        .set_sysctl("netfilter/nf_conntrack_udp_timeout", "3600");
    lane
}

/// Also returns Outfall's lane, with its table full.
pub fn run(lab: &Lab, effort: Effort, progress: &ProgressBar) -> (Scale, Lane) {
    progress.set_message("filling the tables");
    let Effort {
        services,
        flows,
        rounds,
        ..
    } = effort;
    let _sinks = sinks(lab);
    let (mut small, mut large) = (
        Lane::empty(lab, Contestant::Outfall),
        Lane::empty(lab, Contestant::Outfall),
    );
    small.middle.start(config(&small, 1));
    large.middle.start(large_config(&large, effort));
    let wire = Lane::new(lab, Contestant::Wire).expect("the wire");
    let peer = nftables(lab, services);
    let limit = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_max")
        .ok()
        .and_then(|text| text.trim().parse().ok());
    let nftables_flows = flows.min(limit.map_or(flows, |limit: u32| limit - limit / 20));

    let crowds = [
        (&wire, flows),
        (&peer, nftables_flows),
        (&large, flows),
        (&small, 1),
    ]
    .map(|(lane, flows)| {
        let many = ManyFlows::new(lab, lane, services, flows);
        many.fill(lab, flows);
        (lane.contestant, many, flows)
    });
    let [(_, on_wire, _), .., (_, on_small, _)] = &crowds;
    let alone = vec![
        (Contestant::Wire, on_wire.slice(1, 1)),
        (Contestant::Outfall, on_small.slice(1, 1)),
    ];
    let mut races = race::run(
        lab,
        &[("one flow, one Service", "ns")],
        V4,
        alone,
        rounds,
        progress,
    );
    for (measure, busy) in [
        ("traffic on 1,000 flows", 1000),
        ("traffic on all flows", flows),
    ] {
        let runners = crowds[..3]
            .iter()
            .map(|(contestant, many, flows)| (*contestant, many.slice(*flows, busy.min(*flows))));
        races.extend(race::run(
            lab,
            &[(measure, "ns")],
            V4,
            runners.collect(),
            rounds,
            progress,
        ));
    }
    drop(crowds);
    (
        Scale {
            services,
            flows,
            nftables_flows,
            races,
        },
        large,
    )
}
