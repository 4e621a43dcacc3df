//! One Service's trouble costs a quiet Service nothing, with no `maxConnections` on either.

use outfall_tests::raw::HalfOpener;

use super::*;

const QUIET_PORT: u16 = LISTEN_PORT;
const NOISY_PORT: u16 = LISTEN_PORT + 1;
/// To fill a table, the noisy Service needs the source ports of several target ports.
const SPREAD: u16 = 16;
/// The DSCP that the node gives to the noisy clients' packets.
const NOISE_MARK: u8 = 8;
const SMALL: usize = 1024;
/// The attempts that one client address makes, each from a port of its own.
const PER_CLIENT: usize = 60_000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    SynFlood,
    /// Each from a new port, and none answered.
    DatagramFlood,
    /// Connections that are established, and never used or closed.
    Leak,
    DeadTarget,
}

/// The clients and the target of the noisy Service.
struct Noise {
    trouble: Trouble,
    front: SocketAddr,
    spread: u16,
    clients: Vec<(Host, HalfOpener)>,
    attempts: usize,
}

impl Noise {
    fn make(&mut self, lab: &Lab, count: usize) {
        for _ in 0..count {
            if self.attempts.is_multiple_of(PER_CLIENT) {
                self.clients.push(untracked_clients(lab));
            }
            self.attempt();
            self.attempts += 1;
        }
    }

    fn attempt(&mut self) {
        let (client, opener) = self.clients.last_mut().unwrap();
        let lane = self.attempts % usize::from(self.spread);
        let from = client.at(1024 + (self.attempts % PER_CLIENT) as u16);
        let to = SocketAddr::new(self.front.ip(), self.front.port() + lane as u16);
        match self.trouble {
            Trouble::SynFlood | Trouble::DeadTarget => opener.open(to),
            Trouble::DatagramFlood => _ = client.bind_udp(from).send_to(&[], to).unwrap(),
            Trouble::Leak => match client.connect_from(from, to) {
                // To the proxy it looks the same without its socket, which saves a descriptor.
                Ok(stream) => stream.vanish(),
                Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionRefused),
            },
        }
    }
}

/// The node's connection tracking has limits of its own, which are not under test. A RST from a
/// client that has given up its socket would end the leak.
fn untracked_clients(lab: &Lab) -> (Host, HalfOpener) {
    let client = lab.add_client();
    let address = client.address();
    lab.node().nft(&format!(
        "table ip noise {{ chain early {{
            type filter hook prerouting priority raw
            ip saddr {address} tcp flags & rst == rst drop
            ip saddr {address} ip dscp set {NOISE_MARK} notrack; ip daddr {address} notrack
        }}; }}"
    ));
    (client, HalfOpener::new(lab))
}

/// Keeps the noise from a target's sockets, which the quiet Service may share.
fn ignore_noise(target: &Host, trouble: Trouble) {
    let ignored = match trouble {
        Trouble::SynFlood => return,
        Trouble::DatagramFlood => "udp length 8".to_owned(),
        // The proxy has seen the handshake complete, and the target never accepts it.
        Trouble::Leak => format!("tcp flags == ack ip dscp {NOISE_MARK}"),
        Trouble::DeadTarget => String::new(),
    };
    target.nft(&format!(
        "table ip deaf {{ chain input {{ type filter hook input priority filter; {ignored} drop; }}; }}"
    ));
}

