//! An Ethernet frame whose headers all lie at fixed offsets.

use core::mem::offset_of;

use proxy_common::{
    address::{Macs, Port, Protocol},
    checksum::Sum,
    flow::Key,
};

use super::{
    ETHERNET_LEN,
    headers::{Tcp, Udp},
    ip::Ip,
    rewrite,
    usual::{Stamps, Syn},
};
use crate::{kernel::Skb, work::Step};

/// A datagram is read through `tcp` too, as far as its eight bytes go.
#[repr(C)]
struct Headers<I> {
    ip: I,
    tcp: Tcp,
}

pub struct Plain<I: Ip> {
    skb: Skb,
    /// As words, since one wide move is cheaper than two narrow ones.
    macs: &'static mut [u32; 3],
    pub ip: &'static mut I,
    pub tcp: &'static mut Tcp,
}

impl<I: Ip> Plain<I> {
    const TRANSPORT: u32 = ETHERNET_LEN + I::FAMILY.header_len();
    const OPTIONS: u32 = Self::TRANSPORT + size_of::<Tcp>() as u32;

    #[inline(always)]
    pub fn of(skb: Skb) -> Option<Self> {
        let (macs, Headers { ip, tcp }) = skb.frame::<Headers<I>>()?;
        ip.is_plain().then_some(Self { skb, macs, ip, tcp })
    }

    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        self.ip.protocol() == Protocol::TCP
    }

    #[inline(always)]
    pub fn key(&self) -> Key {
        Key {
            remote: self.ip.source(),
            local: self.ip.destination().digest(),
            remote_port: self.tcp.ports.source,
            local_port: self.tcp.ports.destination,
            protocol: self.ip.protocol(),
            family: I::FAMILY,
            zero: 0,
        }
    }

    #[inline(always)]
    pub fn has_ports(&self, ports: [Port; 2]) -> bool {
        self.tcp.ports.word() == bytemuck::must_cast(ports)
    }

    #[inline(always)]
    pub fn set_macs(&mut self, macs: Macs) {
        *self.macs = bytemuck::must_cast(macs);
    }

    #[inline(always)]
    pub fn tcp_len(&self) -> u32 {
        u32::from(self.tcp.header_len >> 4) * 4
    }

    /// A segment's options, if they are a `T` and nothing more.
    #[inline(always)]
    fn options<T>(&self) -> Option<&'static mut T> {
        let fits = self.tcp_len() as usize == size_of::<Tcp>() + size_of::<T>();
        fits.then(|| self.skb.header(Self::OPTIONS))?
    }

    #[inline(always)]
    pub fn stamps(&self) -> Option<&'static mut Stamps> {
        self.options::<Stamps>().filter(|stamps| stamps.are_usual())
    }

    #[inline(always)]
    pub fn syn(&self) -> Option<&'static mut Syn> {
        self.options::<Syn>().filter(|syn| syn.is_usual())
    }

    /// Whether a segment with no payload has left its checksum to a device. Then the field holds the
    /// sum of the pseudo-header. A finished checksum may do so by chance, but it also adds up.
    #[inline(always)]
    pub fn is_unfinished(&self) -> bool {
        let (source, destination) = (self.ip.source(), self.ip.destination());
        let pseudo = Sum::pseudo_header(&source, &destination, Protocol::TCP, self.tcp_len());
        if !pseudo.minus(self.tcp.checksum.into()).is_zero() {
            return false;
        }
        let whole = match self.tcp_len() {
            32 => self.add_segment::<8>(pseudo),
            40 => self.add_segment::<10>(pseudo),
            _ => None,
        };
        whole.is_some_and(|sum| !sum.is_zero())
    }

    #[inline(always)]
    fn add_segment<const WORDS: usize>(&self, to: Sum) -> Option<Sum> {
        let words = self.skb.header::<[u32; WORDS]>(Self::TRANSPORT)?;
        Some(words.iter().fold(to, |sum, word| sum.plus(*word)))
    }

    /// Has the kernel patch the checksum: see [`rewrite::checksum`].
    #[inline(always)]
    pub fn patch_checksum(self, addresses: Sum, fields: Sum) -> Step {
        let (within, before) = if self.is_tcp() {
            (offset_of!(Tcp, checksum), self.tcp.checksum)
        } else {
            // Where a segment has the lower half of its sequence number.
            let field = u32::from_be(self.tcp.seq) as u16;
            (offset_of!(Udp, checksum), field.to_be())
        };
        let field = (Self::TRANSPORT + within as u32, before);
        rewrite::checksum(self.skb, field, self.is_tcp(), addresses, fields)
    }
}
