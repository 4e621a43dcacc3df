//! The status of a request's resource.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::{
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

/// `None` if the status already is so.
pub fn write(
    context: &Arc<Context>,
    declared: &Declared,
    listen_ports: &[Port],
    entrances: Option<Vec<ExternalPort>>,
    (serving, not_ready): (usize, Option<NotReady>),
) -> Option<Write> {
    let (request, before) = (&declared.request, declared.resource.status());
    let ready = match &not_ready {
        None => {
            let how = format!("ProxyGroup {} carries its traffic", request.group);
            Condition::new(Condition::READY, true, "Serving", how)
        }
        Some(why) => Condition::new(Condition::READY, false, why.reason, &why.message),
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
        Resource::Egress(resource) => (before != Some(&common)).then(|| {
            let status = EgressServiceStatus {
                common,
                ..Default::default()
            };
            let work = async move { context.egress_services.set_status(&resource, &status).await };
            Write::new(name, None, (), work)
        }),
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
