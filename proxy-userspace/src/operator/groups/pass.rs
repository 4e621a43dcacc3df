//! One look at a group, and the writes that follow from it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use kube::ResourceExt;
use serde_json::Value;
use tracing::{info, warn};

use super::{
    api_server::{self, Access},
    class, member, objects,
    reports::Reports,
    roll::{self, Member, Size, Step},
    status::Findings,
    template::{Inputs, Template, Version},
};
use crate::operator::{
    Context,
    api::{GroupType, Obstacle, ProxyClassSpec, ProxyGroup},
    cache::{self, Error},
    names,
    proxies::Summary,
};

/// How long a workload that was found invalid is not offered again, unless it changes.
const REFUSAL_STANDS: Duration = Duration::from_secs(300);

/// What one pass leaves for the next. Losing it costs a few requests, and nothing else.
#[derive(Default)]
pub struct Memory {
    reports: Reports,
    refusal: Option<(Value, Obstacle, Instant)>,
}

pub struct Pass<'a> {
    context: &'a Context,
    group: &'a ProxyGroup,
    memory: &'a mut Memory,
    namespace: &'a str,
    /// Of the group's objects.
    name: String,
    pods: Vec<Arc<Pod>>,
    /// The first write that failed. The pass goes on, so that the status is written.
    failure: Option<Error>,
}

impl<'a> Pass<'a> {
    pub fn new(context: &'a Context, group: &'a ProxyGroup, memory: &'a mut Memory) -> Self {
        Self {
            context,
            group,
            memory,
            namespace: &context.settings.namespace,
            name: names::of_group(&group.name_any()),
            pods: context.pods_of(&group.name_any()),
            failure: None,
        }
    }

    pub async fn run(mut self) -> Result<(), Error> {
        let (context, group) = (self.context, self.group);
        let config_map = context.config_maps.get(self.namespace, &self.name);
        let config_map = config_map.as_deref().filter(|it| cache::is_ours(*it));
        let kind = group.spec.r#type;
        self.memory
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
        }
        let outcome = match self.class().and_then(|class| supplied.map(|()| class)) {
            Ok(class) => {
                let inputs = self.inputs(&class);
                let template = inputs.template();
                members = self.members(&template.version);
                self.steer(inputs, &template, &members).await
            }
            Err(obstacle) => Err(obstacle),
        };
        if outcome.is_ok() {
            let budget = objects::budget(group, self.namespace);
            self.note(context.budgets.apply(&budget).await);
        }
        let findings = Findings {
            outcome,
            desired: self.size().count(),
            pods: &self.pods,
            members: &members,
            reports: &self.memory.reports,
            access,
        };
        let status = findings.status(group, self.namespace, Timestamp::now());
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

    fn class(&self) -> Result<ProxyClassSpec, Obstacle> {
        let refuse = |reason, message| Err(Obstacle { reason, message });
        let mut spec = ProxyClassSpec::default();
        if let Some(name) = &self.group.spec.proxy_class {
            let Some(found) = self.context.classes.get("", name) else {
                return refuse("ClassNotFound", format!("waiting for ProxyClass {name}"));
            };
            spec = found.spec.clone();
            let mut faults = class::faults(self.inputs(&spec));
            faults.extend(class::thefts(
                self.inputs(&spec),
                &self.context.secrets.all(),
            ));
            let faults = faults.join(". ");
            if !faults.is_empty() {
                return refuse("InvalidClass", format!("ProxyClass {name}: {faults}"));
            }
        }
        Ok(spec)
    }

    fn members(&self, wanted: &Version) -> Vec<Member> {
        let (reports, now) = (&self.memory.reports, Timestamp::now());
        let read = |pod: &Arc<Pod>| member::read(pod, self.group, wanted, reports.works(pod), now);
        self.pods.iter().filter_map(read).collect()
    }

    fn size(&self) -> Size {
        if !self.group.spec.per_node {
            return Size::Replicas(self.group.spec.replicas.unsigned_abs());
        }
        let set = self.context.daemon_sets.get(self.namespace, &self.name);
        let nodes = set.and_then(|it| Some(it.status.as_ref()?.desired_number_scheduled));
        Size::Nodes(nodes.unwrap_or_default().unsigned_abs())
    }

    async fn steer(
        &mut self,
        inputs: Inputs<'_>,
        template: &Template,
        members: &[Member],
    ) -> Result<Step, Obstacle> {
        // A Pod sizes its table by the config that it starts with.
        let config = self.memory.reports.config.as_ref();
        let fits = |it: &Summary| {
            it.flows.is_none_or(|it| it == inputs.flows()) && it.deadline == inputs.deadline()
        };
        if !config.is_some_and(fits) {
            return Ok(Step::Wait(format!("waiting for ConfigMap {}", self.name)));
        }
        let size = self.size();
        let workload = objects::workload(inputs, template, roll::needed(size, members));
        let is_observed = self.offer(workload).await?;
        self.tend_metrics(inputs).await;
        // Until then a Pod would be made anew from the old template, and the size may be stale.
        if !is_observed || size != self.size() {
            return Ok(Step::Wait(format!("{} is being updated", self.name)));
        }
        let mut step = roll::next(size, members);
        // An upgrade in place turns the Pod unready, which some Service proxies answer with resets.
        if let Step::Upgrade(name) = &step {
            match crate::k8s::service_proxy::resets_unready(self.context.link.client.clone()).await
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
    async fn offer(&mut self, workload: Value) -> Result<bool, Obstacle> {
        if let Some((refused, obstacle, when)) = &self.memory.refusal
            && (*refused == workload && when.elapsed() < REFUSAL_STANDS)
        {
            return Err(obstacle.clone());
        }
        let seen = if self.group.spec.per_node {
            (self.context.daemon_sets.apply(&workload).await).map(|it| {
                it.status.as_ref().and_then(|it| it.observed_generation) == it.metadata.generation
            })
        } else {
            (self.context.stateful_sets.apply(&workload).await).map(|it| {
                it.status.as_ref().and_then(|it| it.observed_generation) == it.metadata.generation
            })
        };
        let error = match seen {
            Ok(is_observed) => return Ok(is_observed),
            Err(error) if error.is_stale() => return Ok(false),
            Err(error) => error,
        };
        let obstacle = Obstacle {
            reason: "WorkloadRefused",
            message: format!("cannot apply {}: {error}", self.name),
        };
        if is_invalid(&error) {
            warn!("ProxyGroup {}: {}", self.group.name_any(), obstacle.message);
            self.memory.refusal = Some((workload, obstacle.clone(), Instant::now()));
        } else {
            self.failure = Some(error);
        }
        Err(obstacle)
    }

    async fn tend_metrics(&mut self, inputs: Inputs<'_>) {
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
        let Some(pod) = self.pods.iter().find(|it| it.name_any() == *name) else {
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
        let error = outcome.err().filter(|it| !it.is_stale())?;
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