/// `room` is `None` for the default limits.
fn the_quiet_service_loses_nothing(trouble: Trouble, shortage: Shortage, room: Option<usize>) {
    const CLIENTS: usize = 4;
    let lab = Lab::new();
    let other_target = lab.add_target();
    let (noisy_target, spread) = match shortage {
        Shortage::Slots => (&other_target, SPREAD),
        Shortage::Ports => (&lab.target, 1),
    };
    let noisy = (0..spread).fold(
        Service::new("noisy", noisy_target.address()),
        |service, n| {
            service
                .tcp(NOISY_PORT + n, TARGET_PORT + n)
                .udp(NOISY_PORT + n, TARGET_PORT + n)
        },
    );
    let mut config = sharing_a_target(&lab, &["quiet"]).service(noisy);
    if let Some(room) = room {
        config = shortage.limit(config, room);
    }
    let proxy = lab.start_proxy(config);
    let listener = lab.target.listen(TARGET_PORT);
    let _others: Vec<_> = (0..SPREAD)
        .map(|n| other_target.listen(TARGET_PORT + n))
        .collect();
    let mut noise = Noise {
        trouble,
        front: proxy.at(NOISY_PORT),
        spread,
        clients: Vec::new(),
        attempts: 0,
    };
    ignore_noise(noisy_target, trouble);
    let target = lab.target.bind_udp(lab.target.at(TARGET_PORT));
    let _far = lab.client.delay_arrivals(Duration::from_millis(600));

    let enough = room.unwrap_or(match shortage {
        Shortage::Slots => 262_144,
        Shortage::Ports => 65_536,
    });
    noise.make(&lab, enough);
    let front = proxy.at(QUIET_PORT);
    let streams = [(); CLIENTS].map(|()| lab.client.begin_connect(front));
    let requests = [0, 1, 2, 3].map(|number| Request::send(&lab.client, front, number));
    let mut tag = Tag::default();
    target
        .set_read_timeout(Some(stretched(Duration::from_secs(2))))
        .unwrap();
    let waiting: Vec<_> = (0..CLIENTS)
        .map_while(|_| {
            target
                .recv_from(&mut tag)
                .ok()
                .map(|(_, source)| (tag, source))
        })
        .collect();
    // The trouble goes on while the quiet Service's clients wait for their answers.
    noise.make(&lab, 2 * SMALL);
    for (tag, source) in waiting {
        target.send_to(&tag, source).unwrap();
    }

    assert_eq!(
        requests.each_ref().map(Request::outcome),
        [Outcome::Served; CLIENTS]
    );
    for stream in &streams {
        stream.send_seeded(1, 100).expect("the connection opens");
    }
    for _ in &streams {
        let (far, _) = listener.accept();
        far.expect_seeded(1, 100).expect("the connection works");
    }
    let drops = |service| {
        proxy
            .metrics()
            .count("outfall_drops_total", &[("service", service)])
    };
    assert_eq!(drops("quiet"), 0);
    assert!(drops("noisy") > 0, "the trouble reached no limit");
}

#[test]
fn a_syn_flood_that_would_fill_the_table_spares_a_quiet_service() {
    the_quiet_service_loses_nothing(Trouble::SynFlood, Shortage::Slots, Some(SMALL));
}

#[test]
fn a_syn_flood_that_would_take_every_port_spares_a_quiet_service() {
    the_quiet_service_loses_nothing(Trouble::SynFlood, Shortage::Ports, Some(SMALL));
}

#[test]
fn a_flood_of_datagrams_that_would_fill_the_table_spares_a_quiet_service() {
    the_quiet_service_loses_nothing(Trouble::DatagramFlood, Shortage::Slots, Some(SMALL));
}

#[test]
fn a_flood_of_datagrams_that_would_take_every_port_spares_a_quiet_service() {
    the_quiet_service_loses_nothing(Trouble::DatagramFlood, Shortage::Ports, Some(SMALL));
}

#[test]
fn a_leak_of_idle_connections_that_would_fill_the_table_spares_a_quiet_service() {
    the_quiet_service_loses_nothing(Trouble::Leak, Shortage::Slots, Some(SMALL));
}

#[test]
fn a_leak_of_idle_connections_that_would_take_every_port_spares_a_quiet_service() {
    the_quiet_service_loses_nothing(Trouble::Leak, Shortage::Ports, Some(SMALL));
}

#[test]
fn a_dead_target_whose_handshakes_would_fill_the_table_spares_a_quiet_service() {
    the_quiet_service_loses_nothing(Trouble::DeadTarget, Shortage::Slots, Some(SMALL));
}

#[test]
#[ignore = "a long run"]
fn full_a_leak_that_would_take_all_the_default_ports_spares_a_quiet_service() {
    the_quiet_service_loses_nothing(Trouble::Leak, Shortage::Ports, None);
}

#[test]
#[ignore = "a long run"]
fn full_a_leak_that_would_fill_the_default_table_spares_a_quiet_service() {
    the_quiet_service_loses_nothing(Trouble::Leak, Shortage::Slots, None);
}
