//! Plays steps to one NAT from the routers beside it, and collects what it sends.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket},
    time::{Duration, Instant},
};

use outfall_tests::{
    raw::{Frame, Mac, Packet, Tap, repair_header},
    traffic::seeded_bytes,
    *,
};

use super::{
    network::Network,
    observation::{Ip, Observation},
    traffic::{Content, Oddity, Step},
};
use crate::networks::site::{
    Injector, Nat, SIDES,
    Side::{self, Client, Target},
    Site,
};

/// Neither a listen port nor a source port of flows.
const UNUSED_PORT: u16 = 999;
/// How long a packet that is due may take after the kernel's queues have emptied.
const GRACE: Duration = Duration::from_millis(250);

pub struct Testbed {
    pub site: Site,
    network: Network,
    injectors: [Injector; 2],
    /// On the routers' ends of the proxy's three links.
    taps: [Tap; 3],
    /// The MACs of the routers that the route to each side names.
    routers: [Vec<Mac>; 2],
    loopback: UdpSocket,
    episode: Episode,
}

#[derive(Default)]
struct Episode {
    client_port: u16,
    snat_port: Option<u16>,
    /// The last whole TCP or UDP packet that each side got.
    last_packets: [Vec<u8>; 2],
}

impl Testbed {
    pub fn new(network: &Network, nat: Nat) -> Self {
        let (mut site, hops) = network.build(nat);
        site.start();
        // Real exchanges resolve every next hop. After them, the hosts hear nothing more.
        eventually("new flows pass", || {
            (0..32).all(|_| site.try_udp().is_some())
        });
        let node = site.lab.node();
        node.set_sysctl("ipv4/ip_forward", "0");
        node.set_sysctl("ipv6/conf/all/forwarding", "0");

        let loopback = node.bind_udp((Ipv4Addr::LOCALHOST, 0).into());
        loopback.connect(loopback.local_addr().unwrap()).unwrap();
        let links = [site.link(Client), site.link(Target), site.spare_link()];
        Self {
            network: network.clone(),
            injectors: SIDES.map(|side| site.injector(side)),
            taps: links.map(|link| node.tap(link.name())),
            routers: hops.map(|hops| hops.iter().map(|hop| node.mac(&hop.port)).collect()),
            loopback,
            episode: Episode::default(),
            site,
        }
    }

    pub fn begin_episode(&mut self, client_port: u16) {
        self.episode = Episode {
            client_port,
            ..Episode::default()
        };
    }

    /// What the ends see of a step. It waits a little for as many packets as are `due`.
    /// The calling thread must keep to one processor.
    pub fn play(&mut self, step: &Step, due: usize) -> Vec<Observation> {
        for packet in self.packets(step) {
            self.injectors[step.from as usize].send(&packet);
        }
        let (start, mut frames) = (Instant::now(), Vec::new());
        loop {
            self.empty_queues();
            let heard = self.taps.iter().flat_map(Tap::heard);
            frames.extend(heard.filter(|frame| self.receiver(frame).is_some()));
            let packets = frames.iter().map(|frame| Ip::parse(&frame.packet));
            let datagrams = Ip::reassemble(packets.collect());
            if datagrams.len() >= due || start.elapsed() > stretched(GRACE) {
                return datagrams.iter().map(|ip| self.see(ip, &frames)).collect();
            }
            Tap::await_any(&self.taps, GRACE);
        }
    }

    /// A processor has one queue for what veth pairs and loopback receive. So each trip through
    /// loopback moves all earlier packets one link on, and a few outlast an ARP exchange.
    fn empty_queues(&self) {
        for _ in 0..6 {
            self.loopback.send(&[]).unwrap();
            self.loopback.recv(&mut []).unwrap();
        }
    }

    fn receiver(&self, frame: &Frame) -> Option<Side> {
        self.side_at(Ip::parse(&frame.packet).to)
    }

    fn side_at(&self, address: IpAddr) -> Option<Side> {
        (SIDES.into_iter()).find(|side| self.site.address(*side) == address)
    }

