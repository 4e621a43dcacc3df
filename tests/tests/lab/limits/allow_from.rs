//! `allowFrom` admits the listed clients and refuses the rest.

use std::net::IpAddr;

use outfall_tests::traffic::echo_datagram;
use serde_json::json;

use super::*;

fn follows_the_list(ipv6: bool) {
    let lab = Lab::wired(Wiring {
        dual_stack: true,
        ..Wiring::default()
    });
    let server = lab.target.echo(TARGET_PORT);
    let of_family = |host: &Host| -> Vec<IpAddr> {
        let all = host.addresses().iter().copied();
        all.filter(|address| address.is_ipv6() == ipv6).collect()
    };
    let config = |allowed: serde_json::Value| {
        let target = of_family(&lab.target)[0];
        let echo = Service::new("echo", target)
            .tcp(LISTEN_PORT, TARGET_PORT)
            .udp(LISTEN_PORT, TARGET_PORT);
        let open = Service::new("open", target).tcp(LISTEN_PORT + 1, TARGET_PORT);
        Config::default()
            .service(echo.set("allowFrom", allowed))
            .service(open)
    };
    let [first, second] = of_family(&lab.client)[..] else {
        panic!("a client has two addresses of each family");
    };
    let proxy = lab.start_proxy(config(json!([first])));
    let front = SocketAddr::new(of_family(&proxy)[0], LISTEN_PORT);
    let edit = |allowed| {
        let reloads = || {
            proxy
                .metrics()
                .count("outfall_config_reloads_total", &[("result", "ok")])
        };
        let before = reloads();
        proxy.rewrite_config(config(allowed));
        eventually("the edit applies", || reloads() > before);
    };
    let datagram = |from: IpAddr| {
        let socket = lab.client.bind_udp((from, 0).into());
        socket.connect(front).unwrap();
        echo_datagram(&socket, 1, 100)
    };
    let admitted = |from: IpAddr| {
        datagram(from).unwrap();
        let stream = lab.client.connect_from((from, 0).into(), front).unwrap();
        stream.echo(1, 100).unwrap();
        stream
    };
    let refused = |from: IpAddr| {
        let before = (drops(&proxy, "echo", "not_allowed"), server.peers().len());
        assert_refused_at_once(&lab.client, (from, 0).into(), front);
        assert_eq!(
            datagram(from).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
        let after = (drops(&proxy, "echo", "not_allowed"), server.peers().len());
        assert_eq!(after, (before.0 + 2, before.1));
    };
    let (own_network, all_of_the_other_family) = if ipv6 {
        ("fd00:51::/32", "0.0.0.0/0")
    } else {
        ("10.81.0.0/16", "::/0")
    };

    let held = admitted(first);
    refused(second);

    edit(json!([second]));
    refused(first);
    admitted(second);

    edit(json!([all_of_the_other_family]));
    refused(second);

    edit(json!([own_network]));
    admitted(first);
    admitted(second);

    edit(json!([]));
    refused(first);
    refused(second);
    held.echo(2, 100).expect("an open flow outlives an edit");
    hold(&lab.client, (front.ip(), LISTEN_PORT + 1).into(), 1);
}

#[test]
fn only_listed_ipv4_clients_are_admitted_as_the_list_is_edited() {
    follows_the_list(false);
}

#[test]
fn only_listed_ipv6_clients_are_admitted_as_the_list_is_edited() {
    follows_the_list(true);
}

#[test]
fn with_refuse_after_a_client_gets_in_if_it_is_listed_meanwhile_and_else_is_refused() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let config = |allowed: &[IpAddr], patience: &str| {
        let echo = Service::new("echo", lab.target.address()).tcp(LISTEN_PORT, TARGET_PORT);
        Config::default().service(
            echo.set("allowFrom", json!(allowed))
                .set("refuseAfter", patience),
        )
    };
    let proxy = lab.start_proxy(config(&[], "1m"));
    let front = proxy.at(LISTEN_PORT);
    let [early, denied] = [0, 1].map(|n| lab.client.addresses()[n]);

    std::thread::scope(|scope| {
        let dialling = scope.spawn(|| lab.client.connect_from((early, 0).into(), front));
        eventually("its SYN is ignored", || {
            drops(&proxy, "echo", "deferred") > 0
        });
        proxy.rewrite_config(config(&[early], "500ms"));
        dialling.join().unwrap().unwrap().echo(1, 100).unwrap();
    });
    assert_eq!(drops(&proxy, "echo", "not_allowed"), 0);

    let refusal = lab
        .client
        .connect_from((denied, 0).into(), front)
        .unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    assert_eq!(drops(&proxy, "echo", "not_allowed"), 1);

    let shown = &proxy.get("/status").json()["services"][0];
    assert_eq!(shown["denials"], json!([{"client": denied}]));
    assert_eq!(shown["sources"], json!([proxy.address()]));
    let attempts = &shown["attempts"];
    assert_eq!([&attempts["settled"], &attempts["notAllowed"]], [1, 1]);
    let to_others = lab.client.http("GET", proxy.http_address(), "/status");
    let to_others = &to_others.json()["services"][0];
    assert_eq!(to_others["attempts"], *attempts);
    assert!(to_others["denials"].is_null() && to_others["sources"].is_null());
}
