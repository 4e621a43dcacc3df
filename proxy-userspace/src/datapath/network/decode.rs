//! Decodes the kernel's messages, also those with an attribute that the netlink crate refuses.
//!
//! Names and aliases are any bytes to the kernel, and newer kernels change attributes. The crate
//! fails a whole message for one of them, and so one odd interface would fail every listing.

use netlink_packet_core::{
    DecodeError, DefaultNla, NetlinkBuffer, NetlinkMessage, NetlinkPayload, NlaBuffer, NlasIterator,
};
use netlink_packet_route::{
    RouteNetlinkMessage as Message, link::LinkAttribute, rule::RuleAttribute,
};

use super::netlink::HEADER_LEN;

/// An attribute that cannot be read is left out, or of a nested one only that part. Links and
/// rules keep it as `Other`, since it may be a link's name, and a rule may be written back.
pub fn decode(frame: &[u8]) -> Result<NetlinkMessage<Message>, DecodeError> {
    NetlinkMessage::deserialize(frame).or_else(|error| salvage(frame).ok_or(error))
}

fn salvage(frame: &[u8]) -> Option<NetlinkMessage<Message>> {
    let fixed_len = match NetlinkBuffer::new_checked(frame).ok()?.message_type() {
        libc::RTM_NEWADDR => 8,
        libc::RTM_NEWROUTE | libc::RTM_NEWRULE | libc::RTM_NEWNEIGH => 12,
        libc::RTM_NEWLINK => 16,
        libc::RTM_NEWQDISC | libc::RTM_NEWTFILTER => 20,
        _ => return None,
    };
    let (headers, attributes) = frame.split_at_checked(HEADER_LEN + fixed_len)?;
    let with = |attributes: &[u8]| {
        let mut frame = [headers, attributes].concat();
        let len = frame.len() as u32;
        NetlinkBuffer::new(&mut frame).set_length(len);
        NetlinkMessage::<Message>::deserialize(&frame).ok()
    };
    let (kept, refused) = sift(attributes, &|attributes| with(attributes).is_some());
    let (mut message, refused) = (with(&kept)?, refused.into_iter());
    match &mut message.payload {
        NetlinkPayload::InnerMessage(Message::NewLink(link)) => {
            link.attributes.extend(refused.map(LinkAttribute::Other));
        }
        NetlinkPayload::InnerMessage(Message::NewRule(rule)) => {
            rule.attributes.extend(refused.map(RuleAttribute::Other));
        }
        _ => {}
    }
    Some(message)
}

/// Parts attributes into a readable run and the rest. Each is tried behind those kept so far,
/// since an earlier one may say how to read it.
fn sift(attributes: &[u8], is_readable: &dyn Fn(&[u8]) -> bool) -> (Vec<u8>, Vec<DefaultNla>) {
    let (mut kept, mut refused) = (Vec::new(), Vec::new());
    for attribute in NlasIterator::new(attributes).map_while(Result::ok) {
        let with = |value: &[u8]| [&kept[..], &with_value(&attribute, value)].concat();
        let whole = with(attribute.value());
        if is_readable(&whole) {
            kept = whole;
            continue;
        }
        let (parts, _) = sift(attribute.value(), &|parts| is_readable(&with(parts)));
        if parts.is_empty() {
            refused.push(DefaultNla::new(attribute.kind(), attribute.value().into()));
        } else {
            kept = with(&parts);
        }
    }
    (kept, refused)
}

/// The bytes of an attribute of the same type and flags, padded.
fn with_value(attribute: &NlaBuffer<&[u8]>, value: &[u8]) -> Vec<u8> {
    let len = 4 + value.len();
    let kind = &attribute.into_inner()[2..4];
    let mut bytes = [&(len as u16).to_ne_bytes(), kind, value].concat();
    bytes.resize(len.next_multiple_of(4), 0);
    bytes
}

#[cfg(test)]
mod tests {
    use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteMetric};

    use super::*;

    #[test]
    fn an_unreadable_part_of_a_nested_attribute_costs_only_itself() {
        let route = |metrics| {
            let mut route = RouteMessage::default();
            route.attributes = vec![RouteAttribute::Metrics(metrics), RouteAttribute::Oif(7)];
            Message::NewRoute(route)
        };
        const RTAX_WINDOW: u16 = 3;
        let too_short = RouteMetric::Other(DefaultNla::new(RTAX_WINDOW, vec![1]));
        let mut message = NetlinkMessage::from(route(vec![too_short, RouteMetric::Mtu(1300)]));
        message.finalize();
        let mut frame = vec![0; message.buffer_len()];
        message.serialize(&mut frame);

        assert!(NetlinkMessage::<Message>::deserialize(&frame).is_err());
        let rest = NetlinkPayload::InnerMessage(route(vec![RouteMetric::Mtu(1300)]));
        assert_eq!(decode(&frame).unwrap().payload, rest);
    }
}
