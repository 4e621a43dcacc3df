//! Fragments come in any order, and an IP id says nothing of the datagram that had it before.

use std::net::{SocketAddr, UdpSocket};

use outfall_tests::{
    raw::{Frame, Packet},
    traffic::seeded_bytes,
};

use super::{
    flows::{TRANSIT, receive},
    site::{Injector, SECOND_PORT},
    *,
};

scenarios!(
    a_datagram_of_an_open_flow_is_delivered_in_every_order,
    a_datagram_opens_a_flow_in_every_order,
    the_fragments_of_many_datagrams_may_be_shuffled_together,
    a_reused_id_leads_no_byte_to_the_target_of_another_service,
    a_reused_id_leads_no_byte_of_a_reply_to_another_client,
    a_reused_id_takes_no_byte_from_a_socket_of_the_proxy,
);

const LENGTH: usize = 4_000;
const IN_ORDER: [usize; 4] = [0, 1, 2, 3];
const LAST_FIRST: [usize; 4] = [3, 2, 1, 0];
/// What a datagram is filled with, so that any piece of it can be told on the wire.
const EARLIER: u8 = 0xaa;
const LATER: u8 = 0xbb;

fn every_order() -> impl Iterator<Item = [usize; 4]> {
    let digits = |number: usize| [6, 4, 2, 0].map(|shift| number >> shift & 3);
    (0..256)
        .map(digits)
        .filter(|order| IN_ORDER.iter().all(|piece| order.contains(piece)))
}

/// Four fragments, for a datagram of [`LENGTH`].
fn cut(mut packet: Packet, id: u16) -> Vec<Vec<u8>> {
    packet.envelope.id = id;
    packet.fragments(150)
}

fn send(router: &Injector, packet: Packet, id: u16, order: [usize; 4]) {
    let fragments = cut(packet, id);
    for piece in order {
        router.send(&fragments[piece]);
    }
}

fn gets(socket: &UdpSocket, payload: &[u8]) -> bool {
    receive(socket, TRANSIT).is_some_and(|(datagram, _)| datagram == payload)
}

fn holds(frame: &Frame, filling: u8) -> bool {
    frame.packet.windows(16).any(|run| run == [filling; 16])
}

fn a_datagram_of_an_open_flow_is_delivered_in_every_order(mut site: Site) {
    site.start();
    let flow = site.udp();
    let mut lost = Vec::new();
    for side in SIDES {
        let router = site.injector(side.other());
        for (order, id) in every_order().zip(1..) {
            let payload = seeded_bytes(id.into(), LENGTH);
            send(&router, flow.packet_to(side, &payload), id, order);
            if !gets(flow.socket(side), &payload) {
                lost.push((side, order));
            }
        }
    }
    assert!(lost.is_empty(), "{} of 48 lost: {lost:?}", lost.len());
}

fn a_datagram_opens_a_flow_in_every_order(mut site: Site) {
    site.start();
    let _neighbours_known = site.udp();
    let (router, server) = (site.injector(Client), site.udp_server());
    let mut lost = Vec::new();
    for (order, id) in every_order().zip(1..) {
        let from = (site.address(Client), 2_000 + id).into();
        let payload = seeded_bytes(id.into(), LENGTH);
        let packet = Packet::udp(from, site.frontend(LISTEN_PORT), &payload);
        send(&router, packet, id, order);
        if !gets(&server, &payload) {
            lost.push(order);
        }
    }
    assert!(lost.is_empty(), "{} of 24 lost: {lost:?}", lost.len());
}

fn the_fragments_of_many_datagrams_may_be_shuffled_together(mut site: Site) {
    site.start();
    let flows = [(); 8].map(|()| site.udp());
    for side in sides() {
        let payload = |id: u16| seeded_bytes(id.into(), LENGTH);
        let datagrams = flows.iter().zip(1..);
        let mut fragments: Vec<_> = datagrams
            .flat_map(|(flow, id)| cut(flow.packet_to(side, &payload(id)), id))
            .collect();
        fastrand::Rng::with_seed(1).shuffle(&mut fragments);

        let router = site.injector(side.other());
        fragments.iter().for_each(|fragment| router.send(fragment));

        for (flow, id) in flows.iter().zip(1..) {
            assert!(gets(flow.socket(side), &payload(id)), "datagram {id}");
        }
    }
}

/// Sends a datagram of `flow` to a side, and then `later` under the same id, for `receiver`.
/// `for_the_flow` picks, of the frames at that side's host, those addressed to the flow's end.
fn reuse_an_id(
    site: &Site,
    (flow, side): (&UdpFlow, Side),
    (later, receiver): (Packet, &UdpSocket),
    for_the_flow: impl Fn(&Frame) -> bool,
) {
    let (router, tap) = (site.injector(side.other()), site.host(side).tap("eth0"));
    let orders = [IN_ORDER, LAST_FIRST].into_iter();
    let pairs = orders.flat_map(|first| [LAST_FIRST, [1, 0, 2, 3], IN_ORDER].map(|o| (first, o)));
    for ((earlier_order, later_order), id) in pairs.zip(1..) {
        println!("{earlier_order:?}, then {later_order:?}");
        let earlier = flow.packet_to(side, &[EARLIER; LENGTH]);
        send(&router, earlier, id, earlier_order);
        assert!(gets(flow.socket(side), &[EARLIER; LENGTH]));
        let watched = |filling| {
            let frames = tap.heard().into_iter().filter(&for_the_flow);
            frames.filter(|frame| holds(frame, filling)).count()
        };
        assert!(watched(EARLIER) > 0, "the tap hears nothing");

        send(&router, later.clone(), id, later_order);
        let delivered = gets(receiver, &[LATER; LENGTH]);
        assert_eq!(watched(LATER), 0, "fragments went to the wrong end");
        assert!(delivered, "the later datagram is lost");
    }
}

fn a_reused_id_leads_no_byte_to_the_target_of_another_service(mut site: Site) {
    site.start();
    let (first, second) = (site.udp(), site.second_udp());
    let later = second.packet_to(Target, &[LATER; LENGTH]);
    let receiver = second.socket(Target);
    reuse_an_id(&site, (&first, Target), (later, receiver), |_| true);
}

fn a_reused_id_leads_no_byte_of_a_reply_to_another_client(mut site: Site) {
    site.start();
    let family = site.family(Client);
    let addresses = site.lab.client.addresses();
    let [first, second] = [addresses, &addresses[2..]].map(|addresses| {
        let socket = site.lab.client.bind_udp((family.pick(addresses), 0).into());
        socket.connect(site.frontend(LISTEN_PORT)).unwrap();
        site.udp_from(socket)
    });
    // The two addresses differ in their last byte, which is 2 in the first.
    let to_first = |frame: &Frame| frame.packet[family.choose(19, 39)] == 2;
    let later = second.packet_to(Client, &[LATER; LENGTH]);
    let receiver = second.socket(Client);
    reuse_an_id(&site, (&first, Client), (later, receiver), to_first);
}

fn a_reused_id_takes_no_byte_from_a_socket_of_the_proxy(mut site: Site) {
    site.start();
    let flow = site.udp();
    for side in sides() {
        let own = SocketAddr::new(site.own_address(side.other()), SECOND_PORT + 1);
        let receiver = site.proxy.bind_udp(own);
        let from = flow.socket(side.other()).local_addr().unwrap();
        let later = Packet::udp(from, own, &[LATER; LENGTH]);
        reuse_an_id(&site, (&flow, side), (later, &receiver), |_| true);
    }
}
