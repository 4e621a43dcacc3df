//! Members with an inner card towards the clients, and an outer one towards the target.

use super::*;

const OUTER: [&str; 2] = ["10.85.0.50", "fd00:55::50"];

/// Gives each member an `eth1` on a second segment, and returns the router's ports.
fn add_outer_segment(group: &Group) -> Vec<String> {
    let (router, target) = (group.lab.node(), &group.lab.target);
    router.ip(
        "link add outer up address 02:00:00:00:00:02 type bridge mcast_snooping 0
               address add 10.85.0.1/24 dev outer
               address add fd00:55::1/64 dev outer nodad",
    );
    let wire = |(number, member): (u8, &Proxy)| {
        let port = format!("outer{number}");
        router.veth(&port, member, "eth1");
        router.ip(&format!("link set {port} master outer"));
        member.ip(&format!(
            "address add 10.85.0.{number}/24 dev eth1
             address add fd00:55::{number}/64 dev eth1 nodad
             route add {} via 10.85.0.1
             route add {} via fd00:55::1",
            target.address(),
            target.address6()
        ));
        port
    };
    (2..).zip(&group.members).map(wire).collect()
}

#[test]
fn the_addresses_of_both_cards_move_when_either_fails() {
    let mut group = Group::new(2);
    let ports = add_outer_segment(&group);
    let outer = OUTER.map(|address| address.parse::<IpAddr>().unwrap());
    let addresses = json!([group.addresses, outer].concat());
    group.start_all(group.config().set("floating.addresses", addresses));
    let (router, crowd) = (group.lab.node(), small_crowd(&group));

    let Roles { owner, standby } = group.replicated();
    router.ip(&format!("link set {} down", ports[owner]));
    assert_eq!(group.successor_of(owner), standby);
    assert_serves(&group, &group.lab.client);
    router.ip(&format!("link set {} up", ports[owner]));

    let Roles { owner, standby } = group.replicated();
    group.lab.cut(&group.members[owner]);
    assert_eq!(group.successor_of(owner), standby);
    forget_neighbours(&group);
    router.ip("neighbour flush dev outer nud all");
    assert_serves(&group, &group.lab.client);

    crowd.stop().assert_none_lost();
    assert_eq!(group.server.sources(), outer.into());
}
