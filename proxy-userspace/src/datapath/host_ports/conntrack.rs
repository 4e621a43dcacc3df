//! Lists the kernel's tracked connections. The numbers are those of `nfnetlink_conntrack.h`.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use netlink_sys::{Socket, protocols::NETLINK_NETFILTER};
use proxy_common::{address::Protocol, flow::Tuple};

use crate::datapath::network::frames;

/// `IPCTNL_MSG_CT_GET` in the subsystem `NFNL_SUBSYS_CTNETLINK`.
const GET: u16 = 1 << 8 | 1;
/// Netlink's header and netfilter's, whose zeros ask for every family.
const HEADERS_LEN: usize = 16 + 4;

const TUPLE_ORIG: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const TUPLE_IP: u16 = 1;
const TUPLE_PROTO: u16 = 2;
const PROTO_NUM: u16 = 1;
/// For each end, the attributes of its IPv4 address, its IPv6 address and its port.
const SOURCE: [u16; 3] = [1, 3, 2];
const DESTINATION: [u16; 3] = [2, 4, 3];
/// `CTA_PROTOINFO`, `CTA_PROTOINFO_TCP`, `CTA_PROTOINFO_TCP_STATE`.
const TCP_STATE: [u16; 3] = [4, 1, 1];
/// `ESTABLISHED`, `FIN_WAIT` and `CLOSE_WAIT`.
const OPEN_STATES: [u8; 3] = [3, 4, 5];

pub struct Connection {
    /// Its first packet, before any NAT.
    pub original: Tuple,
    /// An answer, before any NAT is undone.
    pub reply: Tuple,
    /// False while TCP is opening, and once it has closed.
    pub open: bool,
}

/// Visits each TCP and UDP connection of this network namespace.
pub fn dump(mut visit: impl FnMut(Connection)) -> io::Result<()> {
    let mut socket = Socket::new(NETLINK_NETFILTER)?;
    socket.bind_auto()?;
    let mut request = NetlinkBuffer::new([0; HEADERS_LEN]);
    request.set_length(HEADERS_LEN as u32);
    request.set_message_type(GET);
    request.set_flags(NLM_F_REQUEST | NLM_F_DUMP);
    socket.send(&request.into_inner(), 0)?;

    let mut buffer = Vec::with_capacity(1 << 16);
    loop {
        buffer.clear();
        match socket.recv(&mut buffer, 0) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            received => received?,
        };
        for frame in frames(&buffer) {
            let message = NetlinkBuffer::new(frame);
            if matches!(message.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                let code = message.payload().first_chunk().copied();
                return match code.map_or(0, i32::from_ne_bytes) {
                    0 => Ok(()),
                    code => Err(io::Error::from_raw_os_error(code.saturating_abs())),
                };
            }
            if let Some(connection) = frame.get(HEADERS_LEN..).and_then(connection) {
                visit(connection);
            }
        }
    }
}

fn connection(attributes: &[u8]) -> Option<Connection> {
    // A connection that is offloaded to a flowtable has no state, and is open.
    let state = find(attributes, &TCP_STATE).and_then(<[u8]>::first);
    Some(Connection {
        original: tuple(find(attributes, &[TUPLE_ORIG])?)?,
        reply: tuple(find(attributes, &[TUPLE_REPLY])?)?,
        open: state.is_none_or(|state| OPEN_STATES.contains(state)),
    })
}

fn tuple(attributes: &[u8]) -> Option<Tuple> {
    let end = |[v4, v6, port]: [u16; 3]| {
        let address = match find(attributes, &[TUPLE_IP, v4]) {
            Some(bytes) => IpAddr::from(*bytes.first_chunk::<4>()?),
            None => IpAddr::from(*find(attributes, &[TUPLE_IP, v6])?.first_chunk::<16>()?),
        };
        let port = find(attributes, &[TUPLE_PROTO, port])?.first_chunk()?;
        Some(SocketAddr::new(address, u16::from_be_bytes(*port)))
    };
    let protocol = Protocol(*find(attributes, &[TUPLE_PROTO, PROTO_NUM])?.first()?);
    matches!(protocol, Protocol::TCP | Protocol::UDP).then_some(Tuple::new(
        protocol,
        end(SOURCE)?,
        end(DESTINATION)?,
    ))
}

/// The value at the end of a path through nested attributes.
fn find<'a>(attributes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    path.iter().try_fold(attributes, |within, kind| {
        let mut all = NlasIterator::new(within).map_while(Result::ok);
        let found = all.find(|attribute| attribute.kind() == *kind)?;
        let len = found.length().into();
        found.into_inner().get(4..len)
    })
}
