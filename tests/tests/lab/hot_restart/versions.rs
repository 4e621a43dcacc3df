//! Another layout.

use outfall_tests::raw::redescribe;

use super::*;

/// This source, built with other offsets and sizes for flows and counters.
fn next_version(config: Config) -> Launch {
    Launch::new(config).binary(&proxy::next_binary())
}

#[test]
fn an_upgrade_to_another_layout_and_its_rollback_lose_nothing() {
    let lab = Lab::new();
    let mut busy = Busy::start(&lab, lab.config());

    busy.replace(next_version(lab.config()));
    assert!(busy.proxy.log().contains("+next"));
    assert!(busy.proxy.log().contains("migrated"));

    busy.replace(lab.config());
    assert!(busy.proxy.log().contains("migrated"));
    busy.finish();
}

#[test]
fn a_plane_that_cannot_be_read_is_left_forwarding_and_the_successor_says_why() {
    for (description, cause) in [
        (
            r#"{"version":99,"oldestReader":98,"maps":{}}"#,
            "a release with layout 98 or later",
        ),
        ("not JSON", "the description of its maps"),
    ] {
        let lab = Lab::new();
        let _server = lab.target.echo(TARGET_PORT);
        let mut proxy = lab.start_proxy(lab.config());
        let front = proxy.at(LISTEN_PORT);
        let stream = lab.client.connect(front);
        redescribe(&proxy, description);
        proxy.kill();

        proxy.launch(lab.config());

        assert_eq!(proxy.wait_for_exit().code(), Some(1));
        assert!(proxy.log().contains(cause) && proxy.log().contains("left forwarding"));
        stream.echo(1, 100).unwrap();
        lab.client.connect(front).echo(2, 100).unwrap();
        proxy.cli(&["cleanup"]).success();
        assert!(proxy.tc_attachments("eth0").is_empty());
    }
}
