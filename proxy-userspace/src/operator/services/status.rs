//! The status of a request's resource.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::{
    world::{Case, Resource},
    writes::Write,
};
use crate::{
    model::Port,
    operator::{
        Context,
        api::{CommonStatus, Condition, Entrance, IngressServiceStatus, ListenPort, Obstacle},
    },
};

/// `None` if the status already is so.
pub fn write(
    context: &Arc<Context>,
    case: &Case,
    listen_ports: &[Port],
    entrances: Option<Vec<Entrance>>,
    (serving, obstacle): (usize, Option<Obstacle>),
) -> Option<Write> {
    let (request, before) = (&case.request, case.resource.status());
    let ready = match &obstacle {
        None => {
            let how = format!("ProxyGroup {} carries its traffic", request.group);
            Condition::new(Condition::READY, true, "Serving", how)
        }
        Some(it) => Condition::new(Condition::READY, false, it.reason, &it.message),
    };
    let ports = request.ports.iter().zip(listen_ports);
    let ports = ports.map(|(it, listen)| ListenPort {
        protocol: it.protocol,
        port: it.port,
        listen_port: listen.get(),
    });
    let conditions = before.map_or(&[][..], |it| &it.conditions);
    let generation = Some(request.generation);
    let common = CommonStatus {
        observed_generation: generation,
        conditions: Condition::stamped([ready], conditions, generation, Timestamp::now()),
        ports: ports.collect(),
        proxies: serving.try_into().unwrap_or(i32::MAX),
    };
    let (context, name) = (context.clone(), format!("the status of {}", request.key));
    match case.resource.clone() {
        Resource::Egress(resource) => (before != Some(&common)).then(|| {
            let work = async move { context.egress_services.set_status(&resource, &common).await };
            Write::new(name, None, (), work)
        }),
        Resource::Ingress(resource) => {
            // While they are closed, their node ports are kept here to be asked for again.
            let closed = |it: &Entrance| Entrance {
                address: None,
                ..it.clone()
            };
            let last = resource.status.iter().flat_map(|it| &it.entrances);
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
