//! The namespace's own sockets.

use aya_ebpf::{bindings::BPF_TCP_LISTEN, helpers::generated as helpers};
use proxy_common::{
    address::{Address, Family, Protocol},
    flow::Key,
};

use super::Skb;

const CURRENT_NAMESPACE: u64 = u64::MAX;

/// Whether a packet with this tuple belongs to a socket of this namespace: a TCP connection, or
/// any UDP socket on the port, since an unconnected one may be waiting for an answer from anyone.
#[inline(never)]
pub fn is_own_connection(skb: Skb, key: &Key, local: &Address) -> bool {
    let ports: u32 = bytemuck::must_cast([key.remote_port, key.local_port]);
    let ([a, b, c, d], [e, f, g, h]) = (key.remote.0, local.0);
    let (mut tuple, len) = if key.family == Family::V4 {
        ([d, h, ports, 0, 0, 0, 0, 0, 0], 12)
    } else {
        ([a, b, c, d, e, f, g, h, ports], 36)
    };
    let (skb, tuple) = (skb.raw().cast(), (&raw mut tuple).cast());
    // SAFETY: the first `len` bytes have the layout of `bpf_sock_tuple` for the family. A socket
    // that is found is read while it is held, and released once.
    unsafe {
        if key.protocol == Protocol::TCP {
            let socket = helpers::bpf_skc_lookup_tcp(skb, tuple, len, CURRENT_NAMESPACE, 0);
            let state = socket.as_ref().map(|socket| socket.state);
            state.is_some_and(|state| {
                helpers::bpf_sk_release(socket.cast()) == 0 && state != BPF_TCP_LISTEN
            })
        } else {
            let socket = helpers::bpf_sk_lookup_udp(skb, tuple, len, CURRENT_NAMESPACE, 0);
            !socket.is_null() && helpers::bpf_sk_release(socket.cast()) == 0
        }
    }
}
