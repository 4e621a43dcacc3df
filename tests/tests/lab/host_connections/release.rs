//! The last release keyed host connections by a digest of the node's address.

use super::*;

#[test]
fn remapped_host_connections_outlive_an_upgrade_from_the_release() {
    let mut site = Site::new();
    let released = Launch::new(site.config(1)).binary(&proxy::released_binary());
    site.node.start(released.flags(&["--host-network"]));
    let pairs: Vec<_> = Case::all()
        .map(|case| (case, site.flow(case), site.direct(case, PORT)))
        .collect();
    for (case, _, direct) in &pairs {
        assert_ne!(direct.seen_as.port(), PORT, "{case:?} is not remapped");
    }

    site.node.kill();
    site.start(site.config(1));

    assert!(site.node.log().contains("migrated"));
    for (case, flow, direct) in &pairs {
        all_work(*case, &[direct, flow]);
    }
}
