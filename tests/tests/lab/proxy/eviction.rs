//! Stops whose grace period the proxy is not told, played in kubelet's order: the hook until it
//! returns or the period is over, SIGTERM, and 2 s later SIGKILL.

use std::{thread, time::Instant};

use outfall_tests::bench::drain::ApiServer;
use serde_json::json;

use super::*;

/// What kubelet leaves between SIGTERM and SIGKILL, whatever the grace period.
const LEAST_NOTICE: Duration = Duration::from_secs(2);

/// A proxy's Pod on a healthy node, with the default deadline and one idle connection.
pub struct Fixture {
    pub proxy: Proxy,
    api: ApiServer,
    ends: [TcpStream; 2],
    pub lab: Lab,
}

impl Fixture {
    pub fn new(flags: &[&str]) -> Self {
        let lab = Lab::new();
        let api = ApiServer::start(&lab.target, |_| {});
        api.store.put("pods", pod());
        api.store.put("nodes", node("True", "False"));
        let config = super::resets::roomy(&lab).set("drain.deadline", "5m");
        let launch = api.introduce(Launch::new(config).flags(flags));
        let [proxy] = lab.start_proxies(launch.env("POD_NAME", "proxy").env("NODE_NAME", "n1"));
        let target = lab.target.listen(TARGET_PORT);
        let ends = [lab.client.connect(lab.front()), target.accept().0];
        Self {
            proxy,
            api,
            ends,
            lab,
        }
    }

    pub fn set_node(&self, ready: &str, memory_pressure: &str) {
        self.api.store.put("nodes", node(ready, memory_pressure));
        self.await_log("the node has changed");
    }

    pub fn delete_pod(&self, grace_seconds: u32) {
        let mut pod = pod();
        // No more than the grace period counts, however late this is.
        pod["metadata"]["deletionTimestamp"] = json!("2999-01-01T00:00:00Z");
        pod["metadata"]["deletionGracePeriodSeconds"] = json!(grace_seconds);
        self.api.store.put("pods", pod);
        self.await_log("the Pod is deleted");
    }

    fn await_log(&self, text: &str) {
        eventually(text, || self.proxy.log().contains(text));
    }

    /// kubelet's `httpGet` hook, or a workload that poses as it.
    fn call_from_afar(&self) -> Call {
        let to = self.proxy.at(HTTP_PORT);
        let call = self.lab.client.call("GET", to, "/preshutdown?hook");
        eventually("the call waits", || {
            !self.proxy.status()["drain"]["dryRun"].is_null()
        });
        call.expect("call the hook")
    }

    /// Ends the container and then the Pod's network. Returns which ends have had a RST.
    fn stop(&self) -> [bool; 2] {
        self.proxy.signal(Signal::SIGTERM);
        kill_at(&self.proxy, Instant::now() + stretched(LEAST_NOTICE));
        self.ends.each_ref().map(was_reset)
    }
}

/// Waits for the exit until `time`, and then takes the Pod away.
pub fn kill_at(proxy: &Proxy, time: Instant) {
    while proxy.is_running() && Instant::now() < time {
        thread::sleep(Duration::from_millis(10));
    }
    if proxy.is_running() {
        proxy.kill();
    }
    proxy.unplug();
}

fn pod() -> Value {
    json!({
        "metadata": {"name": "proxy", "uid": "1"},
        "spec": {"nodeName": "n1", "restartPolicy": "Always"},
    })
}

fn node(ready: &str, memory_pressure: &str) -> Value {
    json!({
        "metadata": {"name": "n1"},
        "status": {"conditions": [
            {"type": "Ready", "status": ready},
            {"type": "MemoryPressure", "status": memory_pressure},
        ]},
    })
}

#[test]
fn with_no_api_a_sigterm_that_finds_the_hook_waiting_resets_both_ends() {
    let lab = Lab::new();
    let target = lab.target.listen(TARGET_PORT);
    let [proxy] = lab.start_proxies(lab.config());
    let ends = [lab.client.connect(lab.front()), target.accept().0];
    let _hook = proxy.spawn_cli(&["drain", "--hook"]);
    eventually("the drain has begun", || proxy.get("/readyz").status == 503);

    proxy.signal(Signal::SIGTERM);
    kill_at(&proxy, Instant::now() + stretched(LEAST_NOTICE));

    assert_eq!(ends.each_ref().map(was_reset), [true, true]);
}

/// A hard eviction gives the hook 1 s, and the node may report its pressure 10 s later.
#[test]
fn an_eviction_of_which_the_api_shows_nothing_resets_both_ends() {
    let fixture = Fixture::new(&[]);
    let _hook = fixture.proxy.begin("POST", "/drain?hook");
    thread::sleep(Duration::from_secs(1));
    assert_eq!(fixture.stop(), [true, true]);
}

#[test]
fn a_restart_whose_hook_has_returned_resets_nothing() {
    let fixture = Fixture::new(&[]);
    let hook = fixture.proxy.begin("POST", "/drain?hook");
    assert_eq!(report(hook)["outcome"], "handover");
    assert_eq!(fixture.stop(), [false, false]);
}

#[test]
fn a_sigterm_with_no_hook_resets_both_ends_on_a_node_that_shuts_down_or_evicts() {
    for (ready, memory_pressure) in [("False", "False"), ("True", "True")] {
        let fixture = Fixture::new(&[]);
        fixture.api.store.put("nodes", node(ready, memory_pressure));
        throughout(LONG_ENOUGH, "the node's state alone ends nothing", || {
            fixture.proxy.active("echo") == 1
        });
        assert_eq!(fixture.stop(), [true, true], "ready: {ready}");
    }
}

#[test]
fn an_http_hook_that_runs_out_of_time_resets_both_ends() {
    let fixture = Fixture::new(&[]);
    fixture.api.store.remove("nodes", "n1");
    let _hook = fixture.call_from_afar();
    assert_eq!(fixture.stop(), [true, true]);
}

#[test]
fn a_workload_that_poses_as_the_hook_does_not_shorten_a_deleted_pods_drain() {
    let fixture = Fixture::new(&[]);
    fixture.api.store.remove("nodes", "n1");
    let _workload = fixture.call_from_afar();
    fixture.delete_pod(300);
    assert_eq!(fixture.stop(), [false, false]);
}

#[test]
fn keep_dataplane_resets_both_ends_only_if_the_network_goes_with_the_pod() {
    let restarted = Fixture::new(&["--keep-dataplane"]);
    assert_eq!(restarted.stop(), [false, false]);

    let deleted = Fixture::new(&["--keep-dataplane"]);
    deleted.delete_pod(300);
    assert_eq!(deleted.stop(), [true, true]);
}
