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
    },
};

/// `None` if the status already is so. `wrapped` has the group that the agents should wrap it for.
pub fn write(
    context: &Arc<Context>,
    declared: &Declared,
    listen_ports: &[Port],
    entrances: Option<Vec<ExternalPort>>,
    wrapped: Option<(&str, &Route)>,
    (serving, not_ready): (usize, Option<NotReady>),
) -> Option<Write> {
    let (request, before) = (&declared.request, declared.resource.status());
    let ready = match &not_ready {
        None => Condition::serving(&request.group),
        Some(why) => Condition::not_ready(why),
    };
    let ports = request.ports.iter().zip(listen_ports);
    let ports = ports.map(|(asked, listen)| ListenPort {
        protocol: asked.protocol,
        port: asked.port,
        listen_port: listen.get(),
    });
    let conditions = before.map_or(&[][..], |status| &status.conditions);
    let generation = Some(request.generation);
    let common = CommonStatus {
        observed_generation: generation,
        conditions: Condition::stamped([ready], conditions, generation, Timestamp::now()),
        ports: ports.collect(),
        proxies: serving.try_into().unwrap_or(i32::MAX),
    };
    let (context, name) = (context.clone(), format!("the status of {}", request.key));
    match declared.resource.clone() {
        Resource::Egress(resource) => {
            let status = egress(declared, common, wrapped);
            (resource.status.as_ref() != Some(&status)).then(|| {
                let work =
                    async move { context.egress_services.set_status(&resource, &status).await };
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
                    context
                        .ingress_services
                        .set_status(&resource, &status)
                        .await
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
    }
}
