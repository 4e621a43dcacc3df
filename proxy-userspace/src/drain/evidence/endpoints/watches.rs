//! Follows the four collections that a marker depends on, and tells the drain what they add up to.

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use kube::{Api, runtime::watcher::Config};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{
    Environment,
    matching::ServiceInfo,
    node_list::{self, NodeInfo, Placement, Witness},
    objects::SERVICE_LABEL,
    publish_view,
    routing::Routing,
    withdrawal::Slice,
};
use crate::{
    drain::{
        decision::cluster_view::{ClusterView, Snapshot, WatchRequest},
        evidence::marker::{Failure, Publisher},
    },
    k8s::watch::{Table, Watch},
};

/// A review takes time by the Service and by the node, so changes are gathered for this long. A
/// marker's coming and going are told at once.
const BATCH: Duration = Duration::from_millis(50);
/// The longest time between reviews, for what time alone changes.
const TICK: Duration = Duration::from_secs(1);

pub struct Watches {
    env: Environment,
    /// The digests depend on these two.
    placement: Placement,
    pod_ips: Vec<IpAddr>,
    services: Watch<ServiceInfo>,
    slices: Watch<Slice>,
    nodes: Watch<NodeInfo>,
    pods: Watch<Witness>,
    routing: Routing,
    node_infos: Table<NodeInfo>,
    witnesses: Table<Witness>,
    /// Which parts of `snapshot` are out of date.
    routing_changed: bool,
    node_list_changed: bool,
    snapshot: Snapshot,
}

impl Watches {
    pub fn new(env: &Environment, placement: &Placement, request: &WatchRequest) -> Self {
        let pod_ips = request.pod_ips.clone();
        let witnesses = Config::default().labels(&placement.pod_selector);
        let node_placement = placement.clone();
        Self {
            env: env.clone(),
            placement: placement.clone(),
            pod_ips: pod_ips.clone(),
            services: env.watch(Api::default_namespaced, Config::default(), |service| {
                ServiceInfo::of(&service)
            }),
            slices: watch_slices(env, &pod_ips),
            nodes: env.watch(Api::all, Config::default(), move |node| {
                node_placement.node_info(&node)
            }),
            pods: env.watch(Api::default_namespaced, witnesses, move |pod| {
                Witness::of(&pod, &pod_ips)
            }),
            routing: Routing::new(env.client.default_namespace(), &env.marker_service),
            node_infos: Table::new(),
            witnesses: Table::new(),
            routing_changed: true,
            node_list_changed: true,
            snapshot: Snapshot::default(),
        }
    }

    pub fn fits(&self, placement: &Placement, request: &WatchRequest) -> bool {
        self.placement == *placement && self.pod_ips == request.pod_ips
    }

    /// Dropping the future loses nothing.
    pub async fn run(
        &mut self,
        request: &WatchRequest,
        publisher: &mut Publisher,
        out: &watch::Sender<ClusterView>,
    ) -> Infallible {
        self.routing_changed = true;
        loop {
            let retry = self.review(request, publisher);
            if publisher.is_being_verified() && self.services.silence() > Some(self.env.max_silence)
            {
                self.services.relist();
            }
            let view = self.view(publisher, &out.borrow());
            publish_view(out, view);
            let (reviewed, before) = (Instant::now(), self.urgent_state(publisher));
            let mut due = retry.unwrap_or(reviewed + TICK).min(reviewed + TICK);
            while before == self.urgent_state(publisher) {
                tokio::select! {
                    biased;
                    () = sleep_until(due) => break,
                    () = self.next_event(publisher) => due = due.min(reviewed + BATCH),
                }
            }
        }
    }

    /// What the drain must learn without delay.
    fn urgent_state(&self, publisher: &Publisher) -> [bool; 3] {
        [
            publisher.in_force().is_some(),
            self.is_verified(publisher),
            self.trouble().is_some(),
        ]
    }

    fn is_verified(&self, publisher: &Publisher) -> bool {
        publisher.is_verified()
            && (self.services.silence()).is_some_and(|time| time <= self.env.max_silence)
    }

