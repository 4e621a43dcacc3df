//! A group rolls under requests, with a session and a watch open.

use std::{net::SocketAddr, time::Duration};

use outfall_tests::{
    Finished, Stats,
    api::{Requests, Wire},
    cluster::{CLUSTER_PATIENCE, Mode, Operator, Pod, until_some},
    throughout,
};

use super::{groups::*, *};

/// How long the node that the clients come by goes on routing to the first old Pod.
const LAG: Duration = Duration::from_secs(4);

struct Rolled {
    /// By HTTP/2 through `kubectl proxy`, on kept connections, and on new ones.
    requests: [Stats; 3],
    session: Finished,
    watch: Finished,
    outcomes: Vec<String>,
}

fn roll(drain: Value) -> Rolled {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let operator = Operator::install_with(&cluster, &values());
    let alice = enrol(&cluster);
    let mut group = spec(json!({"clientCASecret": "clients"}));
    (group["drain"], group["proxyClass"]) = (drain, "api".into());
    operator.apply("ProxyClass", "api", json!({}));
    operator.apply(GROUP, "api", group);
    let (caller, address) = caller(&cluster, "api", Some(&alice));
    let kubectl = kubeconfig(&cluster, AS_ALICE);
    kubectl.make_pod("box");
    cluster.pod("box");

    let script = "until test -e /tmp/end; do echo waiting; sleep 0.5; done; echo finished";
    let session = kubectl.spawn(&format!("exec box -- sh -c {script}"), "");
    let watch = kubectl.spawn("get pod box --watch", "");
    let relay = kubectl.spawn("proxy --port=0", "");
    let relayed: SocketAddr = until_some("all three run", || {
        let address = relay.stdout().split_whitespace().last()?.parse().ok();
        address.filter(|_| !session.stdout().is_empty() && !watch.stdout().is_empty())
    });
    let requests = |per_second, per_connection| Requests {
        user: "alice",
        per_second,
        per_connection,
    };
    let (switch, outside) = (cluster.switch().clone(), cluster.target.clone());
    let direct = move || caller.try_connect(&outside, address);
    let loads = [
        requests(40, u64::MAX).start(move || switch.try_connect(relayed).map(Wire::over)),
        requests(40, u64::MAX).start(direct.clone()),
        requests(20, 1).start(direct),
    ];

    let entry_node = (0..2)
        .map(|index| cluster.node(index))
        .find(|node| node.address() == address.ip())
        .unwrap();
    entry_node.stop_kube_proxy();
    operator.apply("ProxyClass", "api", json!({"labels": {"colour": "green"}}));
    let pods = || cluster.pods("outfall.dev/group=api");
    until("the roll begins", || {
        !cluster.exits().is_empty() || pods().iter().any(Pod::is_terminating)
    });
    std::thread::sleep(LAG);
    entry_node.resume_kube_proxy();
    until("only the session is left to wait for, or it is cut", || {
        let is_held = |pod: &Pod| {
            let log = cluster.log(pod, "proxy");
            log.contains("nothing is routed here") && log.contains("/pods/box/exec")
        };
        !session.is_running() || pods().iter().any(is_held)
    });
    if session.is_running() {
        throughout(LAG, "the session goes on", || session.is_running());
    }
    cluster.kubectl("exec box -- touch /tmp/end");
    let exits = operator.await_green("api").into_iter();
    let rolled = Rolled {
        requests: loads.map(|load| load.stop()),
        session: session.wait_for(CLUSTER_PATIENCE),
        watch: watch.wait_for(CLUSTER_PATIENCE),
        outcomes: exits
            .inspect(|exit| println!("{}", exit.message))
            .map(|exit| exit.outcome())
            .collect(),
    };
    println!("{:?}", rolled.requests);
    rolled
}

#[test]
#[ignore = "a long run"]
fn full_a_roll_fails_no_request_and_lets_a_session_finish() {
    let rolled = roll(json!({}));
    assert!(
        rolled
            .requests
            .iter()
            .all(|load| load.lost == 0 && load.completed > 200)
    );
    assert!(rolled.session.success().ends_with("finished\n"));
    assert_eq!(
        (rolled.watch.status.code(), &*rolled.watch.stderr),
        (Some(0), "")
    );
    assert_eq!(rolled.outcomes, ["safe"; 2]);
}

#[test]
#[ignore = "a control"]
fn full_a_roll_with_no_time_to_drain_fails_requests_and_cuts_the_session() {
    let rolled = roll(json!({"deadline": "1ms"}));
    assert!(rolled.requests.iter().any(|load| load.lost > 0));
    assert!(!rolled.session.stdout.contains("finished"));
}
