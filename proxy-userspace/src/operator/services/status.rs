//! The status of a request's resource.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::{
    objects::Route,
    snapshot::{Declared, Resource},
    writes::Write,
};
use crate::{
    model::Port,
    operator::{
        Context,
        api::{
            CommonStatus, Condition, EgressServiceStatus, ExternalPort, IngressServiceStatus,
            ListenPort, NotReady,
        },
        events,
    },
};

/// What has become of a request.
#[derive(Default)]
pub struct Outcome {
    pub is_admitted: bool,
    /// How many proxies carry it.
    pub serving: usize,
    pub source: Option<String>,
    pub not_ready: Option<NotReady>,
}

/// `None` if the status already is so. `wrapped` has the group that the agents should wrap it for.
pub fn write(
    context: &Arc<Context>,
    declared: &Declared,
    listen_ports: &[Port],
    entrances: Option<Vec<ExternalPort>>,
    wrapped: Option<(&str, &Route)>,
    warnings: Option<&Vec<Condition>>,
    outcome: Outcome,
) -> Option<Write> {
    let (request, before) = (&declared.request, declared.resource.status());
    let ready = match &outcome.not_ready {
        None => Condition::serving(&request.group),
        Some(why) => Condition::not_ready(why),
    };
    let ports = request.ports.iter().zip(listen_ports);
    let ports = ports.map(|(asked, listen)| ListenPort {
        protocol: asked.protocol,
        port: asked.port,
        listen_port: listen.get(),
    });
    let before = before.map_or(&[][..], |status| &status.conditions);
    let conditions = [ready]
        .into_iter()
        .chain(warnings.into_iter().flatten().cloned());
    let generation = Some(request.generation);
    let common = CommonStatus {
        observed_generation: generation,
        conditions: Condition::stamped(conditions, before, generation, Timestamp::now()),
        ports: ports.collect(),
        proxies: outcome.serving.try_into().unwrap_or(i32::MAX),
    };
    let notices = events::notices(before, &common.conditions);
    let (context, name) = (context.clone(), format!("the status of {}", request.key));
    match declared.resource.clone() {
        Resource::Egress(resource) => {
            let first = request.ports.first().filter(|_| outcome.is_admitted);
            let (host, namespace) = (&request.owner.name, &request.namespace);
            let status = EgressServiceStatus {
                address: first.map(|first| format!("{host}.{namespace}.svc:{}", first.port)),
                source: outcome.source,
                ..egress(declared, common, wrapped)
            };
            (resource.status.as_ref() != Some(&status)).then(|| {
                let work = async move {
                    (context.report(&context.egress_services, &resource, &status, notices)).await
                };
                Write::new(name, None, (), work)
            })
        }
        Resource::Ingress(resource) => {
            // While they are closed, their node ports are kept here to be asked for again.
            let closed = |entrance: &ExternalPort| ExternalPort {
                address: None,
                ..entrance.clone()
            };
            let last = resource.status.iter().flat_map(|status| &status.entrances);
            let entrances = entrances.unwrap_or_else(|| last.map(closed).collect());
            let status = IngressServiceStatus { common, entrances };
            (resource.status.as_ref() != Some(&status)).then(|| {
                let work = async move {
                    (context.report(&context.ingress_services, &resource, &status, notices)).await
                };
                Write::new(name, None, (), work)
            })
        }
    }
}

/// The agents wrap by this, so a wrapped Service shows its ports as its ClusterIP has them.
pub fn egress(
    declared: &Declared,
    mut common: CommonStatus,
    wrapped: Option<(&str, &Route)>,
) -> EgressServiceStatus {
    let Some((group, route)) = wrapped else {
        return EgressServiceStatus {
            common,
            ..Default::default()
        };
    };
    let ports = route.ports.iter().map(|(claim, listen)| ListenPort {
        protocol: claim.protocol,
        port: claim.port,
        listen_port: listen.get(),
    });
    common.ports = ports.collect();
    let live = declared.cluster_service.as_ref();
    let cluster_ips = live.and_then(|service| service.spec.as_ref()?.cluster_ips.clone());
    EgressServiceStatus {
        common,
        wrapped: true,
        proxy_group: Some(group.to_owned()),
        cluster_ips: cluster_ips.unwrap_or_default(),
        ..Default::default()
    }
}
