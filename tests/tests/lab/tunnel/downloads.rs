//! A download's segments are merged on the Pod's node, at the port that its masquerade has chosen.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread,
};

use super::*;

const PIECE: usize = 4 << 20;
const AT_NODE: u16 = 20_000;

/// The node gets segments as from a real card, and masquerades the Pod's outer port to `AT_NODE`.
fn rig_behind_a_card() -> Rig {
    let mut rig = Rig::new(1);
    rig.masquerade_to(AT_NODE);
    rig.node().link().finish_packets_for_host();
    rig.node().exec("ethtool -K eth0 gro on");
    rig.start(rig.config());
    rig.select(Rig::everything());
    rig
}

struct Download {
    near: TcpStream,
    far: TcpStream,
    piece: Vec<u8>,
}

impl Download {
    fn from(rig: &Rig, target: IpAddr) -> Self {
        let listener = rig.target().listen(7100);
        Self {
            near: rig.pod.connect((target, 7100).into()),
            far: listener.accept().0,
            piece: seeded_bytes(1, PIECE),
        }
    }

    #[track_caller]
    fn go_on(&self) {
        let mut received = vec![0; PIECE];
        thread::scope(|scope| {
            scope.spawn(|| (&self.far).write_all(&self.piece).unwrap());
            (&self.near).read_exact(&mut received).unwrap();
        });
        assert!(received == self.piece, "the bytes differ");
    }
}

/// The ports of the node's UDP sockets over IPv4.
fn bound_ports(rig: &Rig) -> Vec<u16> {
    let table = rig.node().proc_net("udp");
    let port_of = |line: &str| {
        let (_, port) = line.split_whitespace().nth(1)?.split_once(':')?;
        u16::from_str_radix(port, 16).ok()
    };
    table.lines().filter_map(port_of).collect()
}

#[test]
fn a_download_is_merged_at_the_masquerades_port_while_the_agent_lives() {
    for family in 0..2 {
        let mut rig = rig_behind_a_card();
        let devices = rig.node().ip("link").lines().count();
        let merged = rig.pod.count_packets(&["meta length > 3000".into()]);
        let download = Download::from(&rig, rig.echoes()[family].ip());
        download.go_on();
        assert_eq!(merged.packets(), 0);

        eventually("segments are merged", || {
            download.go_on();
            merged.packets() > 50
        });
        assert_eq!(bound_ports(&rig), [AT_NODE]);
        assert_eq!(rig.node().ip("link").lines().count(), devices);
        assert_eq!(rig.pod.counter("TcpInCsumErrors"), 0);

        rig.agent.kill();
        eventually("the port is free", || bound_ports(&rig).is_empty());
        download.go_on();
    }
}

#[test]
fn a_download_goes_on_at_a_port_that_a_server_has() {
    let rig = rig_behind_a_card();
    let server = rig.node().bind_udp(rig.node().at(AT_NODE));
    let download = Download::from(&rig, rig.target().address());
    eventually("the agent has tried the port", || {
        download.go_on();
        (rig.agent.process().stderr()).contains(&format!("on port {AT_NODE}"))
    });

    // As in a restart of the server.
    rig.node().close_udp(server);
    throughout(Duration::from_secs(2), "the port is left to it", || {
        download.go_on();
        bound_ports(&rig).is_empty()
    });
}
