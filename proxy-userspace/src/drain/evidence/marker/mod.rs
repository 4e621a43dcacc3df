//! Publishes one marker at a time, and deletes the slices of those that are void.
//!
//! A marker is an endpoint of the marker Service that leads to a `listener` in this Pod. kube-proxy
//! applies EndpointSlices in order, so a node that reaches it has applied the withdrawals before it.
//!
//! OVN-Kubernetes sends all of a Service port's connections to one target port, so the markers of
//! concurrent drains must share theirs. Yet no Pod may use a port twice. So each takes the highest
//! that the others have, or the next that it can, and the others follow it there.

mod listener;

use std::{collections::HashSet, net::IpAddr, sync::Arc, time::Duration};

use backon::{ConstantBuilder, Retryable};
use futures_util::future::join_all;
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
    drain::decision::cluster_view::{Marker, WatchRequest},
    k8s::api::{Error, Outage},
    model::{Family, Port, witness::Token},
};

/// Every kube-proxy in the cluster acts on each marker, so they keep this far apart.
const SPACING: Duration = Duration::from_secs(1);
const PAUSE_WHILE_FORBIDDEN: Duration = Duration::from_secs(10);
/// A watch that has not delivered a marker by then is on a dead connection.
const ECHO_LIMIT: Duration = Duration::from_secs(15);
const DELETE_RETRIES: ConstantBuilder = ConstantBuilder::new()
    .with_delay(Duration::from_millis(500))
    .with_jitter()
    .with_max_times(120);

/// Why the marker that is due is missing.
pub enum Failure {
    Passing(String),
    /// RBAC, a quota or an admission rule stands against it.
    Forbidden(String),
}

struct Published {
    claim: Claim,
    marker: Arc<Marker>,
    slices: Vec<String>,
    since: Instant,
    /// Its own port, or the common one at the time if that was higher.
    port: Port,
    /// Its slices have come back on the watch, so every earlier change has been judged.
    echoed: bool,
    refusal: oneshot::Receiver<Error>,
    /// Dropping these closes the port and has the slices deleted.
    _held: (MarkerListener, oneshot::Sender<()>),
}

pub struct Publisher {
    env: Environment,
    api: Api<EndpointSlice>,
    ports: MarkerPorts,
    current: Option<Published>,
    failure: Option<Failure>,
    not_before: Instant,
    outage: Outage,
    /// The slices that a task has been told to delete, or will be.
    tended: HashSet<String>,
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
            outage: Outage::of("publish a marker".into(), LOSS),
            tended: HashSet::new(),
            tasks: JoinSet::new(),
        }
    }

    pub fn claim(&self) -> Option<&Claim> {
        self.current.as_ref().map(|current| &current.claim)
    }

    pub fn in_force(&self) -> Option<&Arc<Marker>> {
        (self.current.as_ref()).and_then(|current| current.echoed.then_some(&current.marker))
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.failure.as_ref()
    }

    pub fn is_overdue(&self) -> bool {
        (self.current.as_ref())
            .is_some_and(|current| !current.echoed && current.since.elapsed() > ECHO_LIMIT)
    }

    pub fn void(&mut self) {
        if let Some(void) = self.current.take() {
            debug!("marker {} is withdrawn", void.marker.token);
        }
    }

    /// Makes the marker say `due`. Returns the time to try again, if that has to wait.
    pub fn pursue(
        &mut self,
        due: Option<Claim>,
        request: &WatchRequest,
        common_port: Option<Port>,
    ) -> Option<Instant> {
        if due.is_none() {
            (self.failure).take_if(|failure| matches!(failure, Failure::Passing(_)));
        }
        if self.claim() != due.as_ref() {
            self.void();
        }
        let claim = due?;
        if let Some(current) = &self.current
            && request.superseded != Some(current.marker.token)
            && common_port <= Some(current.port)
        {
            return None;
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
                self.failure = Some(Failure::Passing(cause));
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
        let ((refuse, refusal), (hold, released)) = (oneshot::channel(), oneshot::channel());
        let (api, names) = (self.api.clone(), slices.clone());
        self.tended.extend(slices.iter().cloned());
        while self.tasks.try_join_next().is_some() {}
        // One task does both, so that a deletion cannot overtake its creation.
        self.tasks.spawn(async move {
            let params = PostParams::default();
            let created = join_all(objects.iter().map(|slice| api.create(&params, slice))).await;
            let (mut doomed, mut first_error) = (Vec::new(), None);
            for (name, result) in names.into_iter().zip(created) {
                let result = result.map_err(Error::from);
                // After any other error the slice may exist.
                doomed.extend((!result.as_ref().is_err_and(is_forbidden)).then_some(name));
                first_error = first_error.or(result.err());
            }
            if let Some(error) = first_error {
                let _ = refuse.send(error);
            }
            let _ = released.await;
            join_all(doomed.into_iter().map(|name| delete(api.clone(), name))).await;
        });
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
            echoed: false,
            refusal,
            _held: (listener, hold),
        });
    }

    /// Puts the marker in force once all its slices are seen, and voids it if one vanishes.
    pub fn look_for_echo(&mut self, routing: &Routing) {
        let Some(current) = &mut self.current else {
            return;
        };
        let is_seen = |name| routing.own_markers().any(|seen| seen == name);
        match (current.echoed, current.slices.iter().all(is_seen)) {
            (false, true) => {
                let count = current.claim.covers.len();
                info!(
                    services = count,
                    "this Pod is withdrawn, and its marker is published"
                );
                (current.echoed, self.failure) = (true, None);
                self.outage.worked();
            }
            (true, false) => self.void(),
            _ => {}
        }
    }

    /// Deletes the slices that an earlier process left at this Pod's address.
    pub fn sweep(&mut self, routing: &Routing) {
        for name in routing.own_markers() {
            if self.tended.insert(name.clone()) {
                (self.tasks).spawn(delete(self.api.clone(), name.clone()));
            }
        }
    }

    /// Returns when a marker has failed. Dropping the future loses nothing.
    pub async fn failed(&mut self) {
        if let Some(current) = &mut self.current
            && !current.refusal.is_terminated()
            && let Ok(error) = (&mut current.refusal).await
        {
            self.outage.failed(&error);
            let cause = format!("cannot publish the marker: {error}");
            self.failure = Some(if is_forbidden(&error) {
                self.not_before = Instant::now() + PAUSE_WHILE_FORBIDDEN;
                Failure::Forbidden(cause)
            } else {
                Failure::Passing(cause)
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

async fn delete(api: Api<EndpointSlice>, name: String) {
    let params = DeleteParams::default();
    let delete = || async { api.delete_opt(&name, &params).await.map_err(Error::from) };
    if let Err(cause) = delete.retry(DELETE_RETRIES).await {
        warn!("cannot delete EndpointSlice {name}, so it stays until the Pod goes: {cause}");
    }
}
