//! Many Services at once.

use std::{collections::BTreeSet, fs, ops::Range, thread, time::Duration};

use outfall_tests::{Process, Signal, cluster::CLUSTER_PATIENCE, within};

use super::*;

/// Starts to make a Service with one port for each number.
fn create(cluster: &Cluster, operator: &Operator, numbers: Range<usize>) -> Process {
    let spec = spec(operator, json!({"ports": [{"port": TARGET_PORT}]}));
    let items: Vec<_> = numbers
        .map(|n| resource(KIND, &format!("default/s{n}"), spec.clone()))
        .collect();
    let mut kubectl = cluster.command("kubectl");
    kubectl.args(["create", "--validate=false", "--filename=-"]);
    Process::spawn_with_input(
        kubectl,
        &json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string(),
    )
}

fn resources(cluster: &Cluster) -> Vec<Value> {
    let mut list = cluster
        .api("/apis/outfall.dev/v1alpha1/egressservices")
        .unwrap();
    serde_json::from_value(list["items"].take()).unwrap()
}

fn await_all_ready(cluster: &Cluster, count: usize) {
    let is_ready = |resource: &&Value| resource["status"]["conditions"][0]["status"] == "True";
    within(Duration::from_secs(900), "all are ready", || {
        // A list of them all is costly, and would slow what it measures.
        thread::sleep(Duration::from_millis(3 * count as u64));
        (resources(cluster).iter().filter(is_ready).count() == count).then_some(())
    });
}

#[test]
#[ignore = "a full run"]
fn full_serial_two_hundred_converge_with_the_leader_killed_midway_and_then_nothing_is_written() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let _server = cluster.target.echo(TARGET_PORT);
    let operator = Operator::install(&cluster);
    add_group(&operator, GROUP, 2);
    let (leader, began) = (operator.leader(), Instant::now());
    let kubectl = create(&cluster, &operator, 0..200);
    until("it is under way", || cluster_services(&cluster).len() >= 20);
    cluster.signal(&leader, "operator", Signal::SIGKILL);
    let (made, given) = (cluster_services(&cluster).len(), port_record(&cluster));
    let ready = resources(&cluster)
        .iter()
        .filter(|resource| resource["status"]["conditions"][0]["status"] == "True")
        .count();
    assert!(ready < 200, "the leader was killed too late");
    kubectl.wait_for(CLUSTER_PATIENCE).success();
    await_all_ready(&cluster, 200);
    println!(
        "killed at {made} ClusterIP Services and {ready} ready; all ready after {:?}",
        began.elapsed()
    );

    let record = port_record(&cluster);
    assert!(
        given.lines().all(|line| record.contains(line)),
        "a port has moved"
    );
    let resources = resources(&cluster);
    let ports: BTreeSet<_> = resources
        .iter()
        .filter_map(|resource| resource["status"]["ports"][0]["listenPort"].as_u64())
        .collect();
    assert_eq!(ports.len(), 200);
    for n in 0..200 {
        let front = operator.front(&format!("default/s{n}"), TARGET_PORT);
        cluster.client(n % 2).connect(front).echo(1, 100).unwrap();
    }

    operator.assert_at_rest(Duration::from_secs(60));
}

/// A size from `/proc` of the only `outfall` in a Pod's network namespace, in MiB.
fn memory(pod: &Pod, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", pod.process("outfall"))).unwrap();
    let size = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1));
    size.unwrap().parse::<u64>().unwrap() / 1024
}

#[test]
#[ignore = "a full run"]
fn full_serial_benchmark_of_a_hundred_and_a_thousand_services() {
    for count in [100, 1000] {
        let cluster = Cluster::exclusive(Mode::Nftables);
        let _server = cluster.target.echo(TARGET_PORT);
        let operator = Operator::install(&cluster);
        add_group(&operator, GROUP, 2);
        let leader = operator.leader();
        let (before, began) = (memory(&leader, "VmRSS"), Instant::now());
        create(&cluster, &operator, 0..count)
            .wait_for(CLUSTER_PATIENCE)
            .success();
        let created = began.elapsed();
        await_all_ready(&cluster, count);
        println!(
            "{count} Services: created in {created:.1?}, all ready in {:.1?}, {} writes; memory {before} MiB before, {} MiB at its peak",
            began.elapsed(),
            operator.writes(&leader),
            memory(&leader, "VmHWM"),
        );
        assert_carries(
            &cluster,
            operator.front(&format!("default/s{}", count - 1), TARGET_PORT),
        );
    }
}
