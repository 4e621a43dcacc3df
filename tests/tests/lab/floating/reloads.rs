//! Edits of `floating` under running members.

use super::*;

/// Rewrites every member's config, and waits until each has counted that under `result`.
#[track_caller]
fn edit(group: &Group, config: &Config, result: &str) {
    let reloads = |member: &Proxy| {
        let metrics = member.metrics();
        metrics.count("outfall_config_reloads_total", &[("result", result)])
    };
    let before: Vec<_> = group.members.iter().map(reloads).collect();
    for member in &group.members {
        member.rewrite_config(config);
    }
    for (member, before) in group.members.iter().zip(before) {
        eventually(result, || reloads(member) > before);
    }
}

#[test]
fn floating_is_added_to_running_proxies_outlasts_wrong_edits_and_is_removed() {
    let mut group = Group::new(2);
    let plain = group.services();
    for member in &mut group.members {
        member.start(&plain);
    }
    let client = &group.lab.client;
    let own_fronts = [0, 1].map(|member| group.members[member].at(LISTEN_PORT));
    let direct = Crowd::to(own_fronts).start(client);

    edit(&group, &group.config(), "ok");
    let roles = group.settled();
    let crowd = small_crowd(&group);

    let owner = &group.members[roles.owner];
    let good = owner.status()["config"]["hash"].take();
    for (key, value, cause) in [
        ("floating.addresses", json!(["10.82.0.500"]), "10.82.0.500"),
        ("floating.keyFile", json!("missing"), "key file"),
        ("floating.interval", json!("1ms"), "interval"),
        ("floating.announce", json!({"mode": "Route"}), "table"),
    ] {
        owner.rewrite_config(group.config().set(key, value));
        eventually(&format!("the error names {cause}"), || {
            let config = owner.status()["config"].take();
            assert_eq!(config["hash"], good);
            config["error"]
                .as_str()
                .is_some_and(|error| error.contains(cause))
        });
    }
    assert_eq!(group.settled(), roles);
    crowd.stop().assert_none_lost();

    let held = client.connect(group.front());
    held.echo(1, 100).unwrap();
    edit(&group, &plain, "ok");
    let error = held.expect_end().unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    assert!(owner.status()["floating"].is_null());
    direct.stop().assert_none_lost();
    Crowd::to(own_fronts)
        .start(client)
        .stop()
        .assert_none_lost();
}

#[test]
fn one_member_is_added_and_the_owner_removed_while_connections_are_open() {
    let mut group = Group::new(3);
    let Roles { owner, standby } = group.start_all(group.config_of([0, 1]));
    let crowd = small_crowd(&group);
    eventually("the third says why it waits", || {
        group.status(2)["problem"].is_string()
    });

    edit(&group, &group.config(), "ok");
    group.await_member(2);
    assert_eq!(group.settled().owner, owner);

    edit(&group, &group.config_of([standby, 2]), "ok");
    group.successor_of(owner);
    let roles = group.settled();
    assert!(roles.owner != owner && roles.standby != owner);
    group.lab.cut(&group.members[owner]);
    move_to(&group, standby, roles.standby);
    assert_survives(&group, crowd);
}
