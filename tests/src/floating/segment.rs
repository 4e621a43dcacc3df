//! A floating address needs one network that all members share, and the lab gives each host a
//! link of its own. So the router's ends of those links become the ports of a bridge.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::AsRawFd,
    time::Instant,
};

use nix::errno::Errno;

use crate::{Host, Lab, Proxy, Wiring};

/// The router's interface on the segment.
pub const BRIDGE: &str = "segment";
/// The router's addresses on the segment.
pub const GATEWAYS: [IpAddr; 2] = in_both_families(82, 1);
/// Addresses of the segment that no host has.
pub const FLOATING: [IpAddr; 2] = in_both_families(82, 50);
/// Addresses to which the router has no route, until it is given one.
pub const OFF_SEGMENT: [IpAddr; 2] = in_both_families(86, 50);

const fn in_both_families(network: u8, host: u8) -> [IpAddr; 2] {
    [
        IpAddr::V4(Ipv4Addr::new(10, network, 0, host)),
        IpAddr::V6(Ipv6Addr::new(
            0xfd00,
            network as u16,
            0,
            0,
            0,
            0,
            0,
            host as u16,
        )),
    ]
}

impl Lab {
    /// A lab in both families whose node is a plain router, with a segment that has no host yet.
    pub fn with_segment() -> Self {
        let lab = Self::wired(Wiring {
            dual_stack: true,
            ..Wiring::default()
        });
        lab.node().nft("flush table inet node");
        let [gateway4, gateway6] = GATEWAYS;
        // A bridge with no MAC of its own borrows a port's, and changes it when that port leaves.
        lab.node().ip(&format!(
            "link add {BRIDGE} up address 02:00:00:00:00:01 type bridge mcast_snooping 0
             address add {gateway4}/16 dev {BRIDGE}
             address add {gateway6}/32 dev {BRIDGE} nodad"
        ));
        lab
    }

    /// A host on the segment, with nothing running on it yet.
    pub fn add_to_segment(&self) -> Proxy {
        let host = self.add_proxy();
        let (port, [gateway4, gateway6]) = (host.name(), GATEWAYS);
        self.node().ip(&format!(
            "address flush dev {port}
             link set {port} master {BRIDGE}"
        ));
        host.ip(&format!(
            "address flush dev eth0 scope global
             address add {}/16 dev eth0
             address add {}/32 dev eth0 nodad
             route replace default via {gateway4}
             route replace default via {gateway6}",
            host.address(),
            host.address6()
        ));
        host
    }

    /// Pulls a host's cable, so that it loses its carrier, and tells when. A run of `ip` would
    /// leave that moment unknown within tens of milliseconds.
    pub fn cut(&self, host: &Host) -> Instant {
        let socket = self.node().bind_udp((Ipv4Addr::LOCALHOST, 0).into());
        let mut request = libc::ifreq {
            ifr_name: [0; libc::IFNAMSIZ],
            ifr_ifru: libc::__c_anonymous_ifr_ifru {
                ifru_flags: libc::IFF_MULTICAST as libc::c_short,
            },
        };
        for (slot, byte) in request.ifr_name.iter_mut().zip(host.name().bytes()) {
            *slot = byte as libc::c_char;
        }
        let moment = Instant::now();
        // SAFETY: the kernel reads one `ifreq`, and of its union only the flags.
        let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) };
        Errno::result(status).expect("set a link down");
        moment
    }

    /// Takes a host's port out of the bridge. It keeps its carrier, and so cannot tell.
    pub fn isolate(&self, host: &Host) {
        self.node()
            .ip(&format!("link set {} nomaster", host.name()));
    }

    /// Undoes [`Lab::cut`] and [`Lab::isolate`].
    pub fn mend(&self, host: &Host) {
        self.node()
            .ip(&format!("link set {} master {BRIDGE} up", host.name()));
    }
}
