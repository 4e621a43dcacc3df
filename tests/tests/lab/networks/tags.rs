//! Frames with an 802.1Q tag, on an interface that has no VLAN device.

use outfall_tests::raw::{Frame, Packet};

use super::{
    flows::{TRANSIT, receive},
    *,
};

scenarios!(
    a_priority_tagged_frame_is_forwarded_without_its_tag,
    a_frame_of_another_vlan_is_not_forwarded,
    a_frame_for_another_mac_is_not_forwarded,
);

const PRIORITY_5: u16 = 5 << 13;

/// Hands the proxy datagrams of an open flow, each way, and one that would open a flow, all in
/// frames that `edit` has changed. Tells which of the three arrive.
fn arrivals(site: &Site, edit: impl Fn(&mut Frame)) -> [bool; 3] {
    let (flow, server) = (site.udp(), site.udp_server());
    let other_client = (site.address(Client), 2_000).into();
    let opening = Packet::udp(other_client, site.frontend(LISTEN_PORT), b"odd");
    [
        (Client, flow.packet_to(Target, b"odd"), flow.socket(Target)),
        (Target, flow.packet_to(Client, b"odd"), flow.socket(Client)),
        (Client, opening, &server),
    ]
    .map(|(sender, packet, receiver)| {
        let router = site.injector(sender);
        let mut frame = router.frame(&packet.bytes());
        edit(&mut frame);
        router.tap.send(&frame);
        receive(receiver, TRANSIT).is_some()
    })
}

/// Makes the routers' ports like a switch's that admit only untagged frames.
fn drop_tagged_frames(site: &Site) {
    for side in SIDES {
        let port = site.hop(side).port;
        site.lab.node().nft(&format!(
            "table netdev {port} {{ chain arrivals {{
                type filter hook ingress device {port} priority filter
                ether type 8021q drop
            }}; }}"
        ));
    }
}

fn a_priority_tagged_frame_is_forwarded_without_its_tag(mut site: Site) {
    site.start();
    for tag in [0, PRIORITY_5] {
        assert_eq!(arrivals(&site, |frame| frame.tag = Some(tag)), [true; 3]);
    }

    drop_tagged_frames(&site);
    let untagged = arrivals(&site, |frame| frame.tag = Some(PRIORITY_5));
    assert_eq!(untagged, [true; 3], "the tag was passed on");
}

/// The taps hear a frame even if it keeps its tag, for which the router would discard it.
fn expect_nothing_forwarded(mut site: Site, edit: impl Fn(&mut Frame)) {
    site.start();
    let taps = SIDES.map(|side| site.injector(side).tap);
    let forwarded = || {
        let frames = taps.iter().flat_map(|tap| tap.heard());
        frames
            .filter(|frame| frame.packet.ends_with(b"odd"))
            .count()
    };

    assert_eq!(arrivals(&site, edit), [false; 3]);
    assert_eq!(forwarded(), 0);

    assert_eq!(arrivals(&site, |_| ()), [true; 3]);
    assert_eq!(forwarded(), 3);
}

fn a_frame_of_another_vlan_is_not_forwarded(site: Site) {
    expect_nothing_forwarded(site, |frame| frame.tag = Some(PRIORITY_5 | 7));
}

/// As a switch floods it.
fn a_frame_for_another_mac_is_not_forwarded(site: Site) {
    expect_nothing_forwarded(site, |frame| frame.to = [2, 0, 0, 0, 0, 1]);
}
