//! What a team is told of its target, its clients and the drains.

use k8s_openapi::{api::core::v1::Event, jiff::Timestamp};

use super::{
    super::{
        source,
        warnings::{Facts, Histories, drains::Cuts},
    },
    *,
};
use crate::{
    model::{
        drain::OPEN_FLOWS_ANNOTATION,
        symptoms::{Attempts, Denial, DownCause},
    },
    operator::api::{CommonStatus, Condition, EgressServiceStatus},
};

const POLL: u64 = 3;

/// The Service `a/db`, and one proxy that reports on it.
struct Watch {
    rig: Rig,
    histories: Histories,
    report: ServiceReport,
    cuts: Cuts,
    shown: Vec<Condition>,
    /// How often `shown` has changed.
    writes: usize,
}

impl Watch {
    fn new(changes: Value) -> Self {
        let mut rig = Rig::new();
        rig.declare("a/db", changes);
        let pods = Arc::make_mut(&mut rig.snapshot.pods);
        (pods.by_namespace).insert("b".into(), networks(&["10.0.0.2/32"]));
        pods.all = networks(&["10.0.0.1/32", "10.0.0.2/32"]);
        let mut watch = Self {
            rig,
            histories: Histories::default(),
            report: reported(ServiceState::Up),
            cuts: Cuts::default(),
            shown: Vec::new(),
            writes: 0,
        };
        // From before this operator, or of an earlier Service with the name.
        watch.report.attempts.refused = 1_000;
        watch.poll();
        watch
    }

    fn poll(&mut self) {
        let rig = &mut self.rig;
        rig.reconcile(Duration::from_secs(POLL));
        let key = rig.snapshot.declared[0].request.key.clone();
        let report = Report {
            hash: rig.configs["one"].hashes()[0].clone(),
            services: [(key.clone(), self.report.clone())].into(),
            ..Report::default()
        };
        rig.snapshot.proxies = vec![(proxy(), Poll::Answered(report.into()))];
        let facts = Facts {
            configs: &rig.configs,
            cuts: &self.cuts,
            has_namespace: &|name| ["a", "b"].contains(&name),
        };
        let mut warnings = self.histories.update(&rig.snapshot, &facts);
        let shown = warnings.remove(&key).unwrap_or_default();
        self.writes += usize::from(shown != self.shown);
        self.shown = shown;
    }

    /// For this long, so many connections succeed, are refused and time out between two polls.
    fn carry(&mut self, seconds: u64, [good, refused, unanswered]: [u64; 3]) -> Vec<&str> {
        for _ in 0..seconds / POLL {
            let attempts = &mut self.report.attempts;
            attempts.settled += good + refused + unanswered;
            attempts.refused += refused;
            attempts.unanswered += unanswered;
            self.poll();
        }
        self.shown.iter().map(|one| &*one.reason).collect()
    }

    /// The proxy lists this client once, and counts so many refusals.
    fn deny(&mut self, client: Value, counted: u64) -> &str {
        self.report.denials = vec![serde_json::from_value::<Denial>(client).unwrap()];
        self.report.attempts.not_allowed += counted;
        self.poll();
        self.report.denials.clear();
        self.shown.first().map_or("", |one| &one.message)
    }
}

const NONE: [&str; 0] = [];

#[test]
fn a_closed_port_is_told_until_connections_succeed() {
    let mut watch = Watch::new(json!({}));
    assert_eq!(watch.carry(60, [5, 0, 0]), NONE);
    assert_eq!(watch.carry(9, [0, 5, 0]), ["ConnectionRefused"]);
    assert!((watch.shown[0].message).starts_with("192.0.2.1 refuses connections at port 80;"));
    assert_eq!(watch.carry(3600, [0, 0, 0]), ["ConnectionRefused"]);
    assert_eq!(watch.carry(POLL, [1, 0, 0]), NONE);
    assert_eq!(watch.writes, 2);
}

#[test]
fn a_rare_failure_among_many_successes_is_not_told() {
    let mut watch = Watch::new(json!({}));
    watch.carry(600, [100, 1, 1]);
    assert_eq!(watch.writes, 0);
    assert_eq!(watch.carry(9, [0, 0, 100]), ["NoAnswer"]);
}

