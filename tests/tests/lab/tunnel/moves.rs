//! Wrapped flows outlive the agent, the proxy's process and its node.

use outfall_tests::floating::{Roles, RunningCrowd};

use super::*;

fn crowd(rig: &Rig, per_second: u32) -> RunningCrowd {
    Crowd {
        per_second,
        ..Crowd::to(rig.echoes())
    }
    .start(&rig.pod)
}

#[test]
fn connections_survive_the_agents_restarts_and_a_move() {
    let mut rig = Rig::capturing(2);
    let (leaks, crowd) = (count_leaks(&rig), crowd(&rig, 100));
    for _ in 0..2 {
        rig.agent.kill();
        crowd.await_short(10);
        rig.select(Rig::everything());
    }
    let Roles { owner, standby } = rig.group.settled();
    rig.group.members[owner].signal(Signal::SIGTERM);
    assert!(rig.group.members[owner].wait_for_exit().success());
    assert_eq!(rig.group.owner(), standby);
    rig.group.lab.cut(&rig.group.members[owner]);

    crowd.await_short(10);
    crowd.stop().assert_none_lost();
    rig.group.assert_target_saw_only_the_floating_addresses();
    assert_eq!(leaks.packets(), 0);
}

#[test]
fn connections_survive_the_owners_death_and_the_target_may_speak_first() {
    let rig = Rig::capturing(2);
    let listener = rig.target().listen(80);
    let quiet = rig
        .echoes()
        .map(|to| (rig.pod.connect((to.ip(), 80).into()), listener.accept().0));
    let crowd = crowd(&rig, 0);
    let Roles { owner, standby } = rig.group.replicated();

    rig.group.lab.cut(&rig.group.members[owner]);
    rig.group.members[owner].kill();
    assert_eq!(rig.group.successor_of(owner), standby);
    for (near, far) in &quiet {
        far.send_seeded(1, 10_000).unwrap();
        near.expect_seeded(1, 10_000).unwrap();
    }
    crowd.await_answers();
    crowd.stop().assert_none_lost();
}

#[test]
fn connections_survive_a_migration_of_the_proxys_maps() {
    let mut rig = Rig::capturing(1);
    let crowd = crowd(&rig, 0);
    rig.group.members[0].kill();
    crowd.await_answers();
    rig.start(rig.config().set("limits.flows", 100_000));
    crowd.await_answers();
    crowd.stop().assert_none_lost();
}

#[test]
fn replies_follow_a_node_that_has_forgotten_its_masquerade() {
    let rig = Rig::capturing(1);
    let streams = rig.echoes().map(|to| rig.pod.connect(to));
    for seed in 0..3 {
        rig.node().exec("conntrack --flush");
        streams
            .iter()
            .for_each(|stream| stream.echo(seed, 10_000).unwrap());
    }
}

#[test]
fn a_connection_that_the_proxy_cuts_is_reset_in_the_pod() {
    let mut rig = Rig::new(1);
    rig.masquerade();
    rig.start(rig.config().set("drain.deadline", "1s"));
    rig.select(Rig::everything());
    let streams = rig.echoes().map(|to| rig.pod.connect(to));
    streams
        .iter()
        .for_each(|stream| stream.echo(1, 10).unwrap());

    rig.group.members[0].signal(Signal::SIGTERM);
    for stream in &streams {
        assert_eq!(
            stream.expect_end().unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
    }
}

/// Whether the Pod hears a target that has been silent for longer than the node remembers.
fn is_heard_after_silence(rig: &Rig, meanwhile: impl FnOnce()) -> bool {
    const MEMORY: u64 = 17;
    for timeout in ["timeout", "timeout_stream"] {
        let key = format!("netfilter/nf_conntrack_udp_{timeout}");
        rig.node().set_sysctl(&key, &MEMORY.to_string());
    }
    let listener = rig.target().listen(80);
    let (near, (far, _)) = (rig.pod.connect(rig.target().at(80)), listener.accept());
    let sent = || rig.pod.counter("TcpOutSegs");
    let before = sent();
    meanwhile();
    throughout(
        Duration::from_secs(2 * MEMORY + 2),
        "the Pod is silent",
        || sent() == before,
    );
    far.send_seeded(1, 10).unwrap();
    near.set_read_timeout(Some(stretched(Duration::from_secs(3))))
        .unwrap();
    near.expect_seeded(1, 10).is_ok()
}

#[test]
#[ignore = "waits for the node to forget"]
fn full_a_target_that_speaks_first_after_a_long_silence_and_a_move_is_heard() {
    let rig = Rig::capturing(2);
    assert!(is_heard_after_silence(&rig, || {
        rig.group.members[rig.group.replicated().owner]
            .cli(&["move"])
            .success();
    }));
}

#[test]
#[ignore = "a control"]
fn full_control_with_the_keepalives_dropped_it_is_not_heard() {
    let rig = Rig::capturing(1);
    rig.drop_at_node(&format!("udp sport {TUNNEL_PORT} udp length 30"));
    assert!(!is_heard_after_silence(&rig, || {}));
}
