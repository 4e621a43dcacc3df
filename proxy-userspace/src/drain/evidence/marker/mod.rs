//! Publishes one marker at a time, and deletes the slices of those that are void.
//!
//! A marker is an endpoint of the marker Service that leads to a `listener` in this Pod. kube-proxy
//! applies EndpointSlices in order, so a node that reaches it has applied the withdrawals before it.
//!
//! A watch can die in silence, and then hides a withdrawal that is undone. So both the creation of
//! a marker and, just before a `safe` exit, its deletion must come back on the watch of slices.
//! Every earlier change has then been judged.
//!
//! OVN-Kubernetes sends all of a Service port's connections to one target port, so the markers of
//! concurrent drains must share theirs. Yet no Pod may use a port twice. So each takes the highest
//! that the others have, or the next that it can, and the others follow it there.

mod listener;

use std::{collections::HashSet, net::IpAddr, sync::Arc, time::Duration};

use backon::{ConstantBuilder, Retryable};
use futures_util::{FutureExt, future::join_all};
use k8s_openapi::{
    api::discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, PostParams},
};
use listener::MarkerListener;
pub use listener::MarkerPorts;

use tokio::{sync::oneshot, task::JoinSet, time::Instant};
use tracing::{debug, info, warn};

use super::endpoints::{
    Environment, LOSS,
    objects::SERVICE_LABEL,
    routing::{Claim, Routing},
};
use crate::{
    drain::decision::cluster_view::{Marker, MarkerRequest, WatchRequest},
    k8s::api::{Error, Outage},
    model::{Family, Port, witness::Token},
};

/// Every kube-proxy in the cluster acts on each marker, so they keep this far apart.
const SPACING: Duration = Duration::from_secs(1);
const PAUSE_WHILE_FORBIDDEN: Duration = Duration::from_secs(10);
/// A watch that has not delivered one of our writes by then is on a dead connection.
const WATCH_DELAY_LIMIT: Duration = Duration::from_secs(15);
const DELETE_RETRIES: ConstantBuilder = ConstantBuilder::new()
    .with_delay(Duration::from_millis(500))
    .with_jitter()
    .with_max_times(120);

/// Why the marker that is due is missing.
pub enum Failure {
    Transient(String),
    /// RBAC, a quota or an admission rule stands against it.
    Forbidden(String),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// Its slices have yet to show on the watch.
    Creating,
    InForce,
    /// Their deletion has yet to. The marker stays in force for the nodes that have seen it.
    Deleting,
    Verified,
}

enum WriteError {
    Create(Error),
    Delete(Error),
}

struct Published {
    claim: Claim,
    marker: Arc<Marker>,
    slices: Vec<String>,
    stage: Stage,
    /// When the last write was asked for.
    since: Instant,
    /// Its own port, or the common one at the time if that was higher.
    port: Port,
    error: oneshot::Receiver<WriteError>,
    /// Dropping it has the slices deleted.
    keep_slices: Option<oneshot::Sender<()>>,
    _listener: MarkerListener,
}

pub struct Publisher {
    env: Environment,
    api: Api<EndpointSlice>,
    ports: MarkerPorts,
    current: Option<Published>,
    failure: Option<Failure>,
    not_before: Instant,
    /// With no right to delete a marker, none can be verified, so no more are published.
    cannot_delete: bool,
    outage: Outage,
    /// The slices that a task has been told to delete, or will be.
    to_delete: HashSet<String>,
    tasks: JoinSet<()>,
}

impl Publisher {
    pub fn new(env: Environment, ports: MarkerPorts) -> Self {
        Self {
            api: Api::default_namespaced(env.client.clone()),
            env,
            ports,
            current: None,
            failure: None,
            not_before: Instant::now(),
            cannot_delete: false,
            outage: Outage::of("publish a marker".into(), LOSS),
            to_delete: HashSet::new(),
            tasks: JoinSet::new(),
        }
    }

    pub fn claim(&self) -> Option<&Claim> {
        self.current.as_ref().map(|current| &current.claim)
    }

    pub fn in_force(&self) -> Option<&Arc<Marker>> {
        (self.current.as_ref())
            .and_then(|current| (current.stage >= Stage::InForce).then_some(&current.marker))
    }

    pub fn is_being_verified(&self) -> bool {
        (self.current.as_ref()).is_some_and(|current| current.stage >= Stage::Deleting)
    }

