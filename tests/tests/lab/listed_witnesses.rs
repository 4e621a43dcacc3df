//! Drains that ask the witnesses of `drain.witnesses`. The client stands for another node, whose
//! rules can lag behind those that the proxies' own probes meet.

use std::time::Duration;

use outfall_tests::{proxy::binary, *};
use serde_json::{Value, json};

const WITNESS_PORT: u16 = 9003;
/// Longer than the lab's `giveUpAfter`: a drain that were free to end or give up would have.
const LONG_ENOUGH: Duration = Duration::from_secs(4);

fn start_witness(host: &Host, name: &str, config_of: &Proxy) -> Process {
    let mut command = host.command(binary());
    command
        .env_clear()
        .args(["witness", "--node-name", name, "--config"]);
    command.arg(config_of.config_path());
    let witness = Process::spawn(command);
    eventually("the witness listens", || {
        config_of.try_connect(host.at(WITNESS_PORT)).is_ok()
    });
    witness
}

fn listing(config: Config, hosts: &[&Host]) -> Config {
    let urls = hosts
        .iter()
        .map(|host| format!("http://{}", host.at(WITNESS_PORT)));
    config.set("drain.witnesses", Vec::from_iter(urls))
}

fn twenty_connections(lab: &Lab) -> Stats {
    Load {
        count: 20,
        ..Load::to(lab.front())
    }
    .run(&lab.client)
}

/// Two proxies, of which the client's node knows only the old one and theirs only the new one.
fn with_a_lagging_client(lab: &Lab, config: Config) -> [Proxy; 2] {
    let [old, new] = lab.start_proxies(config);
    lab.balancer.route(&[&new]);
    lab.balancer.route_for(Scope::Clients, &[&old]);
    [old, new]
}

fn drain(proxy: &Proxy) -> Value {
    proxy.request("POST", "/drain?wait").json()
}

#[test]
fn a_lagging_node_holds_the_drain_by_name_and_loses_no_connection() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let prompt = lab.add_proxy();
    let config = listing(lab.config(), &[&lab.client, &prompt]);
    let [old, new] = with_a_lagging_client(&lab, config);
    let _witnesses = [
        start_witness(&lab.client, "slow", &new),
        start_witness(&prompt, "prompt", &new),
    ];

    let hook = old.begin("POST", "/drain?wait");
    eventually_eq("only the slow node is awaited", json!(["slow"]), || {
        old.status()["drain"]["progress"]["nodes"]["awaited"]["names"].clone()
    });
    throughout(LONG_ENOUGH, "it holds", || !hook.is_answered());
    assert_eq!(old.metric("outfall_drain_nodes_awaited", &[]), Some(1.0));
    let status = old.cli(&["status"]).success();
    assert!(
        status.contains("echo on node slow (IPv4): routed: "),
        "{status}"
    );
    assert_eq!(twenty_connections(&lab).completed, 20);

    lab.balancer.route(&[&new]);
    let report = hook.response().json();
    assert_eq!(report["outcome"], "safe", "{report}");
    assert_eq!(
        report["nodes"]["confirmed"]["names"],
        json!(["slow", "prompt"])
    );
    assert_eq!(old.metric("outfall_drain_nodes_awaited", &[]), Some(0.0));
    old.signal(Signal::SIGTERM);
    old.wait_for_exit();
    assert_eq!(twenty_connections(&lab).completed, 20);
}

#[test]
fn with_no_witness_the_lagging_node_loses_its_connections() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let [old, _new] = with_a_lagging_client(&lab, lab.config());
    let report = drain(&old);
    assert_eq!(report["outcome"], "safe", "{report}");
    assert_eq!(report["nodes"]["confirmed"]["count"], 0);
    old.signal(Signal::SIGTERM);
    old.wait_for_exit();
    let stats = twenty_connections(&lab);
    assert!(stats.completed == 0 && stats.lost > 0, "{stats:?}");
}

#[test]
fn witnesses_spare_the_quiet_period() {
    let lab = Lab::new();
    let config = listing(lab.config(), &[&lab.client]).set("drain.quietPeriod", "1h");
    let [old, new] = lab.start_proxies(config);
    let _witness = start_witness(&lab.client, "prompt", &new);
    lab.balancer.route(&[&new]);
    assert_eq!(drain(&old)["outcome"], "safe");
}

#[test]
fn a_node_that_stays_stuck_ends_the_drain_at_its_deadline() {
    let lab = Lab::new();
    let config = listing(lab.config(), &[&lab.client]).set("drain.deadline", "5s");
    let [old, new] = with_a_lagging_client(&lab, config);
    let _witness = start_witness(&lab.client, "slow", &new);
    let report = drain(&old);
    assert_eq!(report["outcome"], "deadline", "{report}");
    let open = &report["open"][0];
    assert_eq!(
        [&open["node"], &open["reason"]],
        ["slow", "routed"],
        "{report}"
    );
}

#[test]
fn a_witness_that_does_not_answer_ends_the_drain_idle() {
    let lab = Lab::new();
    let [old, _new] = with_a_lagging_client(&lab, listing(lab.config(), &[&lab.client]));
    let report = drain(&old);
    assert_eq!(report["outcome"], "idle", "{report}");
    let (open, address) = (&report["open"][0], lab.client.at(WITNESS_PORT).to_string());
    assert_eq!(
        [&open["node"], &open["reason"]],
        [&*address, "unknown"],
        "{report}"
    );
}
