//! Tables that are filled with many Services and flows.

use std::{
    net::{IpAddr, SocketAddr, UdpSocket},
    ops::Range,
};

use super::{
    Contestant, Effort,
    lane::{Family::V4, LISTEN_PORT, Lane, TARGET_PORT},
};
use crate::{Config, Lab, Service};

/// Services share this many target ports, each of which has its own source ports.
const TARGET_PORTS: u32 = 64;
/// The last slots of a table go only to Services that hold few, so a fill stops short of them.
pub(super) const SPARE_SLOTS: u32 = 512;

/// Flows from many sockets of the client to many Services.
pub(super) struct ManyFlows {
    sockets: Vec<UdpSocket>,
    services: u32,
    front: SocketAddr,
}

impl ManyFlows {
    pub fn new(lab: &Lab, lane: &Lane, services: u16, flows: u32) -> Self {
        let front = lane.front(V4);
        let ports = front.port()..front.port() + services;
        Self::between(lab, lane.client(V4), front.ip(), ports, flows)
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
            sockets,
            services,
            front: (front, ports.start).into(),
        }
    }

    fn send(&self, flow: u32) {
        let port = self.front.port() + (flow % self.services) as u16;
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
}

/// The target's ports. Nothing reads them, so packets end at a full buffer.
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

/// Outfall with all the effort's Services, and its table full.
pub(super) fn large(lab: &Lab, effort: Effort) -> Lane {
    let mut lane = Lane::empty(lab, Contestant::Outfall);
    let config = config(&lane, effort.services)
        .set("limits.flows", effort.flows + SPARE_SLOTS)
        .set("drain.quietPeriod", "1h");
    lane.middle.start(config);
    let _sinks = sinks(lab);
    ManyFlows::new(lab, &lane, effort.services, effort.flows).fill(lab, effort.flows);
    lane
}
