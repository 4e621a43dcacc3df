//! Flows through a [`Site`], with both ends in the scenario's hands.

use std::{
    cell::Cell,
    net::{SocketAddr, TcpStream, UdpSocket},
    thread,
};

use outfall_tests::raw::Packet;

use super::*;

/// How long a datagram may take before it counts as lost. A veth pair needs microseconds.
pub const TRANSIT: Duration = Duration::from_millis(250);

/// The client's and the target's socket, each connected to the proxy.
pub struct UdpFlow {
    sockets: [UdpSocket; 2],
    batches: Cell<u32>,
}

impl Site {
    /// A flow of the Service `first`, which has been answered.
    #[track_caller]
    pub fn udp(&self) -> UdpFlow {
        self.udp_from(self.lab.client.udp(self.frontend(LISTEN_PORT)))
    }

    #[track_caller]
    pub fn udp_from(&self, client: UdpSocket) -> UdpFlow {
        let server = self.udp_server();
        UdpFlow::open(client, server).expect("a new flow carries a datagram each way")
    }

    /// `None` if the first datagram or its answer is lost.
    pub fn try_udp(&self) -> Option<UdpFlow> {
        let client = self.lab.client.udp(self.frontend(LISTEN_PORT));
        UdpFlow::open_within(TRANSIT, client, self.udp_server())
    }

    /// A flow of the Service `second`.
    #[track_caller]
    pub fn second_udp(&self) -> UdpFlow {
        let client = self.lab.client.udp(self.frontend(site::SECOND_PORT));
        let server = self
            .second
            .bind_shared_udp((self.second_address(), TARGET_PORT).into());
        UdpFlow::open(client, server).expect("a new flow carries a datagram each way")
    }

    pub fn udp_server(&self) -> UdpSocket {
        let at = (self.address(Target), TARGET_PORT).into();
        self.lab.target.bind_shared_udp(at)
    }

    /// A flow's datagrams come to reach a side by way of `hop`, and from then on all do.
    #[track_caller]
    pub fn expect_path(&self, flow: &UdpFlow, side: Side, hop: &site::Hop) {
        let counter = self.count(hop, side, "meta l4proto udp");
        soon(&format!("datagrams reach the {side:?} by {hop:?}"), || {
            flow.deliveries(side, 1) == 1 && counter.packets() > 0
        });
        let before = counter.packets();
        assert_eq!(flow.deliveries(side, 20), 20);
        assert_eq!(counter.packets() - before, 20, "by {hop:?}");
    }

    /// A connection of the Service `first`.
    #[track_caller]
    pub fn tcp(&self, listener: &Listener) -> TcpFlow {
        let (client, frontend) = (&self.lab.client, self.frontend(LISTEN_PORT));
        let client = client.connect(frontend);
        TcpFlow([client, listener.accept().0])
    }
}

/// The next datagram and its sender, unless none comes in time or an ICMP error does.
pub fn receive(socket: &UdpSocket, limit: Duration) -> Option<(Vec<u8>, SocketAddr)> {
    socket.set_read_timeout(Some(stretched(limit))).unwrap();
    let mut datagram = vec![0; 1 << 16];
    let (length, sender) = socket.recv_from(&mut datagram).ok()?;
    datagram.truncate(length);
    Some((datagram, sender))
}

impl UdpFlow {
    /// Leaves time for neighbours to be resolved.
    fn open(client: UdpSocket, server: UdpSocket) -> Option<Self> {
        Self::open_within(Duration::from_secs(5), client, server)
    }

    fn open_within(limit: Duration, client: UdpSocket, server: UdpSocket) -> Option<Self> {
        client.send(b"request").unwrap();
        server.connect(receive(&server, limit)?.1).unwrap();
        server.send(b"reply").unwrap();
        receive(&client, limit)?;
        Some(Self {
            sockets: [client, server],
            batches: Cell::new(0),
        })
    }

    pub fn socket(&self, side: Side) -> &UdpSocket {
        &self.sockets[side as usize]
    }

    /// A datagram as the other end would send it to a side.
    pub fn packet_to(&self, side: Side, payload: &[u8]) -> Packet {
        let sender = self.socket(side.other());
        let (from, to) = (sender.local_addr().unwrap(), sender.peer_addr().unwrap());
        Packet::udp(from, to, payload)
    }

    /// Sends datagrams to a side, which stays silent, and tells how many of them arrive.
    pub fn deliveries(&self, side: Side, count: usize) -> usize {
        let (sender, receiver) = (self.socket(side.other()), self.socket(side));
        let batch = self.batches.replace(self.batches.get() + 1).to_be_bytes();
        receiver.take_error().unwrap();
        for _ in 0..count {
            // A call that reports an ICMP error for an earlier datagram sends nothing.
            while let Err(error) = sender.send(&batch) {
                println!("the sender was told: {error}");
            }
        }
        std::iter::from_fn(|| receive(receiver, TRANSIT))
            .filter(|(datagram, _)| *datagram == batch)
            .take(count)
            .count()
    }

    /// Datagrams come to reach a side, and from then on none is lost.
    #[track_caller]
    pub fn expect_delivery(&self, side: Side) {
        soon(&format!("datagrams reach the {side:?}"), || {
            self.deliveries(side, 1) == 1
        });
        assert_eq!(self.deliveries(side, 20), 20, "to the {side:?}");
    }

    /// Datagrams cease to reach a side, and from then on none does.
    #[track_caller]
    pub fn expect_no_delivery(&self, side: Side) {
        soon(&format!("no datagram reaches the {side:?}"), || {
            self.deliveries(side, 1) == 0
        });
        assert_eq!(self.deliveries(side, 20), 0, "to the {side:?}");
    }

    #[track_caller]
    pub fn works(&self) {
        for side in SIDES {
            self.expect_delivery(side);
        }
    }
}

/// The client's and the target's end of a connection.
pub struct TcpFlow([TcpStream; 2]);

impl TcpFlow {
    pub fn stream(&self, side: Side) -> &TcpStream {
        &self.0[side as usize]
    }

    /// Sends many packets' worth to a side, and verifies it.
    #[track_caller]
    pub fn transfer(&self, side: Side) {
        const LENGTH: usize = 200_000;
        let (sender, receiver) = (self.stream(side.other()), self.stream(side));
        let outcome = thread::scope(|scope| {
            scope.spawn(|| sender.send_seeded(1, LENGTH));
            receiver.expect_seeded(1, LENGTH)
        });
        outcome.unwrap_or_else(|error| panic!("a transfer to the {side:?}: {error}"));
    }

    #[track_caller]
    pub fn works(&self) {
        for side in SIDES {
            self.transfer(side);
        }
    }
}
