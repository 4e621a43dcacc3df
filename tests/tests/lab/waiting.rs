//! `outfall wait` with real proxies, and with addresses that are not loopback.

use std::fs;

use outfall_tests::{proxy::binary, *};

#[test]
fn wait_config_ends_when_every_proxy_has_applied_the_file() {
    let lab = Lab::new();
    let [first, second] = lab.start_proxies(lab.config());
    let edited = lab.config().set("drain.deadline", "77s");
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, edited.to_string()).unwrap();
    let (path, other) = (file.path().to_str().unwrap(), second.http_address());

    let mut command = lab.client.command(binary());
    command.env_clear().args(["wait", "config", path]);
    command.args([&first, &second].map(|proxy| format!("--address={}", proxy.http_address())));
    let both = Process::spawn(command);
    first.rewrite_config(&edited);
    // With no address it asks the proxy in its own Pod.
    first.cli(&["wait", "config", path]).success();

    second.rewrite_config("version: v1\nservics: []");
    eventually("it says why the second is behind", || {
        let log = both.stderr();
        let mut lines = log.lines().filter(|line| line.contains(&other.to_string()));
        lines.any(|line| line.contains("it refused an edit"))
    });
    assert!(both.is_running());
    second.rewrite_config(&edited);
    both.wait().success();
}

#[test]
fn wait_goes_round_the_proxy_for_a_network_in_no_proxy_and_a_drain_always_does() {
    let lab = Lab::new();
    // Nothing listens there, so whatever uses the proxy fails.
    let dead_end = lab.target.at(3128).to_string();
    let launch = || Launch::new(lab.config()).env("HTTP_PROXY", &dead_end);
    let [old, new] = [launch(), launch()].map(|launch| lab.start_proxy(launch));
    let wait = |no_proxy: String| {
        let mut command = lab.client.command(binary());
        command
            .env_clear()
            .env("HTTP_PROXY", &dead_end)
            .env("NO_PROXY", no_proxy);
        command.args(["wait", &format!("http://{}/readyz", new.http_address())]);
        Process::spawn(command)
    };
    wait(format!("a.test,{}/24", new.address()))
        .wait()
        .success();
    let proxied = wait("203.0.113.0/24".into());
    eventually("it names the proxy", || {
        (proxied.stderr()).contains(&format!("the proxy {dead_end}: Connection refused"))
    });

    lab.balancer.route(&[&new]);
    assert_eq!(old.cli(&["drain", "--json"]).json()["outcome"], "safe");
}