#[test]
fn an_edit_starts_afresh_and_a_service_that_is_down_counts_nothing() {
    let mut watch = Watch::new(json!({}));
    assert_eq!(watch.carry(POLL, [0, 0, 1]), ["NoAnswer"]);
    watch.rig.declare("a/db", json!({"target": "192.0.2.2"}));
    assert_eq!(watch.carry(POLL, [0, 0, 1]), NONE);
    watch.report.state = ServiceState::Down;
    assert_eq!(watch.carry(30, [0, 0, 1]), NONE);
    watch.report.state = ServiceState::Up;
    assert_eq!(watch.carry(POLL, [0, 0, 1]), NONE);
    assert_eq!(watch.carry(POLL, [0, 0, 1]), ["NoAnswer"]);
}

#[test]
fn a_target_that_comes_and_goes_for_an_hour_costs_few_writes() {
    for seed in 0..5 {
        let (mut watch, mut random) = (Watch::new(json!({})), fastrand::Rng::with_seed(seed));
        for _ in 0..40 {
            watch.carry(random.u64(30..120), [random.u64(1..5), 0, 0]);
            watch.carry(15, [0, random.u64(0..9), random.u64(1..9)]);
        }
        assert!((1..=12).contains(&watch.writes), "{seed}: {}", watch.writes);
        assert_eq!(watch.carry(1000, [1, 0, 0]), NONE, "{seed}");
    }
}

#[test]
fn a_count_that_dips_and_returns_is_no_success() {
    let mut attempts = Attempts::default();
    let growths = [5, 3, 5, 6].map(|settled| {
        let later = Attempts {
            settled,
            ..Attempts::default()
        };
        attempts.advance(&later).settled
    });
    assert_eq!(growths, [5, 0, 0, 1]);
}

#[test]
fn only_a_pod_of_the_teams_own_namespace_is_named() {
    let wrapped = |namespace| json!({"client": "10.0.0.9", "namespace": namespace, "pod": "web-1"});
    for (client, words) in [
        (wrapped("a"), "Pod web-1 of this namespace"),
        (wrapped("b"), "a Pod of namespace b"),
        (json!({"client": "10.0.0.2"}), "a Pod of namespace b"),
        (json!({"client": "10.88.0.11"}), "the node at 10.88.0.11"),
        (json!({"client": "192.0.2.7"}), "192.0.2.7"),
    ] {
        let mut watch = Watch::new(json!({}));
        let message = watch.deny(client, 1);
        assert!(message.contains(&format!(": {words};")), "{message}");
    }
}

#[test]
fn a_pod_that_gives_up_is_told_of_but_not_an_address_that_is_no_longer_a_pods() {
    let mut watch = Watch::new(json!({}));
    assert_eq!(watch.deny(json!({"client": "10.0.0.77"}), 0), "");
    assert_ne!(watch.deny(json!({"client": "10.0.0.2"}), 0), "");
    assert_eq!(watch.carry(54, [0; 3]), ["ClientNotAllowed"]);
    assert_eq!(watch.carry(9, [0; 3]), NONE);
}

#[test]
fn a_stream_of_strangers_is_written_three_times() {
    let mut watch = Watch::new(json!({}));
    for n in 1..200 {
        watch.deny(json!({"client": format!("192.0.2.{n}")}), 50);
    }
    assert_eq!(watch.writes, 3);
}

#[test]
fn the_next_leader_leaves_the_conditions_as_they_are_and_clears_them_in_time() {
    let mut watch = Watch::new(json!({}));
    watch.carry(POLL, [0, 1, 0]);
    watch.deny(json!({"client": "10.0.0.2"}), 1);
    let conditions = Condition::stamped(watch.shown.clone(), &[], Some(1), Timestamp::now());
    let Resource::Egress(resource) = &mut watch.rig.snapshot.declared[0].resource else {
        unreachable!()
    };
    Arc::make_mut(resource).status = Some(EgressServiceStatus {
        common: CommonStatus {
            conditions: conditions.clone(),
            ..Default::default()
        },
        ..Default::default()
    });
    watch.histories = Histories::default();
    watch.poll();
    let again = Condition::stamped(watch.shown.clone(), &conditions, Some(1), Timestamp::MAX);
    assert_eq!((again.len(), again), (2, conditions));
    assert_eq!(watch.carry(63, [1, 0, 0]), NONE);
}

