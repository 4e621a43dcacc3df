//! A group at rest.

use super::*;

#[test]
fn the_owner_alone_serves_the_addresses_in_and_between_both_families() {
    let group = Group::started(2);
    let client = &group.lab.client;

    assert_serves(&group, client);
    assert_eq!(group.server.sources(), group.addresses.into());
    for address in group.addresses {
        client.ping(address, 100).unwrap();
    }

    let _crowd = small_crowd(&group);
    let Roles { owner, standby } = group.replicated();
    for (member, owns) in [(owner, 1), (standby, 0)] {
        let (status, host) = (group.status(member), &group.members[member]);
        assert_eq!(status["addresses"], json!(group.addresses));
        assert_eq!(status["owner"], json!(group.members[owner].address()));
        assert_eq!(status["standby"], json!(group.members[standby].address()));
        eventually_eq("copies are not active", 16 * owns, || group.active(member));
        for address in group.addresses.map(|address| address.to_string()) {
            let labels = [("address", address.as_str())];
            assert_eq!(host.metrics().count("outfall_address_owner", &labels), owns);
            assert!(!host.exec("ip address").contains(&format!("{address}/")));
        }
    }
}
