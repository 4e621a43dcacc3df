//! Slow and many callers, and kubelet among them.

use std::io::{Read, Write};

use super::*;

/// More than the proxy keeps open.
const CROWD: usize = 300;

/// Connections that send `text` and then neither write nor read.
fn crowd(lab: &Lab, proxy: &Proxy, count: usize, text: &str) -> Vec<TcpStream> {
    let call = |_| {
        let mut stream = lab.client.connect(proxy.http_address());
        // It may have been closed already, to make room.
        let _ = stream.write_all(text.as_bytes());
        stream
    };
    (0..count).map(call).collect()
}

fn get(path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: proxy\r\n\r\n")
}

/// Probes from the node, with kubelet's default time limit.
#[track_caller]
fn assert_kubelet_is_served(lab: &Lab, proxy: &Proxy) {
    for path in ["/livez", "/healthz", "/servingz"] {
        let mut stream = lab.node().connect(proxy.http_address());
        let limit = Some(Duration::from_secs(1));
        stream.set_read_timeout(limit).unwrap();
        stream.write_all(get(path).as_bytes()).unwrap();
        let mut line = [0; 12];
        stream.read_exact(&mut line).expect("an answer in time");
        assert_eq!(&line, b"HTTP/1.1 200", "{path}");
    }
}

fn open_files(proxy: &Proxy) -> usize {
    let folder = format!("/proc/{}/fd", proxy.process().id());
    std::fs::read_dir(folder).unwrap().count()
}

#[test]
fn crowds_that_stall_or_wait_starve_neither_probes_nor_the_hook() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let [old, new] = lab.start_proxies(lab.config());
    let held = hold(&lab, &old);
    lab.balancer.route(&[&new]);
    let at_rest = open_files(&old);
    let hook = lab.node().call("GET", old.http_address(), "/preshutdown");

    for text in ["", "GET /healthz HTTP/1.1\r\nHos", &get("/preshutdown")] {
        let _crowd = crowd(&lab, &old, CROWD, text);
        assert_kubelet_is_served(&lab, &old);
        assert!(open_files(&old) < at_rest + 280, "{}", open_files(&old));
    }
    held.finish().unwrap();
    assert_eq!(report(hook.unwrap())["outcome"], "safe");
}

#[test]
fn two_hooks_on_loopback_outlast_a_crowd_with_an_address_for_each_connection() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let [old, new] = lab.start_proxies(lab.config());
    let held = hold(&lab, &old);
    lab.balancer.route(&[&new]);
    lab.client.ip("route add local 198.18.0.0/16 dev lo");
    let client = lab.client.address();
    lab.node()
        .ip(&format!("route add 198.18.0.0/16 via {client}"));
    let hooks = [(); 2].map(|()| old.begin("GET", "/preshutdown"));

    for text in ["", &get("/preshutdown")] {
        let call = |n: u16| {
            let from = ([198, 18, (n / 200) as u8, 1 + (n % 200) as u8], 0).into();
            let mut stream = lab.client.connect_from(from, old.http_address()).unwrap();
            // It may have been closed already, to make room.
            let _ = stream.write_all(text.as_bytes());
            stream
        };
        let _crowd = Vec::from_iter((0..600).map(call));
        assert_kubelet_is_served(&lab, &old);
    }

    held.finish().unwrap();
    for hook in hooks {
        assert_eq!(report(hook)["outcome"], "safe");
    }
}

#[test]
fn callers_that_never_read_large_answers_starve_nobody_else() {
    let lab = Lab::new();
    let service = |n: u16| lab.service(&format!("{n:0>120}")).tcp(11_000 + n, 1);
    let proxy = lab.start_proxy((0..400).map(service).fold(lab.config(), Config::service));
    let requests = ["/metrics", "/status"].map(|path| get(path).repeat(20));
    let _crowds = requests.map(|text| crowd(&lab, &proxy, 50, &text));

    throughout(LONG_ENOUGH, "the others are served", || {
        assert_kubelet_is_served(&lab, &proxy);
        let scrape = lab.node().http("GET", proxy.http_address(), "/metrics");
        scrape.status == 200 && proxy.get("/status").status == 200
    });
}

#[test]
fn a_proxy_out_of_file_descriptors_still_serves_kubelet() {
    let lab = Lab::new();
    let proxy = lab.start_proxy(lab.config());
    let (id, limit) = (proxy.process().id(), open_files(&proxy) + 20);
    proxy.exec(&format!("prlimit --pid {id} --nofile={limit}:"));

    let _crowd = crowd(&lab, &proxy, 60, "");
    eventually("it has run out", || proxy.log().contains("cannot accept"));
    assert_kubelet_is_served(&lab, &proxy);

    // With none to spare, while it looks at its hooks again.
    proxy.exec(&format!("prlimit --pid {id} --nofile=16:"));
    proxy.ip("link set eth0 mtu 1400");
    outfall_tests::throughout(
        Duration::from_secs(2),
        "it knows that it is attached",
        || !proxy.log().contains("cannot list"),
    );
}

#[test]
fn a_request_that_is_too_large_or_never_ends_is_turned_away() {
    let lab = Lab::new();
    let proxy = lab.start_proxy(lab.config());
    let [large, unfinished] = [get(&"/x".repeat(10_000)), "GET /livez HT".into()]
        .map(|text| crowd(&lab, &proxy, 1, &text).remove(0));

    let mut line = [0; 12];
    (&large).read_exact(&mut line).unwrap();
    assert_eq!(&line, b"HTTP/1.1 431");
    unfinished.expect_end().expect("it is closed in the end");
}
