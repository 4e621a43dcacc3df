//! A running gateway's own programs, run by hand on its own maps.

use std::{fs, net::SocketAddrV4};

use nix::net::if_::if_nametoindex;
use serde_json::Value;

use super::program::Program;
use crate::{Lab, Netns, Proxy, Signal, eventually};

const ETHERNET_LEN: usize = 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// On to the next filter and the stack.
    Pass,
    Drop,
    Redirect,
}

/// The program on a proxy's `eth0`. Flows and counters change as for any packet, but what it
/// redirects is handed back and not sent.
pub struct Ingress {
    program: Program,
    netns: Netns,
    interface: u32,
    macs: Vec<u8>,
}

impl Ingress {
    pub fn of(lab: &Lab, proxy: &Proxy) -> Self {
        Self {
            program: Program::held_by(proxy, c"outfall_eth"),
            netns: Netns::clone(proxy),
            interface: proxy.run(|| if_nametoindex("eth0")).expect("an eth0"),
            macs: [mac(proxy, "eth0"), mac(lab.node(), proxy.name())].concat(),
        }
    }

    /// Takes and returns an IP packet. The kernel wants at least a fixed header's worth of bytes.
    pub fn run(&self, ipv6: bool, packet: &[u8]) -> (Verdict, Vec<u8>) {
        self.netns.run(|| self.run_here(ipv6, packet))
    }

    /// As [`Ingress::run`], and much quicker, for a thread that is in the proxy's namespace.
    pub fn run_here(&self, ipv6: bool, packet: &[u8]) -> (Verdict, Vec<u8>) {
        let ethertype = |ipv6| if ipv6 { [0x86, 0xdd] } else { [0x08, 0x00] };
        let frame = [&self.macs[..], &ethertype(ipv6), packet].concat();
        let ran = self.program.run(&frame, self.interface);
        let (code, mut header) = ran.expect("run the program");
        let packet = header.split_off(ETHERNET_LEN);
        let verdict = match code {
            -1 => Verdict::Pass,
            2 => Verdict::Drop,
            7 => Verdict::Redirect,
            other => panic!("the verdict {other} would end the chain for others"),
        };
        match verdict {
            Verdict::Pass => assert_eq!(header, frame[..ETHERNET_LEN], "the link header changed"),
            Verdict::Redirect => assert_eq!(header[12..], ethertype(packet[0] >> 4 == 6)),
            Verdict::Drop => {}
        }
        (verdict, packet)
    }
}

fn mac(netns: &Netns, interface: &str) -> Vec<u8> {
    let links = netns.exec(&format!("ip -json link show dev {interface}"));
    let links: Value = serde_json::from_str(&links).expect("JSON from ip");
    let octets = links[0]["address"].as_str().expect("a MAC").split(':');
    octets
        .map(|octet| u8::from_str_radix(octet, 16).expect("a MAC"))
        .collect()
}

/// The control program, which the gateway itself runs about once a second.
pub struct Control {
    program: Program,
    slots: u32,
}

impl Control {
    pub fn of(proxy: &Proxy) -> Self {
        Self {
            program: Program::held_by(proxy, c"outfall_control"),
            slots: proxy.metrics().count("outfall_flows_capacity", &[]) as u32,
        }
    }

    /// One sweep of the whole table.
    pub fn sweep(&self) {
        const GC: u32 = 1;
        assert!(self.request(GC, &[0; 40]), "not served");
    }

    /// Whether the index has the tuple of a datagram between these ends.
    pub fn knows_datagram(&self, from: SocketAddrV4, to: SocketAddrV4) -> bool {
        const FIND: u32 = 4;
        let tuple = [
            &from.ip().to_ipv6_mapped().octets()[..],
            &to.ip().to_ipv6_mapped().octets(),
            &from.port().to_be_bytes(),
            &to.port().to_be_bytes(),
            &[17, 4, 0, 0],
        ];
        self.request(FIND, &tuple.concat())
    }

    /// Sends a `proxy_common::maps::Request`.
    fn request(&self, operation: u32, tuple: &[u8]) -> bool {
        let words = [0, 0, 0, 0, operation, 0, self.slots, 0, 0, 0].map(u32::to_ne_bytes);
        let ran = self.program.run(&[words.as_flattened(), tuple].concat(), 0);
        ran.expect("run the control program").0 == 1
    }
}

/// Stops the gateway until a SIGCONT, so that only its programs act.
pub fn freeze(proxy: &Proxy) {
    proxy.signal(Signal::SIGSTOP);
    eventually("every thread of the gateway has stopped", || {
        let threads = fs::read_dir(format!("/proc/{}/task", proxy.process().id()));
        threads.expect("list the threads").flatten().all(|thread| {
            fs::read_to_string(thread.path().join("status"))
                .is_ok_and(|status| status.contains("State:\tT"))
        })
    });
}
