//! Pods and rules come, change and go.

use std::{fs, io::Read, net::TcpStream};

use outfall_tests::proxy::Footprint;

use super::*;

fn to_port(port: u16, number: u16) -> Value {
    let mut entry = entry("0.0.0.0/0", number);
    entry["ports"] = json!([["TCP", port], ["UDP", port]]);
    entry
}

fn bpftool(pod: &Netns, line: &str) -> Value {
    serde_json::from_str(&pod.exec(&format!("bpftool -j {line}"))).unwrap()
}

/// Of one of the maps that the Pod's programs use.
fn map_id(pod: &Netns, name: &str) -> Value {
    let filters = pod.tc_attachments("eth0");
    let mut words = filters[0].split(' ').skip_while(|word| *word != "id");
    let program = bpftool(pod, &format!("prog show id {}", words.nth(1).unwrap()));
    let mut maps = program["map_ids"].as_array().unwrap().iter();
    let id = maps.find(|id| bpftool(pod, &format!("map show id {id}"))["name"] == name);
    id.unwrap().clone()
}

fn entries_of(pod: &Netns, name: &str) -> usize {
    let dump = bpftool(pod, &format!("map dump id {}", map_id(pod, name)));
    dump.as_array().unwrap().len()
}

/// As a client sees it that waits for an answer.
#[track_caller]
fn assert_is_reset_unasked(mut stream: &TcpStream) {
    let error = stream.read(&mut [0]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
}

#[test]
fn only_the_flows_of_a_rule_that_has_gone_are_closed() {
    let mut rig = Rig::new(1);
    let policies = [1, 2].map(|number| json!({"name": format!("p{number}"), "number": number}));
    rig.start(rig.config().set("policies", json!(policies)));
    rig.select([to_port(80, 1), to_port(81, 2)]);
    let (leaks, servers) = (
        count_leaks(&rig),
        [80, 81].map(|port| rig.target().echo(port)),
    );
    let [kept, lost] = [80, 81].map(|port| rig.pod.connect(rig.target().at(port)));
    kept.echo(1, 10).and(lost.echo(1, 10)).unwrap();
    echo_datagram(&rig.pod.udp(rig.target().at(81)), 1, 10).unwrap();

    // The next agent knows nothing of the last plan.
    rig.agent.kill();
    rig.select([to_port(80, 1)]);
    eventually_eq("the target has been told", 0, || {
        servers[1].open_connections()
    });
    eventually_eq("one flow is left", 1, || flows(&rig).len());
    assert_is_reset_unasked(&lost);
    kept.echo(2, 10).unwrap();

    rig.select([to_port(81, 2)]);
    eventually_eq("the other has been told", 0, || {
        servers[0].open_connections()
    });
    assert_is_reset_unasked(&kept);
    assert_eq!(leaks.packets(), 0);
}

#[test]
fn a_pod_that_has_left_keeps_its_filters_only_while_it_has_a_wrapped_connection() {
    let mut rig = Rig::capturing(1);
    let (leaks, streams) = (
        count_leaks(&rig),
        rig.echoes().map(|to| rig.pod.connect(to)),
    );
    rig.agent.apply(&rig.plan());
    streams.iter().for_each(assert_is_reset_unasked);
    eventually("they have gone", || {
        rig.pod.tc_attachments("eth0").is_empty()
    });

    // Now the agent cannot reset it.
    rig.pod.nft(
        "table inet deaf { chain in {
            type filter hook input priority filter; iif lo drop
        }; }",
    );
    rig.select(Rig::everything());
    let stream = rig.pod.connect(rig.echoes()[1]);
    stream.echo(1, 10).unwrap();
    rig.agent.apply(&rig.plan());
    let filters = || rig.pod.tc_attachments("eth0").len();
    throughout(Duration::from_millis(1500), "they stay", || filters() == 2);
    drop(stream);
    eventually_eq("they have gone again", 0, filters);
    assert_eq!(leaks.packets(), 0);
}

