//! A successor with another table or layout takes over every connection and counter.

mod pause;
mod release;
mod sizes;
mod versions;

use std::{
    net::{Shutdown, TcpStream, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::Duration,
};

use outfall_tests::{
    traffic::{RunningLoad, echo_datagram},
    *,
};

const HELD: u64 = 100;
const TCP: [(&str, &str); 2] = [("service", "echo"), ("protocol", "tcp")];
const SENT: [(&str, &str); 2] = [("service", "echo"), ("direction", "to_target")];

/// A proxy under silent connections, a UDP flow, a transfer and a stream of new connections.
struct Busy {
    held: Vec<TcpStream>,
    udp: UdpSocket,
    transfer: JoinHandle<()>,
    ending: Arc<AtomicBool>,
    load: RunningLoad,
    proxy: Proxy,
    _server: Server,
}

impl Busy {
    fn start(lab: &Lab, launch: impl Into<Launch>) -> Self {
        let server = lab.target.echo(TARGET_PORT);
        let proxy = lab.start_proxy(launch);
        let front = proxy.at(LISTEN_PORT);
        let (stream, ending) = (lab.client.connect(front), Arc::new(AtomicBool::new(false)));
        let ends = ending.clone();
        let transfer = lab.client.spawn(move || {
            for seed in (0..20_000).take_while(|_| !ends.load(Relaxed)) {
                stream.echo(seed, 200_000).expect("the transfer goes on");
                std::thread::sleep(Duration::from_millis(5));
            }
            stream.finish().expect("the transfer ends");
        });
        let load = Load {
            per_second: Some(400),
            ..Load::to(front)
        };
        let busy = Self {
            held: (0..HELD).map(|_| lab.client.connect(front)).collect(),
            udp: lab.client.udp(front),
            transfer,
            ending,
            load: load.start(&lab.client),
            proxy,
            _server: server,
        };
        busy.check();
        busy
    }

    fn check(&self) {
        for (seed, stream) in (0..).zip(&self.held) {
            stream.echo(seed, 100).expect("a held connection works");
        }
        echo_datagram(&self.udp, 1, 100).expect("the UDP flow works");
        let opened = self.load.stats().opened;
        eventually("new connections pass", || {
            self.load.stats().opened > opened + 100
        });
    }

    /// Kills the gateway, and starts another.
    fn replace(&mut self, launch: impl Into<Launch>) {
        let (before, source) = (self.proxy.metrics(), self.udp_source());
        self.proxy.kill();
        self.proxy.start(launch);
        let after = self.proxy.metrics();
        for (name, labels) in [
            ("outfall_connections_total", TCP),
            ("outfall_bytes_total", SENT),
        ] {
            assert!(
                after.count(name, &labels) >= before.count(name, &labels),
                "{name} went back"
            );
        }
        assert_eq!(self.proxy.tc_attachments("eth0").len(), 1);
        self.check();
        assert_eq!(self.udp_source(), source);
    }

    fn udp_source(&self) -> String {
        let flows = self.proxy.get("/flows").json();
        let mut flows = flows["flows"].as_array().unwrap().iter();
        flows.find(|flow| flow["protocol"] == "UDP").unwrap()["source"]
            .as_str()
            .unwrap()
            .to_owned()
    }

    fn capacity(&self) -> u64 {
        self.proxy.metrics().count("outfall_flows_capacity", &[])
    }

    /// Every connection ends in order, and the proxy has counted each in and out exactly once.
    fn finish(self) {
        let stats = self.load.stop();
        assert_eq!(stats.lost, 0, "{stats:?}");
        self.ending.store(true, Relaxed);
        self.transfer.join().unwrap();
        eventually_eq("only the held are active", HELD, || {
            self.proxy.active("echo")
        });
        for stream in &self.held {
            stream.shutdown(Shutdown::Write).unwrap();
            stream.expect_end().unwrap();
        }
        eventually_eq("none is active", 0, || self.proxy.active("echo"));
        let total = self
            .proxy
            .metrics()
            .count("outfall_connections_total", &TCP);
        assert_eq!(total, stats.opened + HELD + 1);
    }
}