    fn see(&mut self, ip: &Ip, frames: &[Frame]) -> Observation {
        let side = self.side_at(ip.to).expect("a packet for one of the ends");
        let frames = frames
            .iter()
            .filter(|frame| self.receiver(frame) == Some(side));
        let frames: Vec<_> = frames.collect();
        if let Some(port) = ip.source_port() {
            let first = frames
                .iter()
                .find(|frame| Ip::parse(&frame.packet).is_first());
            let first = first.expect("a datagram has a first piece");
            self.episode.last_packets[side as usize] = first.packet.clone();
            if side == Target && port != UNUSED_PORT {
                self.episode.snat_port.get_or_insert(port);
            }
        }
        let mut observation = ip.observe(|address, port| {
            let snat = (self.site.snat_address, self.episode.snat_port);
            match side == Target && (address, Some(port)) == snat {
                true => format!("{address} at the flow's port"),
                false => SocketAddr::new(address, port).to_string(),
            }
        });
        let by_route = |frame: &&Frame| self.routers[side as usize].contains(&frame.to);
        let fits = ip.longest <= self.network.mtu_to(side);
        observation.extend([
            ("receiver", format!("{side:?}")),
            ("by the route", frames.iter().all(by_route).to_string()),
            ("within the MTU", fits.to_string()),
        ]);
        observation
    }

    /// The source and destination of what a side sends.
    fn ends(&self, step: &Step) -> (SocketAddr, SocketAddr) {
        let (site, episode) = (&self.site, &self.episode);
        let (port, mut to) = match step.from {
            Client => (episode.client_port, site.frontend(LISTEN_PORT)),
            Target => {
                let port = episode.snat_port.unwrap_or(UNUSED_PORT);
                (TARGET_PORT, (site.snat_address, port).into())
            }
        };
        if step.oddity == Oddity::OtherPort {
            to.set_port(UNUSED_PORT);
        }
        ((site.address(step.from), port).into(), to)
    }

    fn packet(&self, step: &Step) -> Option<Packet> {
        let (from, to) = self.ends(step);
        let payload = |length| seeded_bytes(step.id.into(), length);
        Some(match step.content {
            Content::Udp(length) => Packet::udp(from, to, &payload(length)),
            Content::Tcp(ref segment, length) => Packet::tcp(from, to, segment, &payload(length)),
            Content::Error {
                kind_and_code,
                detail,
                by_router,
            } => {
                let mut quote = self.episode.last_packets[step.from as usize].clone();
                quote.truncate(500);
                if quote.is_empty() {
                    return None;
                }
                if step.oddity == Oddity::Stray {
                    let ports = quote.len() - Ip::parse(&quote).body.len();
                    quote[ports..ports + 2].copy_from_slice(&UNUSED_PORT.to_be_bytes());
                }
                let reporter = match by_router {
                    true => self.site.hop(step.from).gateway,
                    false => from.ip(),
                };
                Packet::icmp(reporter, to.ip(), kind_and_code, detail, &quote)
            }
        })
    }

    fn packets(&self, step: &Step) -> Vec<Vec<u8>> {
        let Some(mut packet) = self.packet(step) else {
            return Vec::new();
        };
        let envelope = &mut packet.envelope;
        (envelope.ttl, envelope.id) = (step.ttl, step.id);
        envelope.dont_fragment = step.dont_fragment;
        match step.oddity {
            Oddity::IpOptions | Oddity::BadHeaderWithOptions => {
                // Three no-ops and the end of the list; a header that holds only padding.
                (envelope.options, envelope.extensions) = (vec![1, 1, 1, 0], vec![(60, 0)]);
            }
            // Neither the right sum nor zero, which in UDP stands for none.
            Oddity::BadChecksum => {
                let wrong = [[0x55; 2], [0x66; 2]];
                *packet.checksum() = wrong[usize::from(*packet.checksum() == wrong[0])];
            }
            Oddity::NoChecksum => *packet.checksum() = [0; 2],
            _ => {}
        }
        let mut packets = match &step.oddity {
            Oddity::Fragments(units, order) => {
                let fragments = packet.fragments(*units);
                order.iter().map(|n| fragments[*n].clone()).collect()
            }
            _ => vec![packet.bytes()],
        };
        for bytes in &mut packets {
            if packet.from.is_ipv4() {
                bytes[1] = step.traffic_class;
                repair_header(bytes);
                let damaged = [Oddity::BadHeaderChecksum, Oddity::BadHeaderWithOptions];
                bytes[10] ^= u8::from(damaged.contains(&step.oddity));
            } else {
                let start =
                    6 << 28 | u32::from(step.traffic_class) << 20 | u32::from(step.flow_label);
                bytes[..4].copy_from_slice(&start.to_be_bytes());
            }
        }
        packets
    }
}
