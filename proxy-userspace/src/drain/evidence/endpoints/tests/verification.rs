//! The whole endpoint watch: a marker is verified only if no watch can have hidden its end.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::api_server::ApiServer;
use crate::{
    drain::{
        decision::{
            HealthCheck,
            cluster_view::{ClusterView, EndpointState, MarkerRequest, Snapshot, WatchRequest},
        },
        evidence::{
            MarkerPorts,
            endpoints::{Environment, run},
        },
    },
    model::{ServiceName, witness::Token},
};

const SLICES: &str = "endpointslices";
const HOUR: Duration = Duration::from_secs(3600);

fn service(name: &str, policy: &str) -> Value {
    let spec = json!({"clusterIPs": ["10.96.0.1"], "selector": {"a": "b"}, "internalTrafficPolicy": policy});
    json!({"metadata": {"name": name}, "spec": spec})
}

/// This Pod terminates, beside one on another node.
fn slice(successor_is_ready: bool) -> Value {
    json!({
        "metadata": {"name": "db-1", "labels": {"kubernetes.io/service-name": "db"}},
        "addressType": "IPv4",
        "ports": [{"name": "a"}],
        "endpoints": [
            {"addresses": ["10.0.0.1"], "conditions": {"ready": false, "terminating": true}},
            {"addresses": ["10.0.0.2"], "conditions": {"ready": successor_is_ready}},
        ],
    })
}

struct Watched {
    server: ApiServer,
    request: watch::Sender<WatchRequest>,
    view: watch::Receiver<ClusterView>,
    first_marker: Token,
}

impl Watched {
    /// The Service `db` has withdrawn this Pod, and the first marker is in force.
    async fn new(max_silence: Duration) -> Self {
        let server = ApiServer::default();
        for (resource, object) in [
            ("daemonsets", json!({"metadata": {"name": "witness"}})),
            ("services", service("marker", "Cluster")),
            ("services", service("db", "Cluster")),
            (SLICES, slice(true)),
        ] {
            server.state().put(resource, object);
        }
        let env = Environment {
            client: server.client(),
            daemon_set: "witness".into(),
            marker_service: "marker".into(),
            node: "here".into(),
            pod: "proxy".into(),
            own: Default::default(),
            max_silence,
        };
        let check = HealthCheck::unresolved("http://db/".parse().unwrap());
        let (request, requests) = watch::channel(WatchRequest {
            pod_ips: vec![[10, 0, 0, 1].into()],
            services: [(ServiceName::new("db").unwrap(), check)].into(),
            marker: None,
        });
        let (out, view) = watch::channel(ClusterView::Pending);
        tokio::spawn(run(env, requests, MarkerPorts::default(), out));
        let mut watched = Self {
            server,
            request,
            view,
            first_marker: Token(0),
        };
        let snapshot = watched.until(|snapshot| snapshot.marker.is_some()).await;
        watched.first_marker = snapshot.marker.unwrap().token;
        watched.server.state().requests.clear();
        watched
    }

    fn verify(&self) {
        let verify = MarkerRequest::Verify(self.first_marker);
        self.request
            .send_modify(|request| request.marker = Some(verify));
    }

    async fn until_view(&mut self, wanted: impl FnMut(&ClusterView) -> bool) -> ClusterView {
        let view = timeout(Duration::from_secs(60), self.view.wait_for(wanted)).await;
        view.expect("the view never came").unwrap().clone()
    }

    async fn until(&mut self, wanted: impl Fn(&Snapshot) -> bool) -> Snapshot {
        let is_wanted =
            |view: &ClusterView| matches!(view, ClusterView::Known(snapshot) if wanted(snapshot));
        let ClusterView::Known(snapshot) = self.until_view(is_wanted).await else {
            unreachable!()
        };
        snapshot
    }

    /// Waits until the first marker is either verified or void, and says whether it is verified.
    async fn is_verified(&mut self) -> bool {
        let first = Some(self.first_marker);
        let is_decided = |snapshot: &Snapshot| {
            snapshot.is_verified || snapshot.marker.as_ref().map(|marker| marker.token) != first
        };
        self.until(is_decided).await.is_verified
    }
}

#[tokio::test]
async fn with_live_watches_a_marker_is_verified_by_the_deletion_that_it_needs_anyway() {
    let mut watched = Watched::new(HOUR).await;
    watched.verify();
    assert!(watched.is_verified().await);
    assert_eq!(watched.server.state().requests, ["DELETE endpointslices"]);
}

#[tokio::test]
async fn a_dead_watch_of_slices_is_replaced_and_shows_the_undone_withdrawal() {
    let mut watched = Watched::new(HOUR).await;
    watched.server.state().silence(SLICES);
    watched.server.state().put(SLICES, slice(false));
    watched.verify();
    assert!(!watched.is_verified().await);
    let is_listed = |state: &EndpointState| matches!(state, EndpointState::Listed(_));
    watched
        .until(|snapshot| snapshot.services.values().any(is_listed))
        .await;
}

#[tokio::test]
async fn a_late_watch_voids_the_marker_for_a_withdrawal_that_was_undone_for_a_moment() {
    let mut watched = Watched::new(HOUR).await;
    watched.server.state().silence(SLICES);
    watched.server.state().put(SLICES, slice(false));
    watched.server.state().put(SLICES, slice(true));
    watched.verify();
    while watched.server.state().requests.is_empty() {
        sleep(Duration::from_millis(10)).await;
    }
    watched.server.state().catch_up(SLICES);
    assert!(!watched.is_verified().await);
}

#[tokio::test]
async fn a_silent_watch_of_services_is_checked_by_a_list() {
    let max_silence = Duration::from_secs(1);
    for (policy, stands) in [("Cluster", true), ("Local", false)] {
        let mut watched = Watched::new(max_silence).await;
        watched.server.state().silence("services");
        watched
            .server
            .state()
            .put("services", service("db", policy));
        sleep(max_silence).await;
        watched.verify();
        assert_eq!(watched.is_verified().await, stands, "{policy}");
    }
}

#[tokio::test]
async fn a_watch_that_ends_voids_the_marker_and_goes_on_without_a_list() {
    for resource in [SLICES, "services"] {
        let mut watched = Watched::new(HOUR).await;
        watched.server.state().end_watch(resource);
        assert!(!watched.is_verified().await);
        watched.until(|snapshot| snapshot.marker.is_some()).await;
        let requests = watched.server.state().requests.clone();
        assert!(
            requests.contains(&format!("WATCH {resource}")),
            "{requests:?}"
        );
        assert!(
            !requests.contains(&format!("GET {resource}")),
            "{requests:?}"
        );
    }
}

#[tokio::test]
async fn with_no_right_to_delete_its_marker_a_drain_does_without_witnesses() {
    let mut watched = Watched::new(HOUR).await;
    watched.server.state().forbidden = Some("DELETE");
    watched.verify();
    let view = watched
        .until_view(|view| matches!(view, ClusterView::Unavailable(_)))
        .await;
    let cause = "cannot delete the marker: the API server answers 403: forbidden";
    assert_eq!(view, ClusterView::Unavailable(cause.into()));
}
