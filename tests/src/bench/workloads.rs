//! What is timed. One thread plays both ends: a veth delivers within the sender's system call, so
//! the time that passes is the work of the whole path, with no wake-up in it but a proxy's own.

use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    time::{Duration, Instant},
};

use super::lane::{Family, Lane};
use crate::{Lab, PATIENCE, when_free};

const MESSAGE: usize = 64;
const BULK_CHUNK: usize = 256 << 10;
const TIMED_CONNECTIONS: u32 = 250;
/// With those that [`each`] does not time.
pub const CONNECTIONS_IN_A_SLICE: u32 = TIMED_CONNECTIONS + TIMED_CONNECTIONS / 10;

/// Runs a slice of a few milliseconds, and gives a figure for each of the workload's measures.
/// It must be called inside the client's namespace.
pub type Slice = Box<dyn FnMut() -> Vec<f64> + Send>;

/// The time of one of `count` rounds of `work`, in nanoseconds. A tenth as many go first, untimed,
/// since the last slice was another lane's and has left the caches cold.
pub fn each(count: u32, mut work: impl FnMut()) -> f64 {
    (0..count / 10).for_each(|_| work());
    let start = Instant::now();
    (0..count).for_each(|_| work());
    start.elapsed().as_nanos() as f64 / f64::from(count)
}

/// Nanoseconds for a datagram of 64 bytes, over both directions.
pub fn datagrams(lab: &Lab, lane: &Lane, family: Family) -> Slice {
    let target = lab.target.bind_udp(lane.target(family));
    datagrams_between(lab.client.udp(lane.front(family)), target)
}

/// `client` must be connected.
pub fn datagrams_between(client: UdpSocket, target: UdpSocket) -> Slice {
    let mut message = [0; MESSAGE];
    client.send(&message).expect("send");
    target
        .connect(
            target
                .recv_from(&mut message)
                .expect("the first datagram")
                .1,
        )
        .expect("connect");
    Box::new(move || {
        let round_trip = each(1000, || {
            for (from, to) in [(&client, &target), (&target, &client)] {
                from.send(&message).expect("send");
                assert_eq!(to.recv(&mut message).expect("no datagram is lost"), MESSAGE);
            }
        });
        vec![round_trip / 2.0]
    })
}

pub fn listen(lab: &Lab, lane: &Lane, family: Family) -> TcpListener {
    listen_at(lab, lane.target(family))
}

pub fn listen_at(lab: &Lab, address: SocketAddr) -> TcpListener {
    let listener = lab
        .target
        .run(|| when_free(|| TcpListener::bind(address)))
        .expect("listen");
    // Accepted sockets inherit both.
    let socket = socket2::SockRef::from(&listener);
    socket
        .set_read_timeout(Some(PATIENCE))
        .and_then(|()| socket.set_tcp_nodelay(true))
        .expect("set options");
    listener
}

fn pair(lab: &Lab, lane: &Lane, family: Family) -> (TcpStream, TcpStream) {
    let listener = listen(lab, lane, family);
    (
        lab.client.connect(lane.front(family)),
        listener.accept().expect("accept").0,
    )
}

pub fn exchange(client: &TcpStream, target: &TcpStream) {
    let mut message = [0; MESSAGE];
    for (mut from, mut to) in [(client, target), (target, client)] {
        from.write_all(&message)
            .and_then(|()| to.read_exact(&mut message))
            .expect("an exchange");
    }
}

/// The median and the 99th percentile of a request and its response, in nanoseconds.
pub fn latency(lab: &Lab, lane: &Lane, family: Family) -> Slice {
    let (client, target) = pair(lab, lane, family);
    Box::new(move || {
        (0..100).for_each(|_| exchange(&client, &target));
        let mut times: Vec<f64> = (0..1000)
            .map(|_| each(1, || exchange(&client, &target)))
            .collect();
        times.sort_by(f64::total_cmp);
        vec![times[499], times[989]]
    })
}

/// Gigabits a second, one way.
pub fn bulk(lab: &Lab, lane: &Lane, family: Family) -> Slice {
    let (client, target) = pair(lab, lane, family);
    bulk_between(client, target)
}

pub fn bulk_between(mut client: TcpStream, mut target: TcpStream) -> Slice {
    client.set_nonblocking(true).expect("set an option");
    let mut buffer = vec![0; BULK_CHUNK];
    Box::new(move || {
        let chunk = each(200, || {
            let (mut sent, mut received) = (0, 0);
            while received < BULK_CHUNK {
                match client.write(&buffer[sent..]) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        std::thread::sleep(Duration::ZERO)
                    }
                    written => sent += written.expect("write"),
                }
                if sent > received {
                    received += target.read(&mut buffer).expect("read");
                }
            }
        });
        vec![(BULK_CHUNK * 8) as f64 / chunk]
    })
}

/// Nanoseconds to connect, exchange one message and close.
pub fn connections(lab: &Lab, lane: &Lane, family: Family) -> Slice {
    let (listener, front) = (listen(lab, lane, family), lane.front(family));
    Box::new(move || {
        vec![each(TIMED_CONNECTIONS, || {
            let client = TcpStream::connect(front).expect("connect");
            let (mut target, _) = listener.accept().expect("accept");
            exchange(&client, &target);
            drop(client);
            assert_eq!(target.read(&mut [0]).expect("the client's FIN"), 0);
        })]
    })
}
