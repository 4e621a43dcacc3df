//! One reconcile of a group: what it reads, and the writes that follow.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::{ByteString, api::core::v1::Pod, jiff::Timestamp};
use kube::ResourceExt;
use serde_json::Value;
use tracing::{info, warn};

use super::{
    api_server::{self, Access},
    class, floating, key, member, objects,
    reports::Reports,
    roll::{self, Member, Size, Step},
    status::Observed,
    template::{Inputs, Template, Version},
};
use crate::operator::{
    Context,
    api::{GroupType, NotReady, ProxyClassSpec, ProxyGroup},
    cache::{self, Error},
    names,
    proxies::Summary,
};

/// How long a workload that was found invalid is not offered again, unless it changes.
const REFUSAL_STANDS: Duration = Duration::from_secs(300);

/// What one reconcile leaves for the next. Losing it costs a few requests.
#[derive(Default)]
pub struct State {
    reports: Reports,
    refusal: Option<(Value, NotReady, Instant)>,
    key: Option<ByteString>,
}

/// A stale write is no failure: the watch will bring the newer object.
pub async fn reconcile(
    context: &Context,
    group: &ProxyGroup,
    state: &mut State,
) -> Result<(), Error> {
    if group.metadata.deletion_timestamp.is_some() {
        return Ok(());
    }
    let start = Instant::now();
    let reconciler = Reconciler {
        context,
        group,
        state,
        namespace: &context.settings.namespace,
        name: names::of_group(&group.name_any()),
        pods: context.pods_of(&group.name_any()),
        failure: None,
    };
    let failure = reconciler
        .run()
        .await
        .err()
        .filter(|error| !error.is_stale());
    let metrics = &context.kube.metrics;
    metrics.count_reconcile("groups", start.elapsed(), failure.is_none());
    failure.map_or(Ok(()), Err)
}

struct Reconciler<'a> {
    context: &'a Context,
    group: &'a ProxyGroup,
    state: &'a mut State,
    namespace: &'a str,
    /// Of the group's objects.
    name: String,
    pods: Vec<Arc<Pod>>,
    /// The first write that failed. The reconcile goes on, so that the status is written.
    failure: Option<Error>,
}

impl<'a> Reconciler<'a> {
    async fn run(mut self) -> Result<(), Error> {
        let (context, group) = (self.context, self.group);
        let config_map = context.config_maps.get(self.namespace, &self.name);
        let config_map = config_map.as_deref().filter(|map| cache::is_ours(*map));
        let kind = group.spec.r#type;
        self.state
            .reports
            .refresh(kind, config_map, &self.pods)
            .await;
        // The gateways may have been slow to answer.
        self.pods = context.pods_of(&group.name_any());

        let mut members = Vec::new();
        // Whatever the class, so that a grant can be revoked and a certificate renewed.
        let (mut access, mut supplied) = (None, Ok(()));
        if kind == GroupType::KubeApiserver {
            let access = access.insert(Access::default());
            supplied = api_server::supply(context, group, &self.pods, access).await;
        } else if group.spec.host_network {
            supplied = key::supply(context, group, &mut self.state.key).await;
        }
        let outcome = match self.class().and_then(|class| supplied.map(|()| class)) {
            Ok(class) => {
                let inputs = self.inputs(&class);
                let template = inputs.template();
                members = self.members(&template.version);
                self.roll_out(inputs, &template, &members).await
            }
            Err(not_ready) => Err(not_ready),
        };
        if outcome.is_ok() {
            let budget = objects::budget(group, self.namespace, self.size());
            self.note(context.budgets.apply(&budget).await);
        }
        let observed = Observed {
            outcome,
            desired: self.size().count(),
            pods: &self.pods,
            members: &members,
            reports: &self.state.reports,
            access,
            withheld: context.withheld.borrow().get(&group.name_any()).cloned(),
        };
        let status = observed.status(group, self.namespace, Timestamp::now());
        context.groups.set_status(group, &status).await?;
        self.failure.map_or(Ok(()), Err)
    }

