//! The sockets in a Pod by which the agent sees answers, and hands them on.
//!
//! A packet socket gets each frame before the programs do, and so also those that they drop.

use std::{
    io::{self, Read},
    net::IpAddr,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    thread,
};

use libc::{
    BPF_ABS, BPF_ALU, BPF_B, BPF_H, BPF_IND, BPF_JA, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_LDX,
    BPF_MSH, BPF_RET, BPF_RSH, BPF_W,
};
use nix::errno::Errno;
use proxy_common::address::Address;
use socket2::{Domain, SockAddr, SockAddrStorage, SockFilter, Socket, Type};

use super::packets::DNS_PORT;
use crate::datapath::capture::loopback::Loopback;

/// More servers than this are not told apart in the filter, whose size the kernel limits.
const MAX_FILTERED: usize = 256;

pub struct Tap {
    /// Taken only on drop.
    frames: Option<Socket>,
    pub loopback: Loopback,
    pub interface: u32,
}

impl Tap {
    /// In the namespace of the calling thread.
    pub fn open(interface: u32, servers: &[IpAddr]) -> io::Result<Self> {
        // With no protocol it takes nothing until it is bound.
        let frames = Socket::new(Domain::PACKET, Type::DGRAM.nonblocking(), None)?;
        frames.attach_filter(&filter(servers))?;
        ignore_outgoing(&frames)?;
        frames.bind(&all_protocols_of(interface))?;
        Ok(Self {
            frames: Some(frames),
            loopback: Loopback::open()?,
            interface,
        })
    }

    pub fn set_servers(&self, servers: &[IpAddr]) -> io::Result<()> {
        self.frames().attach_filter(&filter(servers))
    }

    /// An IP packet, if one waits.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let len = self.frames().read(buffer).ok()?;
        Some(&buffer[..len])
    }

    fn frames(&self) -> &Socket {
        self.frames.as_ref().expect("it is there until the drop")
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.frames().as_fd()
    }
}

/// Closing a packet socket takes the kernel tens of milliseconds, for which no answer should wait.
impl Drop for Tap {
    fn drop(&mut self) {
        let frames = self.frames.take();
        let _ = thread::Builder::new().spawn(move || drop(frames));
    }
}

/// Spares the kernel a copy of each packet that the Pod sends.
fn ignore_outgoing(socket: &Socket) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the option takes an `int`, and `on` is one.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_PACKET,
            libc::PACKET_IGNORE_OUTGOING,
            (&raw const on).cast(),
            size_of_val(&on) as libc::socklen_t,
        )
    };
    Ok(Errno::result(status).map(drop)?)
}

/// A socket for one protocol would get its frames only after the programs.
fn all_protocols_of(interface: u32) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is one of the platform's address types, and all zeros are valid for it.
    let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    address.sll_family = libc::AF_PACKET as u16;
    address.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
    address.sll_ifindex = interface.cast_signed();
    // SAFETY: the storage holds a `sockaddr_ll`, as its family and this length say.
    unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as libc::socklen_t) }
}

/// Takes what comes from port 53, and fragments, if the source's last four bytes are a server's.
/// Offsets are from the IP header, and a jump says how many instructions it skips.
fn filter(servers: &[IpAddr]) -> Vec<SockFilter> {
    let step = |code: u32, k: u32| SockFilter::new(code as u16, 0, 0, k);
    let jump = |test: u32, k: u32, yes, no| SockFilter::new((BPF_JMP | test) as u16, yes, no, k);
    let (take, leave) = (|| step(BPF_RET, u32::MAX), || step(BPF_RET, 0));
    let mut program = vec![
        step(BPF_LD | BPF_B | BPF_ABS, 0),
        step(BPF_ALU | BPF_RSH, 4),
        jump(BPF_JEQ, 4, 0, 7),
        // IPv4.
        step(BPF_LD | BPF_H | BPF_ABS, 6),
        jump(BPF_JSET, 0x3fff, 3, 0),
        step(BPF_LDX | BPF_B | BPF_MSH, 0),
        step(BPF_LD | BPF_H | BPF_IND, 0),
        jump(BPF_JEQ, DNS_PORT.into(), 0, 8),
        step(BPF_LD | BPF_W | BPF_ABS, 12),
        step(BPF_JMP | BPF_JA, 8),
        // IPv6. What is neither UDP nor TCP may be an extension header.
        jump(BPF_JEQ, 6, 0, 5),
        step(BPF_LD | BPF_B | BPF_ABS, 6),
        jump(BPF_JEQ, libc::IPPROTO_UDP as u32, 1, 0),
        jump(BPF_JEQ, libc::IPPROTO_TCP as u32, 0, 3),
        step(BPF_LD | BPF_H | BPF_ABS, 40),
        jump(BPF_JEQ, DNS_PORT.into(), 1, 0),
        leave(),
        step(BPF_LD | BPF_W | BPF_ABS, 20),
    ];
    if servers.len() > MAX_FILTERED {
        program.push(take());
        return program;
    }
    for server in servers {
        let last = u32::from_be(Address::from(*server).0[3]);
        program.extend([jump(BPF_JEQ, last, 0, 1), take()]);
    }
    program.push(leave());
    program
}
