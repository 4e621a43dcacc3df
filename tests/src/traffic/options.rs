//! Socket options that shape a sender's packets.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
};

use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, c_int};
use socket2::SockRef;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketOption {
    /// The TTL or hop limit.
    Hops(u8),
    /// IPv4 packets leave without DF.
    MayFragment,
    /// Every ICMP error fails the next call, also those that UDP ignores by default.
    ReportErrors,
    /// A send is one GSO packet that stands for datagrams of this size.
    Segment(u16),
    /// IPv4 packets carry a record-route option.
    RecordRoute,
    /// IPv6 packets carry a hop-by-hop header.
    HopByHop,
    /// IPv6 packets carry a destination-options header.
    DestinationOptions,
}

/// A no-op, then a record-route option with room for two addresses.
const RECORD_ROUTE: [u8; 12] = [1, 7, 11, 4, 0, 0, 0, 0, 0, 0, 0, 0];
/// An extension header with one experimental option (RFC 4727), which receivers skip.
const EXTENSION: [u8; 8] = [0, 0, 0x1e, 4, 1, 2, 3, 4];

/// Any socket.
pub trait Tunable: AsFd + Sized {
    #[track_caller]
    fn set(&self, option: SocketOption) {
        let own = SockRef::from(self)
            .local_addr()
            .expect("a socket's address");
        let number = |value: c_int| value.to_ne_bytes().to_vec();
        let by_family = |v4, v6| match own.is_ipv4() {
            true => (IPPROTO_IP, v4),
            false => (IPPROTO_IPV6, v6),
        };
        let ((level, name), value) = match option {
            SocketOption::Hops(hops) => (
                by_family(libc::IP_TTL, libc::IPV6_UNICAST_HOPS),
                number(hops.into()),
            ),
            SocketOption::MayFragment => (
                (IPPROTO_IP, libc::IP_MTU_DISCOVER),
                number(libc::IP_PMTUDISC_DONT),
            ),
            SocketOption::ReportErrors => {
                (by_family(libc::IP_RECVERR, libc::IPV6_RECVERR), number(1))
            }
            SocketOption::Segment(size) => ((IPPROTO_UDP, libc::UDP_SEGMENT), number(size.into())),
            SocketOption::RecordRoute => ((IPPROTO_IP, libc::IP_OPTIONS), RECORD_ROUTE.into()),
            SocketOption::HopByHop => ((IPPROTO_IPV6, libc::IPV6_HOPOPTS), EXTENSION.into()),
            SocketOption::DestinationOptions => {
                ((IPPROTO_IPV6, libc::IPV6_DSTOPTS), EXTENSION.into())
            }
        };
        let (socket, length) = (self.as_fd().as_raw_fd(), value.len() as libc::socklen_t);
        // SAFETY: the kernel reads `length` bytes of `value`, which has that many.
        let result =
            unsafe { libc::setsockopt(socket, level, name, value.as_ptr().cast(), length) };
        let error = io::Error::last_os_error();
        assert_eq!(result, 0, "cannot set {option:?}: {error}");
    }
}

impl<T: AsFd> Tunable for T {}
