//! The lab itself.

use outfall_tests::{
    Conversation, Signal, TARGET_PORT,
    cluster::{BOX_IMAGE, Cluster},
    eventually,
};

#[test]
fn pods_reach_each_other_dns_and_the_target_and_nothing_leads_out() {
    let cluster = Cluster::shared();
    let server = cluster.target.echo(TARGET_PORT);
    for node in 0..2 {
        let stream = cluster.client(node).connect(cluster.target.at(TARGET_PORT));
        stream.echo(1, 100_000).unwrap();
    }
    let sources = server.peers().into_iter().map(|peer| peer.ip().to_string());
    assert_eq!(sources.collect::<Vec<_>>(), ["10.88.0.11", "10.88.0.12"]);

    let _neighbour = cluster.client(1).echo(TARGET_PORT);
    assert!(cluster.client(0).reaches(cluster.client(1).at(TARGET_PORT)));
    let lookup = "exec --namespace=default client-n2 -- nslookup -type=a kubernetes.default.svc.cluster.local";
    assert!(cluster.kubectl(lookup).contains("10.90.0.1"));
    assert_eq!(cluster.switch().ip("route show default"), "");
}

#[test]
fn a_pods_exit_code_message_and_log_outlive_it() {
    let cluster = Cluster::shared();
    let script = "trap 'echo leaving; printf bye >/dev/termination-log; exit 7' TERM; \
                  trap 'echo poked' USR1; echo here; sleep 600 & wait; wait";
    let mut run = cluster.command("kubectl");
    run.args([
        "run", "brief", "--image", BOX_IMAGE, "--", "sh", "-c", script,
    ]);
    cluster.run(run).success();
    let pod = cluster.pod("brief");
    eventually("the trap is set", || cluster.log(&pod, "brief") == "here\n");

    cluster.signal(&pod, "brief", Signal::SIGUSR1);
    eventually("the signal arrives", || {
        cluster.log(&pod, "brief") == "here\npoked\n"
    });

    cluster.kubectl("delete pod brief");

    let exit = cluster.await_exit(&pod, "brief");
    assert_eq!((exit.code, exit.message.as_str()), (7, "bye"));
    assert_eq!(cluster.log(&pod, "brief"), "here\npoked\nleaving\n");
}
