//! The namespace's own sockets.

use aya_ebpf::{bindings::BPF_TCP_LISTEN, helpers::generated as helpers};
use proxy_common::{
    address::{Family, Protocol},
    flow::Tuple,
};

use super::{helpers::opaque, skb::Skb};

const CURRENT_NAMESPACE: u64 = u64::MAX;
const IPPROTO_RAW: u32 = 255;

/// Whether a process wrote the packet that is leaving, headers and all.
#[inline(always)]
pub fn is_from_raw_socket(skb: Skb) -> bool {
    // SAFETY: the pointer is the program's context, whose socket is null or held by the packet.
    unsafe {
        let socket = (*skb.raw()).__bindgen_anon_2.sk;
        !socket.is_null()
            && helpers::bpf_sk_fullsock(socket)
                .as_ref()
                .is_some_and(|socket| socket.protocol == IPPROTO_RAW)
    }
}

/// Whether a packet with this tuple belongs to a socket of this namespace: a TCP connection, or
/// any UDP socket on the port, since an unconnected one may be waiting for an answer from anyone.
#[inline(never)]
pub fn is_own_connection(skb: Skb, tuple: &Tuple) -> bool {
    let ports: u32 = bytemuck::must_cast([tuple.source_port, tuple.destination_port]);
    let mut words = [0; 9];
    if tuple.family == Family::V4 {
        words[..3].copy_from_slice(&[tuple.source.v4(), tuple.destination.v4(), ports]);
    } else {
        words[..4].copy_from_slice(&tuple.source.0);
        words[4..8].copy_from_slice(&tuple.destination.0);
        words[8] = ports;
    }
    // Worked out anew, since the verifier of Linux 6.1 forgets a length that is kept on the stack.
    let len = 12 + 24 * (opaque(tuple.family.index()) as u32 & 1);
    let (skb, key) = (skb.raw().cast(), (&raw mut words).cast());
    // SAFETY: the first `len` bytes have the layout of `bpf_sock_tuple` for the family. A socket
    // that is found is read while it is held, and released once.
    unsafe {
        if tuple.protocol == Protocol::TCP {
            let socket = helpers::bpf_skc_lookup_tcp(skb, key, len, CURRENT_NAMESPACE, 0);
            let state = socket.as_ref().map(|socket| socket.state);
            state.is_some_and(|state| {
                helpers::bpf_sk_release(socket.cast()) == 0 && state != BPF_TCP_LISTEN
            })
        } else {
            let socket = helpers::bpf_sk_lookup_udp(skb, key, len, CURRENT_NAMESPACE, 0);
            !socket.is_null() && helpers::bpf_sk_release(socket.cast()) == 0
        }
    }
}
