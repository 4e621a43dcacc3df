//! The default capabilities are enough, and none is spare.

use std::io::ErrorKind;

use outfall_tests::{
    Conversation, TARGET_PORT,
    cluster::{Cluster, until_some},
};
use serde_json::{Value, json};

/// Forwards and resets a connection under `privileged`, and returns the container's context.
fn works_with(cluster: &Cluster, privileged: bool) -> Value {
    let _server = cluster.target.echo(TARGET_PORT);
    let mut values = cluster.values();
    values["privileged"] = json!(privileged);
    cluster.install(&values);
    let stream = cluster.client(0).connect(cluster.front());
    stream.echo(1, 100_000).unwrap();
    let proxies = cluster.proxies();
    for proxy in &proxies {
        for command in ["doctor", "flows --close --all"] {
            cluster.kubectl(&format!("exec {} -- outfall {command}", proxy.name));
        }
    }
    let end = stream.expect_end().unwrap_err();
    assert_eq!(end.kind(), ErrorKind::ConnectionReset);
    proxies[0].object["spec"]["containers"][0]["securityContext"].clone()
}

#[test]
#[ignore = "a long run"]
fn full_the_default_capabilities_work_and_each_is_missed_by_name() {
    let cluster = Cluster::shared();
    let context = works_with(&cluster, false);
    assert_eq!(context["capabilities"]["drop"], json!(["ALL"]));
    let defaults = context["capabilities"]["add"].as_array().unwrap();
    assert!(!defaults.is_empty());

    for dropped in defaults {
        let others: Vec<_> = defaults.iter().filter(|other| *other != dropped).collect();
        let name = format!("CAP_{}", dropped.as_str().unwrap());
        let earlier = cluster.exits();
        let mut values = cluster.values();
        values["capabilities"] = json!(others);
        cluster.upgrade(&values);

        let exit = until_some("a new Pod's proxy exits", || {
            let mut exits = cluster.exits().into_iter();
            exits.find(|exit| earlier.iter().all(|old| old.pod != exit.pod))
        });
        eprintln!("without {name}: {}", exit.message);
        assert_eq!(exit.code, 1);
        assert!(
            exit.message.contains(&format!("missing {name}")),
            "{exit:?}"
        );
        assert_eq!(exit.message.matches("CAP_").count(), 1, "{exit:?}");
    }
}

#[test]
#[ignore = "a long run"]
fn full_a_privileged_proxy_works() {
    assert_eq!(works_with(&Cluster::shared(), true)["privileged"], true);
}