#[test]
fn a_namespace_that_does_not_exist_is_named() {
    let entries = json!([{"namespace": "b"}, {"namespace": "c", "podSelector": {}}, "10.0.0.0/8"]);
    let mut watch = Watch::new(json!({"allowFrom": entries}));
    assert!(watch.shown[0].message.contains("does not exist: c;"));
    (watch.rig).declare("a/db", json!({"allowFrom": [{"namespace": "b"}]}));
    assert_eq!(watch.carry(POLL, [0; 3]), NONE);
}

#[test]
fn a_cut_is_told_to_its_own_resource_for_a_quarter_of_an_hour() {
    let at = |minute: i64| Timestamp::from_second(minute * 60).unwrap();
    let event = |minute, open: Value| -> Event {
        let metadata = json!({"annotations": {OPEN_FLOWS_ANNOTATION: open.to_string()}});
        let time = at(minute).to_string();
        let event = json!({"metadata": metadata, "involvedObject": {}, "lastTimestamp": time});
        serde_json::from_value(event).unwrap()
    };
    let events = [
        event(5, json!({"a/db": "2 flows"})),
        event(1, json!({"a/db": "1 flow"})),
        event(9, json!({"b/db": "3 flows"})),
        event(9, json!(["unreadable"])),
    ];
    let mut watch = Watch::new(json!({}));
    watch.cuts = Cuts::read(&events, at(10));
    assert_eq!(watch.carry(POLL, [0; 3]), ["DrainCut"]);
    assert!(watch.shown[0].message.contains("cuts 2 flows;"));
    watch.cuts = Cuts::read(&events, at(20));
    assert_eq!(watch.carry(POLL, [0; 3]), NONE);
}

#[test]
fn a_service_that_is_down_says_why_and_sends_nobody_into_a_pod() {
    let mut watch = Watch::new(json!({}));
    let request = watch.rig.snapshot.declared[0].request.clone();
    for (cause, words) in [
        (Some(DownCause::NoSuchName), "does not resolve"),
        (Some(DownCause::LookupFailed), "DNS"),
        (Some(DownCause::Other), "no route"),
        (None, "no route"),
    ] {
        (watch.report.state, watch.report.cause) = (ServiceState::Down, cause);
        watch.poll();
        let ready = watch.rig.snapshot.ready("one");
        let readiness = Readiness::count(&request.key, &[], &watch.rig.configs["one"], &ready);
        let message = readiness.fault("one").unwrap().message;
        assert!(message.contains(words), "{message}");
        assert!(!message.contains("outfall status"), "{message}");
    }
}

#[test]
fn the_source_is_an_address_only_where_the_proxies_can_know_it() {
    let mut watch = Watch::new(json!({}));
    for (host_network, count, shown) in [
        (false, 1, "proxy Pods or their nodes"),
        (true, 2, "192.0.2.1,192.0.2.2"),
        (true, 5, "the proxies' nodes"),
    ] {
        watch.rig.group("one", json!({"hostNetwork": host_network}));
        watch.report.sources = (1..=count).map(|n| [192, 0, 2, n].into()).collect();
        watch.poll();
        let snapshot = &watch.rig.snapshot;
        let (request, group) = (&snapshot.declared[0].request, &snapshot.groups["one"]);
        let source = source::of(request, group, &snapshot.ready("one"));
        assert_eq!(source.as_deref(), Some(shown));
    }
}

#[test]
fn a_missing_group_is_answered_with_those_that_the_namespace_may_use() {
    let mut rig = Rig::new();
    rig.group("theirs", json!({"allowedNamespaces": ["b"]}));
    rig.group(
        "door",
        json!({"type": "ingress", "allowedNamespaces": ["a"]}),
    );
    rig.declare("a/db", json!({"proxyGroup": "none"}));
    let Admission::Waiting(why) = &admission::admit(&rig.snapshot)[0] else {
        panic!("it has no group");
    };
    assert!(
        why.message.ends_with("spec.proxyGroup to one of: one"),
        "{why:?}"
    );
}