    fn inputs<'c>(&self, class: &'c ProxyClassSpec) -> Inputs<'c>
    where
        'a: 'c,
    {
        Inputs {
            settings: &self.context.settings,
            group: self.group,
            class,
        }
    }

    fn class(&self) -> Result<ProxyClassSpec, NotReady> {
        let Some(name) = &self.group.spec.proxy_class else {
            return Ok(ProxyClassSpec::default());
        };
        let missing = || NotReady::new("ClassNotFound", format!("waiting for ProxyClass {name}"));
        let class = self.context.classes.get("", name).ok_or_else(missing)?;
        let inputs = self.inputs(&class.spec);
        let mut faults = class::faults(inputs);
        faults.extend(class::token_leaks(inputs, &self.context.secrets.all()));
        if faults.is_empty() {
            return Ok(class.spec.clone());
        }
        let why = format!("ProxyClass {name}: {}", faults.join(". "));
        Err(NotReady::new("InvalidClass", why))
    }

    fn members(&self, wanted: &Version) -> Vec<Member> {
        let (reports, now) = (&self.state.reports, Timestamp::now());
        let read = |pod: &Arc<Pod>| {
            let duty = floating::duty(pod, &reports.floating);
            member::read(pod, self.group, wanted, reports.works(pod), duty, now)
        };
        self.pods.iter().filter_map(read).collect()
    }

    fn size(&self) -> Size {
        if !self.group.spec.per_node {
            return Size::Replicas(self.group.spec.replicas.unsigned_abs());
        }
        let set = self.context.daemon_sets.get(self.namespace, &self.name);
        let nodes = set.and_then(|set| Some(set.status.as_ref()?.desired_number_scheduled));
        Size::Nodes(nodes.unwrap_or_default().unsigned_abs())
    }

    async fn roll_out(
        &mut self,
        inputs: Inputs<'_>,
        template: &Template,
        members: &[Member],
    ) -> Result<Step, NotReady> {
        // A Pod sizes its table by the config that it starts with.
        let config = self.state.reports.config.as_ref();
        let fits = |config: &Summary| {
            config.flows.is_none_or(|flows| flows == inputs.flows())
                && config.deadline == inputs.deadline()
        };
        if !config.is_some_and(fits) {
            return Ok(Step::Wait(format!("waiting for ConfigMap {}", self.name)));
        }
        let size = self.size();
        let workload = objects::workload(inputs, template, roll::needed(size, members));
        let is_observed = self.apply_workload(workload).await?;
        self.apply_metrics_service(inputs).await;
        // Until then a Pod would be made anew from the old template, and the size may be stale.
        if !is_observed || size != self.size() {
            return Ok(Step::Wait(format!("{} is being updated", self.name)));
        }
        let mut step = roll::next(size, members);
        // An upgrade in place turns the Pod unready, which some Service proxies answer with resets.
        if let Step::Upgrade(name) = &step {
            match crate::k8s::service_proxy::resets_unready(self.context.kube.client.clone()).await
            {
                Ok(true) => step = Step::Replace(name.clone()),
                Ok(false) => {}
                Err(cause) => step = Step::Wait(cause),
            }
        }
        let taken = self.take(&step, &template.version.image).await;
        Ok(match self.note(taken) {
            Some(cause) => Step::Stalled(format!("cannot roll: {cause}")),
            None => step,
        })
    }

    /// Applies the workload, and tells whether its controller has seen it as it is now.
    async fn apply_workload(&mut self, workload: Value) -> Result<bool, NotReady> {
        if let Some((refused, not_ready, when)) = &self.state.refusal
            && (*refused == workload && when.elapsed() < REFUSAL_STANDS)
        {
            return Err(not_ready.clone());
        }
        let seen = if self.group.spec.per_node {
            (self.context.daemon_sets.apply(&workload).await).map(|set| {
                set.status
                    .as_ref()
                    .and_then(|status| status.observed_generation)
                    == set.metadata.generation
            })
        } else {
            (self.context.stateful_sets.apply(&workload).await).map(|set| {
                set.status
                    .as_ref()
                    .and_then(|status| status.observed_generation)
                    == set.metadata.generation
            })
        };
        let error = match seen {
            Ok(is_observed) => return Ok(is_observed),
            Err(error) if error.is_stale() => return Ok(false),
            Err(error) => error,
        };
        let why = format!("cannot apply {}: {error}", self.name);
        let not_ready = NotReady::new("WorkloadRefused", why);
        if is_invalid(&error) {
            warn!(
                "ProxyGroup {}: {}",
                self.group.name_any(),
                not_ready.message
            );
            self.state.refusal = Some((workload, not_ready.clone(), Instant::now()));
        } else {
            self.failure = Some(error);
        }
        Err(not_ready)
    }

    async fn apply_metrics_service(&mut self, inputs: Inputs<'_>) {
        let services = &self.context.services;
        if let Some(service) = objects::metrics(inputs) {
            self.note(services.apply(&service).await);
        } else if let Some(old) = services.get(self.namespace, &objects::metrics_name(self.group))
            && cache::is_ours(&*old)
        {
            self.note(services.delete(&old).await);
        }
    }

    async fn take(&self, step: &Step, image: &str) -> Result<(), Error> {
        let (Step::Upgrade(name) | Step::Replace(name)) = step else {
            return Ok(());
        };
        let Some(pod) = self.pods.iter().find(|pod| pod.name_any() == *name) else {
            return Ok(());
        };
        let pods = &self.context.pods;
        if matches!(step, Step::Replace(_)) {
            info!("replacing Pod {name}");
            return pods.delete(pod).await;
        }
        info!("upgrading Pod {name} in place, to {image}");
        let patch = member::upgrade(pod, image, Timestamp::now());
        let upgraded = pods.patch(pod, patch).await?;
        match member::admission(pod, &upgraded, image) {
            Some(patch) => pods.patch(&upgraded, patch).await.map(drop),
            None => Ok(()),
        }
    }

    /// Keeps a write's failure, and returns its cause unless a fresher cache will cure it.
    fn note<T>(&mut self, outcome: Result<T, Error>) -> Option<String> {
        let error = outcome.err().filter(|error| !error.is_stale())?;
        let cause = error.to_string();
        self.failure.get_or_insert(error);
        Some(cause)
    }
}

/// An apply answers a field that is unknown, or of the wrong type, with a 500.
fn is_invalid(error: &Error) -> bool {
    match error {
        Error::Refused { code: 500, message } => message.contains("typed patch"),
        Error::Refused { code, .. } => [400, 422].contains(code),
        _ => false,
    }
}