    pub fn is_verified(&self) -> bool {
        (self.current.as_ref()).is_some_and(|current| current.stage == Stage::Verified)
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    pub fn is_overdue(&self) -> bool {
        (self.current.as_ref()).is_some_and(|current| {
            matches!(current.stage, Stage::Creating | Stage::Deleting)
                && current.since.elapsed() > WATCH_DELAY_LIMIT
        })
    }

    pub fn void(&mut self) {
        if let Some(void) = self.current.take() {
            debug!("marker {} is withdrawn", void.marker.token);
        }
    }

    /// Makes the marker say `due`. Returns the time to try again, if that has to wait.
    pub fn reconcile(
        &mut self,
        due: Option<Claim>,
        request: &WatchRequest,
        common_port: Option<Port>,
    ) -> Option<Instant> {
        if due.is_none() {
            (self.failure).take_if(|failure| matches!(failure, Failure::Transient(_)));
        }
        if self.claim() != due.as_ref() {
            self.void();
        }
        let claim = due.filter(|_| !self.cannot_delete)?;
        if let Some(current) = &mut self.current {
            let token = current.marker.token;
            if request.marker == Some(MarkerRequest::Verify(token))
                && current.stage == Stage::InForce
            {
                (current.stage, current.since) = (Stage::Deleting, Instant::now());
                current.keep_slices = None;
            }
            let must_move = common_port > Some(current.port) && current.stage < Stage::Deleting;
            if !must_move && request.marker != Some(MarkerRequest::Replace(token)) {
                return None;
            }
        }
        if Instant::now() < self.not_before {
            return Some(self.not_before);
        }
        self.not_before = Instant::now() + SPACING;
        let series = self.current.as_ref().map(|current| current.marker.series);
        self.void();
        match self.ports.open(common_port) {
            Ok(listener) => self.publish(claim, listener, series, common_port, &request.pod_ips),
            Err(cause) => {
                let cause = format!("cannot open a port for the marker: {cause}");
                self.failure = Some(Failure::Transient(cause));
            }
        }
        self.current.is_none().then_some(self.not_before)
    }

    fn publish(
        &mut self,
        claim: Claim,
        listener: MarkerListener,
        series: Option<Token>,
        common_port: Option<Port>,
        pod_ips: &[IpAddr],
    ) {
        let address = |&family| pod_ips.iter().find(|&&ip| Family::of(ip) == family);
        let objects: Vec<_> = (claim.families.iter().filter_map(address))
            .map(|&address| slice(&self.env, &claim, &listener, address))
            .collect();
        let slices: Vec<_> = objects.iter().map(ResourceExt::name_any).collect();
        let ((fail, error), (keep_slices, dropped)) = (oneshot::channel(), oneshot::channel());
        self.to_delete.extend(slices.iter().cloned());
        while self.tasks.try_join_next().is_some() {}
        (self.tasks).spawn(create_then_delete(self.api.clone(), objects, dropped, fail));
        self.current = Some(Published {
            marker: Arc::new(Marker {
                token: listener.token,
                series: series.unwrap_or(listener.token),
                is_serving: claim.is_serving,
                families: claim.families.iter().copied().collect(),
                covers: claim.covers.clone(),
                has_external_service: claim.has_external_service,
            }),
            claim,
            slices,
            since: Instant::now(),
            port: common_port.map_or(listener.port, |port| port.max(listener.port)),
            stage: Stage::Creating,
            error,
            keep_slices: Some(keep_slices),
            _listener: listener,
        });
    }

    /// Moves the marker on as its writes show on the watch, and voids it if a slice vanishes.
    pub fn observe(&mut self, routing: &Routing) {
        let Some(current) = &mut self.current else {
            return;
        };
        let is_seen = |name| routing.own_markers().any(|seen| seen == name);
        match current.stage {
            Stage::Creating if current.slices.iter().all(is_seen) => {
                let count = current.claim.covers.len();
                info!(
                    services = count,
                    "this Pod is withdrawn, and its marker is published"
                );
                (current.stage, self.failure) = (Stage::InForce, None);
                self.outage.worked();
            }
            Stage::InForce if !current.slices.iter().all(is_seen) => self.void(),
            Stage::Deleting if !current.slices.iter().any(is_seen) => {
                current.stage = Stage::Verified
            }
            _ => {}
        }
    }

    /// Deletes the slices that an earlier process left at this Pod's address.
    pub fn delete_leftovers(&mut self, routing: &Routing) {
        for name in routing.own_markers() {
            if self.to_delete.insert(name.clone()) {
                (self.tasks).spawn(delete(self.api.clone(), name.clone()).map(drop));
            }
        }
    }

    /// Returns when a marker has failed. Dropping the future loses nothing.
    pub async fn failed(&mut self) {
        if let Some(current) = &mut self.current
            && !current.error.is_terminated()
            && let Ok(error) = (&mut current.error).await
        {
            let (verb, error) = match error {
                WriteError::Create(error) => ("publish", error),
                WriteError::Delete(error) => {
                    self.cannot_delete = is_forbidden(&error);
                    ("delete", error)
                }
            };
            self.outage.failed(&error);
            let cause = format!("cannot {verb} the marker: {error}");
            self.failure = Some(if is_forbidden(&error) {
                self.not_before = Instant::now() + PAUSE_WHILE_FORBIDDEN;
                Failure::Forbidden(cause)
            } else {
                Failure::Transient(cause)
            });
            return self.void();
        }
        std::future::pending().await
    }

    /// Returns once no slice is left.
    pub async fn close(mut self) {
        self.void();
        while self.tasks.join_next().await.is_some() {}
    }
}

fn is_forbidden(error: &Error) -> bool {
    matches!(
        error,
        Error::Refused {
            code: 400 | 403 | 422,
            ..
        }
    )
}

/// The Pod owns it, so that it goes with the Pod after a SIGKILL.
fn slice(
    env: &Environment,
    claim: &Claim,
    listener: &MarkerListener,
    address: IpAddr,
) -> EndpointSlice {
    let family = Family::of(address).to_string();
    let (service, tag) = (&env.marker_service, listener.token.0 as u64);
    let labels = [
        (SERVICE_LABEL, service.as_str()),
        ("endpointslice.kubernetes.io/managed-by", "outfall"),
    ];
    let owner = env.own.uid.get().map(|uid| OwnerReference {
        api_version: "v1".into(),
        kind: "Pod".into(),
        name: env.pod.clone(),
        uid: uid.clone(),
        ..OwnerReference::default()
    });
    EndpointSlice {
        metadata: ObjectMeta {
            name: Some(format!("{service}-{tag:016x}-{}", family.to_lowercase())),
            labels: Some(labels.map(|(key, value)| (key.into(), value.into())).into()),
            owner_references: Some(Vec::from_iter(owner)),
            ..ObjectMeta::default()
        },
        address_type: family,
        ports: Some(vec![EndpointPort {
            name: Some(claim.port.clone()),
            protocol: Some("TCP".into()),
            port: Some(listener.port.get().into()),
            app_protocol: None,
        }]),
        endpoints: vec![Endpoint {
            addresses: vec![address.to_string()],
            conditions: Some(EndpointConditions {
                ready: Some(true),
                ..EndpointConditions::default()
            }),
            node_name: Some(env.node.clone()),
            ..Endpoint::default()
        }],
    }
}

/// One task does both, so that a deletion cannot overtake its creation.
async fn create_then_delete(
    api: Api<EndpointSlice>,
    slices: Vec<EndpointSlice>,
    dropped: oneshot::Receiver<()>,
    fail: oneshot::Sender<WriteError>,
) {
    let mut fail = Some(fail);
    let mut report = |error| drop(fail.take().map(|fail| fail.send(error)));
    let params = PostParams::default();
    let created = join_all(slices.iter().map(|slice| api.create(&params, slice))).await;
    let mut names = Vec::new();
    for (slice, result) in slices.iter().zip(created) {
        let error = result.err().map(Error::from);
        // After any other error the slice may exist.
        if !error.as_ref().is_some_and(is_forbidden) {
            names.push(slice.name_any());
        }
        error
            .map(WriteError::Create)
            .into_iter()
            .for_each(&mut report);
    }
    let _ = dropped.await;
    let deleted = join_all(names.into_iter().map(|name| delete(api.clone(), name))).await;
    let errors = deleted.into_iter().filter_map(Result::err);
    errors.map(WriteError::Delete).for_each(report);
}

async fn delete(api: Api<EndpointSlice>, name: String) -> Result<(), Error> {
    let params = DeleteParams::default();
    let delete = || async { api.delete_opt(&name, &params).await.map_err(Error::from) };
    let deleted = delete
        .retry(DELETE_RETRIES)
        .when(|error| !is_forbidden(error))
        .await;
    deleted.map(drop).inspect_err(|cause| {
        warn!("cannot delete EndpointSlice {name}, so it stays until the Pod goes: {cause}");
    })
}
