//! Follows the four collections that a marker depends on, and tells the drain what they add up to.

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use super::{
    Environment,
    matching::ServiceInfo,
    node_list::{self, NodeInfo, Placement, Witness},
    objects::SERVICE_LABEL,
    routing::Routing,
    tell,
    withdrawal::Slice,
};
use crate::{
    drain::{
        decision::cluster_view::{ClusterView, Snapshot, WatchRequest},
        evidence::marker::{Failure, Publisher},
    },
    k8s::mirror::{Mirror, Scope, Table},
};

/// A review takes time by the Service and by the node, so changes are gathered for this long. A
/// marker's coming and going are told at once.
const GATHER: Duration = Duration::from_millis(50);
/// The longest time between reviews, for what time alone changes.
const TICK: Duration = Duration::from_secs(1);

pub struct Watches {
    env: Environment,
    /// The digests depend on these two.
    placement: Placement,
    pod_ips: Vec<IpAddr>,
    services: Mirror<ServiceInfo>,
    slices: Mirror<Slice>,
    nodes: Mirror<NodeInfo>,
    pods: Mirror<Witness>,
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
        let (api, pod_ips) = (&env.api, request.pod_ips.clone());
        let witnesses = Scope::Labelled(placement.pod_selector.clone());
        let selecting = placement.clone();
        Self {
            env: env.clone(),
            placement: placement.clone(),
            pod_ips: pod_ips.clone(),
            services: Mirror::new(api, Scope::All, ServiceInfo::of),
            slices: mirror_slices(env, &pod_ips),
            nodes: Mirror::new(api, Scope::All, move |node| selecting.node_info(node)),
            pods: Mirror::new(api, witnesses, move |pod| Witness::of(pod, &pod_ips)),
            routing: Routing::new(&api.namespace, &env.marker_service),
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
            let view = self.conclude(publisher, &out.borrow());
            tell(out, view);
            let (reviewed, before) = (Instant::now(), self.urgencies(publisher));
            let mut due = retry.unwrap_or(reviewed + TICK).min(reviewed + TICK);
            while before == self.urgencies(publisher) {
                tokio::select! {
                    biased;
                    () = sleep_until(due) => break,
                    () = self.hear(publisher) => due = due.min(reviewed + GATHER),
                }
            }
        }
    }

    /// What the drain must learn without delay.
    fn urgencies(&self, publisher: &Publisher) -> (bool, bool) {
        (publisher.in_force().is_some(), self.trouble().is_some())
    }

    async fn hear(&mut self, publisher: &mut Publisher) {
        let stands = tokio::select! {
            update = self.services.next() => self.routing.on_service(update, publisher.claim()),
            update = self.slices.next() => self.routing.on_slice(update, publisher.claim()),
            () = publisher.failed() => false,
            update = self.nodes.next() => {
                return self.node_list_changed |= update.apply_to(&mut self.node_infos);
            }
            update = self.pods.next() => {
                return self.node_list_changed |= update.apply_to(&mut self.witnesses);
            }
        };
        self.routing_changed = true;
        match stands {
            true => publisher.look_for_echo(&self.routing),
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
            self.slices = mirror_slices(&self.env, &self.pod_ips);
        }
        if std::mem::take(&mut self.node_list_changed) {
            let node_list = node_list::build(&self.node_infos, &self.witnesses, &self.env.node);
            renew(&mut self.snapshot.node_list, node_list);
        }
        if !(self.routing_changed && self.services.is_listed() && self.slices.is_listed()) {
            return None;
        }
        publisher.sweep(&self.routing);
        let (endpoint_states, mut claim) = self.routing.assess(request);
        renew(&mut self.snapshot.services, endpoint_states);
        // While anything is amiss, a marker may stay but no new one is published.
        let is_held = self.trouble().is_some() && claim.as_ref() != publisher.claim();
        claim.take_if(|_| is_held);
        let retry = publisher.pursue(claim, request, self.routing.common_port());
        self.routing_changed = is_held || retry.is_some();
        retry
    }

    fn conclude(&self, publisher: &Publisher, told: &ClusterView) -> ClusterView {
        let is_complete = (self.services.is_listed() && self.slices.is_listed())
            && (self.nodes.is_listed() && self.pods.is_listed());
        let (trouble, marker_service) = (self.trouble(), &self.env.marker_service);
        if !is_complete {
            return match (told, trouble) {
                // An outage must not turn a drain that has witnesses into one that does without.
                (ClusterView::Known(snapshot), _) => ClusterView::Known(Snapshot {
                    marker: None,
                    trouble: Some(trouble.unwrap_or("the API is being read anew").into()),
                    ..snapshot.clone()
                }),
                (_, Some(trouble)) => ClusterView::Unavailable(trouble.into()),
                (_, None) => told.clone(),
            };
        }
        if !self.routing.has_marker_service() {
            return ClusterView::Unavailable(format!("there is no Service {marker_service}"));
        }
        let failure = match publisher.failure() {
            Some(Failure::Forbidden(cause)) => return ClusterView::Unavailable(cause.clone()),
            Some(Failure::Passing(cause)) => Some(&**cause),
            None => None,
        };
        ClusterView::Known(Snapshot {
            marker: publisher.in_force().cloned(),
            trouble: trouble.or(failure).map(Into::into),
            ..self.snapshot.clone()
        })
    }
}

/// One watch carries withdrawals and markers alike, in the order in which kube-proxy gets them.
fn mirror_slices(env: &Environment, pod_ips: &[IpAddr]) -> Mirror<Slice> {
    let (pod_ips, node) = (pod_ips.to_vec(), env.node.clone());
    let scope = Scope::Labelled(SERVICE_LABEL.into());
    Mirror::new(&env.api, scope, move |slice| {
        Slice::of(slice, &pod_ips, &node)
    })
}

/// The drain tells by the pointer what has changed.
fn renew<T: PartialEq>(shared: &mut Arc<T>, latest: T) {
    if **shared != latest {
        *shared = Arc::new(latest);
    }
}
