//! EgressServices whose clients the agents vouch for.

use std::net::{IpAddr, Ipv4Addr};

use k8s_openapi::ByteString;

use super::{
    super::{agents, identity, masquerade, status},
    policies::ADDRESS,
    *,
};
use crate::floating::Keys;

impl Rig {
    /// Gives namespace `a` so many Pods, of which no two have adjacent addresses.
    fn populate(&mut self, pods: u32) {
        let address = |n| IpAddr::from(Ipv4Addr::from_bits(0x0a40_0000 + 2 * n));
        let all = Networks::from_iter((0..pods).map(address));
        let by_namespace = [("a".into(), all.clone())].into();
        self.snapshot.pods = Arc::new(PodNetworks { by_namespace, all });
    }

    fn route_to_address(&mut self) {
        self.route_to(&Endpoints::Floating(vec![ADDRESS.parse().unwrap()]));
    }

    /// Reconciles, stores the first resource's status, and gives whether that asks for the wrapper
    /// and whether the config lists Pods.
    fn wrap(&mut self, later: Duration) -> (bool, bool) {
        self.reconcile(later);
        let (snapshot, declared) = (&self.snapshot, &self.snapshot.declared[0]);
        let is_open = |group: &_| identity::is_open(group, &self.configs["one"], snapshot);
        let route = snapshot.routes.get(&declared.request.cluster_service);
        let wrapped = identity::gateway(declared, snapshot, is_open).zip(route);
        let status = status::egress(declared, Default::default(), wrapped);
        assert_eq!(status.common.ports.len(), usize::from(status.wrapped));
        let is_wrapped = status.wrapped;
        if let Resource::Egress(resource) = &mut self.snapshot.declared[0].resource {
            Arc::make_mut(resource).status = Some(status);
        }
        (is_wrapped, self.config("one").services[0].clients.is_some())
    }
}

#[test]
fn twenty_thousand_pods_in_allow_from_do_not_touch_the_config() {
    let mut rig = Rig::with_tunnel(json!({}));
    rig.declare(
        "b/db",
        json!({"allowFrom": [{"namespace": "a"}, "192.0.2.0/24"]}),
    );
    rig.reconcile(NOW);
    let small = rig.configs["one"].text().to_owned();
    rig.route_to_address();
    rig.populate(20_000);
    rig.reconcile(NOW);
    assert_eq!(rig.configs["one"].text(), small);
    let service = rig.config("one").services.remove(0);
    assert_eq!(json!(service.allow_from), json!(["192.0.2.0/24"]));
    assert_eq!(service.clients, None);

    rig.snapshot.agents.are_on = false;
    rig.reconcile(NOW);
    assert!(rig.configs["one"].text().len() > small.len() + 20_000 * 15);
}

#[test]
fn a_service_in_use_is_wrapped_once_the_proxies_unwrap_and_then_drops_its_addresses() {
    let mut rig = Rig::with_tunnel(json!({}));
    rig.floating("one", json!({"addresses": [ADDRESS]}), [1, 2]);
    rig.declare("a/db", json!({}));
    rig.reconcile(NOW);
    rig.route_to_address();
    rig.catch_up();
    assert_eq!(rig.wrap(LINGER), (false, true));

    let behind = rig.snapshot.proxies.clone();
    rig.tunnel(json!({}));
    rig.snapshot.proxies = behind;
    assert_eq!(rig.wrap(LINGER), (false, true));
    rig.catch_up();
    let keys = std::mem::take(&mut rig.snapshot.agents.keys);
    assert_eq!(rig.wrap(LINGER), (false, true));
    rig.snapshot.agents.keys = keys;
    for _ in 0..3 {
        assert_eq!(rig.wrap(LINGER), (true, true));
    }
    rig.snapshot.agents.are_ready = true;
    assert_eq!(rig.wrap(LINGER), (true, true));
    assert_eq!(rig.wrap(LINGER), (true, false));

    // Neither a roll nor a new leader takes that back.
    rig.snapshot.proxies.clear();
    rig.snapshot.agents.are_ready = false;
    let resumed = DesiredConfig::resume(rig.config("one"), rig.snapshot.now);
    rig.configs.insert("one".into(), resumed);
    assert_eq!(rig.wrap(LINGER), (true, false));
    rig.floating("one", json!({"addresses": [ADDRESS]}), [1, 2]);
    assert_eq!(rig.wrap(NOW), (false, true));
}

#[test]
fn a_pod_selector_admits_its_pods_with_agents_and_nobody_without() {
    let mut rig = Rig::with_tunnel(json!({}));
    let web = json!({"matchLabels": {"app": "web"}});
    let clients =
        json!([{"podSelector": web}, {"namespace": "b", "podSelector": web}, {"namespace": "c"}]);
    rig.declare("a/db", json!({"allowFrom": clients}));
    rig.declare(
        "a/typo",
        json!({"allowFrom": [{"namespace": "a", "podselector": web}]}),
    );
    let Resource::Egress(resource) = &rig.snapshot.declared[0].resource else {
        unreachable!()
    };
    let admits =
        |namespace, app: &str| resource.admits(namespace, &[("app".into(), app.into())].into());
    let pods = [
        ("a", "web"),
        ("b", "web"),
        ("c", "db"),
        ("a", "db"),
        ("d", "web"),
    ];
    assert_eq!(
        pods.map(|(namespace, app)| admits(namespace, app)),
        [true, true, true, false, false]
    );

    for (has_agents, fault) in [(true, None), (false, Some("NoIdentity"))] {
        rig.snapshot.agents.are_on = has_agents;
        assert_eq!(rig.reconcile(NOW), ["", "Invalid"]);
        let (snapshot, request) = (&rig.snapshot, &rig.snapshot.declared[0].request);
        let found = identity::fault(request, &snapshot.groups["one"], snapshot);
        assert_eq!(found.map(|why| why.reason), fault);
        assert_eq!(
            masquerade::needs_pod_addresses(request, snapshot),
            !has_agents
        );
        assert_eq!(rig.config("one").services[0].allow_from, Some(Vec::new()));
    }
}

#[test]
fn the_agents_get_the_first_key_of_each_group_that_allows_policies() {
    let mut rig = Rig::with_tunnel(json!({}));
    rig.group("plain", json!({}));
    let [old, new] = ["0", "1"].map(|digit| digit.repeat(32));
    for (file, first) in [
        (Some(old.clone()), &old),
        (Some(format!("{old}\n{new}")), &old),
        (Some(format!("{new}\n{old}")), &new),
        (Some("short".into()), &new),
        (None, &new),
    ] {
        let file = |_: &str| file.clone().map(|text| ByteString(text.into()));
        rig.snapshot.agents.keys = agents::tunnel_keys(&rig.snapshot, file);
        let key = Keys::from_lines(first).unwrap().tunnel_keys()[0];
        assert_eq!(
            rig.snapshot.agents.keys,
            [("one".into(), ByteString(key.into()))].into()
        );
    }
    rig.snapshot.agents.are_on = false;
    assert!(agents::tunnel_keys(&rig.snapshot, |_| None).is_empty());
}
