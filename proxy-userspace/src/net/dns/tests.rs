use std::{cell::RefCell, future::ready, net::IpAddr, time::Duration};

use futures_util::FutureExt;
use hickory_resolver::proto::rr::Name;

use super::{
    Found, Purpose, Resolver, Unresolved,
    conf::Conf,
    names::History,
    search::{SEARCH_EVERY, candidates, search},
    server::Reply,
};

const TTL: Duration = Duration::from_secs(30);

fn name(text: &str) -> Name {
    Name::from_ascii(text).unwrap()
}

/// `.` is NXDOMAIN, `-` an empty answer, `!` SERVFAIL, `?` silence, and a digit an address.
fn reply(sign: char, prefix: &str) -> Reply {
    match sign {
        '.' | '-' => Reply::Denied {
            exists: sign == '-',
            ttl: Some(TTL),
        },
        '!' => Reply::Error("error".into()),
        '?' => Reply::Silence("silence".into()),
        _ => Reply::Addresses(vec![format!("{prefix}{sign}").parse().unwrap()], TTL),
    }
}

/// Searches a list that has a pair of signs, for A and AAAA, for each candidate. Gives the
/// result, and how many candidates were asked for.
fn walk(zone: &str, last: Option<&Found>) -> (Result<Found, Unresolved>, usize) {
    let pairs: Vec<Vec<char>> = zone.split(' ').map(|pair| pair.chars().collect()).collect();
    let names: Vec<_> = (0..pairs.len())
        .map(|n| name(&format!("db.d{n}.")))
        .collect();
    let asked = RefCell::new(0);
    let ask = |name| {
        *asked.borrow_mut() += 1;
        let pair = &pairs[names
            .iter()
            .position(|candidate| *candidate == name)
            .unwrap()];
        ready([reply(pair[0], "192.0.2."), reply(pair[1], "2001:db8::")])
    };
    (
        search(&name("db"), &names, last, ask)
            .now_or_never()
            .unwrap(),
        asked.take(),
    )
}

fn outcome(zone: &str, last: Option<&Found>) -> String {
    match walk(zone, last).0 {
        Ok(found) => (found.addresses.iter())
            .filter_map(|address| address.to_string().pop())
            .collect(),
        Err(Unresolved::Denied { exists: true, .. }) => "empty".into(),
        Err(Unresolved::Denied { exists: false, .. }) => "gone".into(),
        Err(_) => "failed".into(),
    }
}

#[test]
fn ndots_decides_whether_the_search_list_comes_first() {
    let order = |text, ndots| {
        let conf = format!("search ns.svc svc .\noptions ndots:{ndots}");
        let names = candidates(&name(text), &Conf::new(conf.as_bytes()));
        Vec::from_iter(names.iter().map(Name::to_string)).join(" ")
    };
    assert_eq!(order("a.b", 2), "a.b.ns.svc. a.b.svc. a.b.");
    assert_eq!(order("a.b", 1), "a.b. a.b.ns.svc. a.b.svc.");
    assert_eq!(order("a.b.", 5), "a.b.");
}

#[test]
fn a_first_search_passes_over_denials_and_broken_domains() {
    for (zone, expected) in [
        (".. -- 12 34", "12"),
        ("!! 1-", "1"),
        (".? 1?", "1"),
        ("1. 2-", "1"),
        (".. ..", "gone"),
        (".. --", "empty"),
        ("!! ..", "failed"),
        ("?. ..", "failed"),
        ("?? 1-", "failed"),
    ] {
        assert_eq!(outcome(zone, None), expected, "{zone}");
    }
}

#[test]
fn only_a_denial_of_the_name_in_use_takes_its_addresses_away() {
    let recent = walk(".. 12 ..", None).0.unwrap();
    let searched = recent.searched - SEARCH_EVERY;
    let old = Found {
        searched,
        ..recent.clone()
    };
    for (zone, expected) in [
        (".. !! ..", "failed"),
        (".. !! 9-", "failed"),
        ("?? ?? ??", "failed"),
        (".. -! ..", "failed"),
        ("?? 34 ..", "34"),
        (".. 3! ..", "32"),
        (".. ?4 ..", "14"),
        (".. 3- ..", "3"),
        (".. .. 9-", "9"),
        ("!! .. ..", "gone"),
        (".. -- !!", "empty"),
    ] {
        for last in [&recent, &old] {
            assert_eq!(outcome(zone, Some(last)), expected, "{zone}");
        }
    }
    assert_eq!(walk("9- 12 ..", Some(&recent)).1, 1);
    assert_eq!(outcome("9- 12 ..", Some(&recent)), "12");
    assert_eq!(outcome("9- 12 ..", Some(&old)), "9");
    assert_eq!(outcome("-?", walk("1?", None).0.ok().as_ref()), "empty");
}

#[test]
fn ttls_are_bounded_and_a_denial_spares_only_the_addresses_of_probes() {
    let addresses = vec![IpAddr::from([192, 0, 2, 1])];
    let seconds = Duration::from_secs;
    let good = |ttl| Ok(Found::new(addresses.clone(), seconds(ttl), None));
    let denied = |ttl| {
        Err(Unresolved::Denied {
            exists: false,
            ttl: seconds(ttl),
        })
    };
    for (purpose, spared) in [(Purpose::Targets, false), (Purpose::Probes, true)] {
        let mut history = History::default();
        for (result, pause, usable) in [
            (good(0), 1, true),
            (good(1 << 30), 3600, true),
            (good(77), 77, true),
            (Err(Unresolved::Failed("outage".into())), 1, true),
            (denied(3), 3, spared),
            (denied(86_400), 10, spared),
            (Err(Unresolved::Failed("outage".into())), 1, spared),
        ] {
            assert_eq!(history.learn(result, purpose), seconds(pause));
            assert_eq!(history.answer().ok(), usable.then(|| addresses.clone()));
        }
    }
}

#[tokio::test]
async fn without_resolv_conf_the_hosts_file_still_answers() {
    let etc = tempfile::tempdir().unwrap();
    std::fs::write(etc.path().join("hosts"), b"# \xe9\n192.0.2.1 A_b.test\n").unwrap();
    let resolver = Resolver::with_files_in(etc.path());
    let listed = resolver.addresses("a_b.test").await;
    assert_eq!(listed, Ok(vec![[192, 0, 2, 1].into()]));
    assert!(resolver.addresses("localhost").await.unwrap()[0].is_loopback());
    let error = resolver.addresses("other.test").await.unwrap_err();
    assert!(error.to_string().contains("resolv.conf: No such file"));
}