#[test]
fn a_namespace_that_vanishes_is_not_held_and_its_flows_are_closed() {
    let mut rig = Rig::started(1);
    rig.agent.apply(&rig.plan());
    let descriptors = format!("/proc/{}/fd", rig.agent.process().id());
    let held = || fs::read_dir(&descriptors).unwrap().count();
    let (before, pod) = (held(), rig.node().add_host_behind());
    let entries = [
        entry("0.0.0.0/0", Rig::NUMBER),
        entry("a.example", Rig::NUMBER),
    ];
    rig.agent.apply(&rig.plan().pod("brief", &pod, entries));
    echo_datagram(&pod.udp(rig.echoes()[0]), 1, 10).unwrap();
    pod.ping(rig.target().address(), 56).unwrap();
    assert_eq!(flows(&rig).len(), 2);

    assert!(held() > before);
    drop(pod);
    eventually_eq("the agent has closed all that it had there", before, held);
    rig.select(Rig::everything());
    eventually("its flows have ended", || flows(&rig).is_empty());
    assert_eq!(
        seen_as(&rig, &rig.pod, rig.target().at(80)),
        rig.group.addresses[0]
    );
}

#[test]
fn filters_that_were_removed_come_back_and_a_new_mtu_is_followed() {
    let rig = Rig::capturing(1);
    let (to, socket) = (rig.echoes()[0], rig.pod.udp(rig.echoes()[0]));
    let stream = rig.pod.connect(to);
    stream.echo(1, 10).unwrap();
    rig.pod.link().set_mtu(1300);
    rig.pod.exec("tc qdisc del dev eth0 clsact");

    eventually_eq("they are back", 2, || rig.pod.tc_attachments("eth0").len());
    eventually("the Pod is told what fits", || {
        let _ = socket.send(&[0; 1260]);
        rig.pod
            .ip(&format!("route get {}", to.ip()))
            .contains("mtu 1250")
    });
    stream.echo(2, 10).unwrap();
    rig.group.assert_target_saw_only_the_floating_addresses();
}

#[test]
fn a_connection_whose_socket_has_gone_unseen_is_swept() {
    let mut rig = Rig::capturing(1);
    let [open, gone] = rig.echoes().map(|to| rig.pod.connect(to));
    open.echo(1, 10).and(gone.echo(1, 10)).unwrap();
    // The RST never reaches the programs.
    rig.pod.nft(
        "table inet mute { chain out {
            type filter hook output priority filter; tcp flags rst drop
        }; }",
    );
    socket2::SockRef::from(&gone)
        .set_linger(Some(Duration::ZERO))
        .unwrap();
    drop(gone);
    assert_eq!(entries_of(&rig.pod, "ESTABLISHED"), 2);

    // A new agent sweeps soon after its start.
    rig.agent.kill();
    rig.select(Rig::everything());
    eventually_eq("it has gone", 1, || entries_of(&rig.pod, "ESTABLISHED"));
    open.echo(2, 10).unwrap();
}

#[test]
fn pods_with_equal_entries_share_them_and_old_ones_are_removed() {
    let mut rig = Rig::started(1);
    let other = rig.node().add_host_behind();
    let plan = |rig: &Rig, counts: [u16; 2]| {
        let [first, second] =
            counts.map(|count| Vec::from_iter((1..=count).map(|port| to_port(port, 1))));
        rig.plan()
            .pod(Rig::UID, &rig.pod, first)
            .pod("other", &other, second)
    };
    rig.agent.apply(&plan(&rig, [0, 0]));
    let base = entries_of(&rig.pod, "DESTINATIONS");
    for (counts, ports, restarts) in [
        ([600, 600], 600, false),
        ([600, 10], 610, true),
        ([10, 10], 10, false),
    ] {
        if restarts {
            rig.agent.kill();
        }
        rig.agent.apply(&plan(&rig, counts));
        let entries = || entries_of(&rig.pod, "DESTINATIONS") - base;
        eventually_eq(
            "each port is there once for each protocol",
            2 * ports,
            entries,
        );
    }
}

