//! Two tun devices and a thread that carries packets between them, as a VPN client would.

use std::{
    fs::File,
    io::{self, PipeReader, PipeWriter, Read, Write},
    mem,
    net::IpAddr,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::OpenOptionsExt,
    },
    thread::{self, JoinHandle},
};

use nix::{
    net::if_::if_nametoindex,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};

use super::{
    Host, Netns, Role,
    link::{assign, like},
};
use crate::eventually;

/// Leads from a near host to a far host's own addresses, past the node. Both must be dual-stack.
pub struct Tunnel {
    near: Netns,
    far: Netns,
    destinations: Vec<IpAddr>,
    stop: PipeWriter,
    relay: Option<JoinHandle<()>>,
}

impl Tunnel {
    /// The device's name at both ends.
    pub const DEVICE: &str = "tun0";

    /// The addresses of the near end, the same for every tunnel.
    pub fn addresses() -> [IpAddr; 2] {
        Role::Tunnel.addresses(0, 2)
    }

    /// Makes the devices, and brings them up with their routes.
    pub fn open(near: &Host, far: &Host, mtu: u32) -> Self {
        let ends = [near, far].map(|host| {
            let device = host
                .run(make_device)
                .unwrap_or_else(|error| panic!("cannot make a tun device: {error}"));
            host.ip(&format!("link set {} mtu {mtu}", Self::DEVICE));
            device
        });
        let (stopped, stop) = io::pipe().expect("make a pipe");
        let tunnel = Self {
            near: Netns::clone(near),
            far: Netns::clone(far),
            destinations: far.addresses().to_vec(),
            stop,
            relay: Some(thread::spawn(move || relay(&ends, &stopped))),
        };
        far.ip(&bring_up(&Self::addresses(), far.addresses()));
        tunnel.up();
        tunnel
    }

    /// Takes the near device down, and its routes with it.
    pub fn down(&self) {
        self.near.ip(&format!("link set {} down", Self::DEVICE));
    }

    pub fn up(&self) {
        let own = Self::addresses();
        self.near
            .ip(&(assign(&own, Self::DEVICE) + &bring_up(&self.destinations, &own)));
    }

    /// Returns once both devices are gone.
    pub fn close(self) {
        let hosts = [self.near.clone(), self.far.clone()];
        drop(self);
        // A child that another thread has just forked may hold a device for a moment more.
        eventually("the tun devices are gone", || {
            let gone = |host: &Netns| host.run(|| if_nametoindex(Self::DEVICE).is_err());
            hosts.iter().all(gone)
        });
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        let _ = self.stop.write(&[0]);
        let _ = self.relay.take().map(JoinHandle::join);
    }
}

fn bring_up(destinations: &[IpAddr], sources: &[IpAddr]) -> String {
    let device = Tunnel::DEVICE;
    let route = |to: &IpAddr| format!("route add {to} dev {device} src {}\n", like(*to, sources));
    let routes: String = destinations.iter().map(route).collect();
    format!("link set {device} up\n{routes}")
}

/// The device lasts while the file is open.
fn make_device() -> io::Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        // A packet that woke the relay is discarded if its device goes down before the read.
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")?;
    // SAFETY: `ifreq` is plain data, for which all zeroes are valid.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().zip(Tunnel::DEVICE.bytes()) {
        *slot = byte as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    match unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } {
        0 => Ok(file),
        _ => Err(io::Error::last_os_error()),
    }
}

fn relay(ends: &[File; 2], stopped: &PipeReader) {
    let mut packet = vec![0; 1 << 16];
    loop {
        let mut waits = [ends[0].as_fd(), ends[1].as_fd(), stopped.as_fd()]
            .map(|file| PollFd::new(file, PollFlags::POLLIN));
        if poll(&mut waits, PollTimeout::NONE).is_err() {
            continue;
        }
        let ready = waits.map(|wait| wait.any() == Some(true));
        if ready[2] {
            return;
        }
        for from in (0..2).filter(|&end| ready[end]) {
            // A device that is down refuses packets, and they are lost as on a real tunnel.
            if let Ok(length) = (&ends[from]).read(&mut packet) {
                let _ = (&ends[1 - from]).write(&packet[..length]);
            }
        }
    }
}
