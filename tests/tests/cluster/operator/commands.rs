//! `outfall wait group` and `outfall status --group`.

use outfall_tests::{
    Finished, Signal,
    cluster::{Cluster, Mode},
    proxy::binary,
};
use serde_json::json;

use super::serving;

fn outfall(cluster: &Cluster, line: &str) -> Finished {
    let mut command = cluster.command(binary());
    command.args(line.split(' '));
    cluster.run(command)
}

#[track_caller]
fn failure(cluster: &Cluster, line: &str) -> String {
    let finished = outfall(cluster, line);
    assert_eq!(finished.status.code(), Some(1), "{}", finished.stdout);
    finished.stderr
}

#[test]
#[ignore = "a long run"]
fn full_wait_and_status_tell_of_every_replica() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let (operator, _) = serving(&cluster);
    outfall(&cluster, "wait group main").success();
    let from_a_pod = "exec deployment/outfall-operator -- outfall status --group main";
    let table = cluster.kubectl(from_a_pod);
    assert_eq!(table.matches("current").count(), 2, "{table}");
    assert!(table.contains("default/echo  2/2"), "{table}");
    assert!(failure(&cluster, "status --group mian").contains("there is no ProxyGroup mian"));

    // The replicas have all of the ConfigMap, but that lacks an edit.
    operator.stop();
    let mut spec = operator.echo_spec("main");
    spec["ports"] = json!([{"port": 1}, {"port": 2}, {"port": 3}]);
    operator.apply("EgressService", "default/echo", spec);
    let said = failure(&cluster, "wait group main --timeout=3s");
    assert!(
        said.contains("has not seen EgressService default/echo"),
        "{said}"
    );
    operator.start();
    outfall(&cluster, "wait group main").success();
    let report = outfall(&cluster, "status --group main --json").json();
    for replica in [0, 1].map(|index| &report["replicas"][index]["status"]) {
        let ports = replica["services"][0]["ports"].as_array().unwrap();
        assert!(ports.len() >= 3, "{report}");
    }

    // All at once, before the liveness probe ends the hang.
    let hung = &operator.proxies("main")[0];
    cluster.signal(hung, "proxy", Signal::SIGSTOP);
    let [table, report, wait] = std::thread::scope(|scope| {
        let cluster = &cluster;
        let lines = [
            "status --group main",
            "status --group main --json --via=pod",
            "wait group main --timeout=5s --request-timeout=2s",
        ];
        let runs = lines.map(|line| scope.spawn(move || outfall(cluster, line)));
        runs.map(|run| run.join().unwrap())
    });
    let (table, report) = (table.success(), report.json());
    eprintln!("{table}\n{}", wait.stderr);
    assert!(table.contains("unreachable") && table.contains("default/echo  1/2"));
    assert_eq!(report["replicas"][0]["error"], "no answer within 3s");
    assert_eq!(report["replicas"][1]["status"]["ready"], true);
    assert_eq!(wait.status.code(), Some(1));
    assert!(wait.stderr.contains(&format!("Pod {}", hung.name)));
}