#[test]
fn another_layout_is_replaced_and_its_wrapped_connections_are_reset_and_not_leaked() {
    let mut rig = Rig::started(1);
    let older = rig.pod.connect(rig.echoes()[0]);
    rig.select(Rig::everything());
    let wrapped = rig
        .echoes()
        .map(|to| (rig.pod.connect(to), rig.pod.udp(to)));
    let leaks = count_leaks(&rig);
    rig.agent.kill();
    let node = map_id(&rig.pod, "NODE");
    let value = ["99"; 16].join(" ");
    rig.pod.exec(&format!(
        "bpftool map update id {node} key 0 0 0 0 value {value}"
    ));

    rig.select(Rig::everything());
    assert_ne!(map_id(&rig.pod, "NODE"), node);
    assert_eq!(rig.pod.tc_attachments("eth0").len(), 2);
    for (stream, socket) in &wrapped {
        assert_is_reset_unasked(stream);
        echo_datagram(socket, 1, 10).unwrap();
    }
    assert_eq!(leaks.packets(), 0);
    older.echo(1, 10).unwrap();
}

#[test]
fn a_pod_that_cannot_be_captured_is_named_and_stops_no_other() {
    let mut rig = Rig::started(1);
    let bare = Netns::create();
    let plan = (rig.plan().pod("bare", &bare, Rig::everything()))
        .pod("host", rig.node(), Rig::everything())
        .pod(Rig::UID, &rig.pod, Rig::everything());
    let answer = rig.agent.try_apply(&plan);
    for part in [
        "error: bare: cannot attach to eth0",
        "; host: ",
        "it is the node's",
    ] {
        assert!(answer.contains(part), "{answer}");
    }
    assert_eq!(
        seen_as(&rig, &rig.pod, rig.target().at(80)),
        rig.group.addresses[0]
    );
    assert_eq!(rig.node().tc_attachments("eth0"), [""; 0]);

    rig.node().veth("late", &bare, "eth0");
    rig.agent
        .apply(&rig.plan().pod("bare", &bare, Rig::everything()));
    assert_eq!(bare.tc_attachments("eth0").len(), 2);
}

#[test]
fn a_sender_of_datagrams_to_a_shared_service_gets_through_once_it_is_admitted() {
    let mut rig = Rig::new(1);
    rig.start(rig.config().set("services.0.allowFrom", json!([])));
    let service = |is_admitted: bool| {
        let mut entry = to_port(5432, 0);
        let action =
            json!({"gateway": "shared", "listenPort": LISTEN_PORT, "isAdmitted": is_admitted});
        (entry["scope"], entry["action"]) = ("service".into(), json!({"service": action}));
        entry
    };
    let mut plan = rig.plan().pod(Rig::UID, &rig.pod, []);
    plan.shared.push(service(false));
    rig.agent.apply(&plan);
    let socket = rig.pod.udp(([10, 96, 0, 7], 5432).into());
    let refusal = echo_datagram(&socket, 1, 10).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);

    rig.agent
        .apply(&plan.pod(Rig::UID, &rig.pod, [service(true)]));
    echo_datagram(&socket, 2, 10).unwrap();
}

#[test]
#[ignore = "makes 250 Pods"]
fn full_250_pods_under_1000_policies_take_under_50_mb() {
    let mut rig = Rig::started(1);
    let mut plan = rig.plan().pod(Rig::UID, &rig.pod, Rig::everything());
    let pods = Vec::from_iter((0..250).map(|_| Netns::create()));
    for (index, pod) in pods.iter().enumerate() {
        rig.node().veth(&format!("pod{index}"), pod, "eth0");
        // A hundred policies each, and no two Pods have the same.
        let policy = |number: usize| match number % 2 {
            0 => entry(format!("api{number}.partner.example"), number as u16 + 1),
            _ => entry(
                format!("198.18.{}.{}/32", number / 256, number % 256),
                number as u16 + 1,
            ),
        };
        let entries = Vec::from_iter((0..100).map(|offset| policy((4 * index + offset) % 1000)));
        plan = plan.pod(&format!("pod{index}"), pod, entries);
    }
    rig.agent.apply(&plan);

    assert_eq!(
        seen_as(&rig, &rig.pod, rig.target().at(80)),
        rig.group.addresses[0]
    );
    // The code and the API's objects must fit in as much again.
    let Footprint { heap, maps, .. } = Footprint::of(rig.agent.process().id());
    assert!(heap + maps < 50e6, "{heap} bytes of heap, {maps} of maps");
}