    async fn next_event(&mut self, publisher: &mut Publisher) {
        let stands = tokio::select! {
            event = self.services.next() => self.routing.on_service(event, publisher.claim()),
            event = self.slices.next() => self.routing.on_slice(event, publisher.claim()),
            () = publisher.failed() => false,
            event = self.nodes.next() => {
                return self.node_list_changed |= event.apply_to(&mut self.node_infos);
            }
            event = self.pods.next() => {
                return self.node_list_changed |= event.apply_to(&mut self.witnesses);
            }
        };
        self.routing_changed = true;
        match stands {
            true => publisher.observe(&self.routing),
            false => publisher.void(),
        }
    }

    fn trouble(&self) -> Option<&str> {
        (self.slices.trouble().or(self.services.trouble()))
            .or(self.nodes.trouble().or(self.pods.trouble()))
    }

    /// Brings the snapshot and the marker up to date. Returns the time of a marker that must wait.
    fn review(&mut self, request: &WatchRequest, publisher: &mut Publisher) -> Option<Instant> {
        if publisher.is_overdue() {
            publisher.void();
            self.slices = watch_slices(&self.env, &self.pod_ips);
        }
        if std::mem::take(&mut self.node_list_changed) {
            let node_list = node_list::build(&self.node_infos, &self.witnesses, &self.env.node);
            replace_if_changed(&mut self.snapshot.node_list, node_list);
        }
        if !(self.routing_changed && self.services.is_synced() && self.slices.is_synced()) {
            return None;
        }
        publisher.delete_leftovers(&self.routing);
        let (endpoint_states, mut claim) = self.routing.assess(request);
        replace_if_changed(&mut self.snapshot.services, endpoint_states);
        // While anything is amiss, a marker may stay but no new one is published.
        let is_held = self.trouble().is_some() && claim.as_ref() != publisher.claim();
        claim.take_if(|_| is_held);
        let retry = publisher.reconcile(claim, request, self.routing.common_port());
        self.routing_changed = is_held || retry.is_some();
        retry
    }

    fn view(&self, publisher: &Publisher, published: &ClusterView) -> ClusterView {
        let is_complete = (self.services.is_synced() && self.slices.is_synced())
            && (self.nodes.is_synced() && self.pods.is_synced());
        let (trouble, marker_service) = (self.trouble(), &self.env.marker_service);
        if !is_complete {
            return match (published, trouble) {
                // An outage must not turn a drain that has witnesses into one that does without.
                (ClusterView::Known(snapshot), _) => ClusterView::Known(Snapshot {
                    marker: None,
                    is_verified: false,
                    trouble: Some(trouble.unwrap_or("the API is being read anew").into()),
                    ..snapshot.clone()
                }),
                (_, Some(trouble)) => ClusterView::Unavailable(trouble.into()),
                (_, None) => published.clone(),
            };
        }
        if !self.routing.has_marker_service() {
            return ClusterView::Unavailable(format!("there is no Service {marker_service}"));
        }
        let failure = match publisher.failure() {
            Some(Failure::Forbidden(cause)) => return ClusterView::Unavailable(cause.clone()),
            Some(Failure::Transient(cause)) => Some(&**cause),
            None => None,
        };
        ClusterView::Known(Snapshot {
            marker: publisher.in_force().cloned(),
            is_verified: self.is_verified(publisher),
            trouble: trouble.or(failure).map(Into::into),
            ..self.snapshot.clone()
        })
    }
}

/// One watch carries withdrawals and markers alike, in the order in which kube-proxy gets them.
fn watch_slices(env: &Environment, pod_ips: &[IpAddr]) -> Watch<Slice> {
    let (pod_ips, node) = (pod_ips.to_vec(), env.node.clone());
    let config = Config::default().labels(SERVICE_LABEL);
    env.watch(Api::default_namespaced, config, move |slice| {
        Slice::of(&slice, &pod_ips, &node)
    })
}

/// The drain tells by the pointer what has changed.
fn replace_if_changed<T: PartialEq>(shared: &mut Arc<T>, latest: T) {
    if **shared != latest {
        *shared = Arc::new(latest);
    }
}
