//! Beside a filter that ends the chain, Outfall works, or is not ready and says why.
//!
//! Scenarios that need TCX have it in their names.

use outfall_tests::{raw::Foreign, *};

#[derive(Clone, Copy, PartialEq)]
enum Filter {
    Tcx,
    Clsact { priority: u16 },
    U32 { priority: u16 },
}

#[derive(Clone, Copy, PartialEq)]
enum Comes {
    Before,
    After,
}

impl Filter {
    fn attach(self, host: &Host) {
        host.exec("tc qdisc replace dev eth0 clsact");
        match self {
            Self::Tcx => Foreign::accepting().attach_by_tcx(host),
            Self::Clsact { priority } => Foreign::accepting().attach_by_clsact(host, priority),
            Self::U32 { priority } => drop(host.exec(&format!(
                "tc filter add dev eth0 ingress pref {priority} protocol all \
                 u32 match u32 0 0 classid 1:1"
            ))),
        }
        // Nothing reaches the stack now, unless the filter above ends the chain.
        Foreign::dropping().attach_by_clsact(host, 100);
    }
}

fn is_ready(proxy: &Proxy) -> bool {
    proxy
        .try_get("/readyz")
        .is_some_and(|answer| answer.status == 200)
}

fn forwards(lab: &Lab, proxy: &Proxy) -> bool {
    let stream = lab.client.try_connect(proxy.at(LISTEN_PORT));
    stream.and_then(|stream| stream.echo(1, 10_000)).is_ok()
}

fn works_beside(filter: Filter, comes: Comes) {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let mut proxy = lab.add_proxy();
    if comes == Comes::Before {
        filter.attach(&proxy);
    }
    proxy.start(lab.config());
    let held = lab.client.connect(proxy.at(LISTEN_PORT));
    held.echo(1, 100).unwrap();
    if comes == Comes::After {
        filter.attach(&proxy);
    }

    eventually("the proxy forwards", || forwards(&lab, &proxy));
    eventually("the proxy is ready", || is_ready(&proxy));
    held.echo(2, 100_000).unwrap();
    traffic::echo_datagram(&lab.client.udp(proxy.at(LISTEN_PORT)), 3, 100).unwrap();

    // Once Outfall is gone, only the foreign filter lets this refusal be made.
    proxy.kill();
    proxy.cli(&["cleanup"]).success();
    let refusal = lab.client.try_connect(proxy.at(LISTEN_PORT)).unwrap_err();
    assert_eq!(refusal.kind(), std::io::ErrorKind::ConnectionRefused);
    assert_eq!(
        proxy
            .tc_attachments("eth0")
            .iter()
            .any(|line| line.contains("TCX")),
        filter == Filter::Tcx
    );
}

#[test]
fn it_works_beside_an_earlier_tcx_program() {
    works_beside(Filter::Tcx, Comes::Before);
}

#[test]
fn it_moves_ahead_of_a_later_tcx_program() {
    works_beside(Filter::Tcx, Comes::After);
}

#[test]
fn it_works_beside_an_earlier_clsact_program() {
    works_beside(Filter::Clsact { priority: 1 }, Comes::Before);
}

#[test]
fn it_stays_or_moves_ahead_of_a_later_clsact_program() {
    works_beside(Filter::Clsact { priority: 1 }, Comes::After);
}

#[test]
fn it_works_beside_an_earlier_u32_filter() {
    works_beside(Filter::U32 { priority: 2 }, Comes::Before);
}

#[test]
fn it_works_beside_a_later_u32_filter() {
    works_beside(Filter::U32 { priority: 2 }, Comes::After);
}

/// On a clsact qdisc a priority holds filters of one kind, and none comes before 1.
#[test]
fn behind_a_u32_filter_of_the_first_priority_it_works_or_names_the_filter() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let mut proxy = lab.add_proxy();
    Filter::U32 { priority: 1 }.attach(&proxy);

    proxy.launch(lab.config());

    let answer = eventually_some("the proxy is ready, or names the filter", || {
        let answer = proxy.try_get("/readyz?verbose")?;
        (answer.status == 200 || answer.body.contains("u32")).then_some(answer)
    });
    assert_eq!(forwards(&lab, &proxy), answer.status == 200, "{answer:?}");

    for priority in [100, 1] {
        proxy.exec(&format!("tc filter del dev eth0 ingress pref {priority}"));
    }
    eventually("the proxy is ready", || is_ready(&proxy));
    assert!(forwards(&lab, &proxy));
}

#[test]
fn a_tcx_program_ahead_stops_forwarding_until_the_proxy_acts() {
    let lab = Lab::new();
    let _server = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(lab.config());

    raw::freeze(&proxy);
    Filter::Tcx.attach(&proxy);
    assert!(!forwards(&lab, &proxy));

    proxy.signal(Signal::SIGCONT);
    eventually("the proxy forwards", || forwards(&lab, &proxy));
}
