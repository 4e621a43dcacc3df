//! The client commands against a live proxy.

use super::*;

#[test]
fn status_shows_services_counts_and_the_hash() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(lab.config());
    let _held = hold(&lab, &proxy);

    let status = proxy.cli(&["status", "--json"]).json();
    assert_eq!(status["services"][0]["active"]["tcp"], 1);
    assert_eq!(status["config"]["hash"].as_str().unwrap().len(), 64);
    let target = lab.target.address().to_string();
    let text = proxy.cli(&["status"]).success();
    assert!(text.contains("echo") && text.contains(&target), "{text}");

    // By its Pod's address the proxy is asked as anyone would ask it.
    let address = proxy.http_address().to_string();
    for command in ["status", "flows"] {
        let text = proxy.cli(&[command, "--address", &address]).success();
        assert!(text.contains("echo") && !text.contains(&target), "{text}");
    }
    let refused = proxy.cli(&["drain", "--address", &address]);
    assert_eq!(refused.status.code(), Some(1));
    assert!(refused.stderr.contains("loopback"), "{refused:?}");
}

#[test]
fn flows_lists_and_closes_just_what_its_filters_pick() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let second = lab.service("a&b").tcp(11_000, TARGET_PORT);
    let proxy = lab.start_proxy(lab.config().service(second));
    let other_client = lab.add_client();
    let kept = hold(&lab, &proxy);
    let by_service = lab.client.connect(proxy.at(11_000));
    let by_client = other_client.connect(proxy.at(LISTEN_PORT));
    let flows = |flags: &[&str]| proxy.cli(&[&["flows", "--json"], flags].concat()).json();

    let limited = flows(&["--limit", "2"]);
    assert_eq!(limited["flows"].as_array().unwrap().len(), 2);
    assert_eq!(limited["total"], 3);

    let network = format!("{}/24", other_client.address());
    for (filter, stream) in [
        (["--service", "a&b"], &by_service),
        (["--client", &network], &by_client),
    ] {
        let client = stream.local_addr().unwrap().to_string();
        assert_eq!(flows(&filter)["flows"][0]["client"], client);
        assert_eq!(flows(&[filter[0], filter[1], "--close"])["total"], 1);
        eventually("it is reset", || was_reset(stream));
    }
    kept.echo(2, 100).unwrap();
    assert_eq!(flows(&[])["total"], 1);
}

#[test]
fn drain_shows_what_it_waits_for_and_can_be_rehearsed_and_cancelled() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let [old, new] = lab.start_proxies(lab.config());
    lab.balancer.route(&[&new]);
    let rehearsal = old.cli(&["drain", "--dry-run", "--json"]).json();
    assert_eq!(rehearsal["outcome"], "safe");
    assert_eq!(old.get("/readyz").status, 200);

    let held = hold(&lab, &old);
    let waiting = || {
        let drain = old.spawn_cli(&["drain"]);
        eventually("it says why", || {
            drain.stderr().contains("echo: connections")
        });
        drain
    };
    let cancelled = waiting();
    old.cli(&["drain", "--cancel"]).success();
    assert_eq!(cancelled.wait().status.code(), Some(1));

    let outlived = waiting();
    old.signal(Signal::SIGTERM);
    held.finish().unwrap();
    assert!(outlived.wait().success().starts_with("safe"));
    assert!(old.wait_for_exit().success());
}
