//! The driver's side of the endpoint watch, which runs in a task of its own.

use std::{collections::BTreeMap, mem, net::IpAddr};

use tokio::{sync::watch, task::JoinHandle};

use super::{Environment, MarkerPorts};
use crate::{
    drain::decision::{
        HealthCheck, ServicePlan,
        cluster_view::{ClusterView, MarkerRequest, WatchRequest},
    },
    k8s::Cluster,
    model::ServiceName,
};

/// The watch goes on for as long as this value lives, and then deletes its marker.
pub struct EndpointWatch {
    request: watch::Sender<WatchRequest>,
    view: watch::Receiver<ClusterView>,
    is_new: bool,
}

impl EndpointWatch {
    /// The task ends once the markers are deleted. There is none without the API or witnesses.
    pub fn start(
        cluster: &Cluster,
        pod_ips: Vec<IpAddr>,
        services: &[ServicePlan],
        ports: MarkerPorts,
    ) -> (Self, Option<JoinHandle<()>>) {
        let (request, requests) = watch::channel(WatchRequest {
            pod_ips,
            services: checks(services),
            ..WatchRequest::default()
        });
        let (out, view) = watch::channel(ClusterView::Pending);
        let task = match Environment::of(cluster) {
            Ok(env) => Some(tokio::spawn(super::run(env, requests, ports, out))),
            Err(cause) => {
                out.send_replace(ClusterView::Unavailable(cause.into()));
                None
            }
        };
        let is_new = true;
        (
            Self {
                request,
                view,
                is_new,
            },
            task,
        )
    }

    pub fn set_services(&self, services: &[ServicePlan]) {
        self.request.send_if_modified(|request| {
            mem::replace(&mut request.services, checks(services)) != request.services
        });
    }

    pub fn set_marker_request(&self, marker: Option<MarkerRequest>) {
        (self.request)
            .send_if_modified(|request| mem::replace(&mut request.marker, marker) != marker);
    }

    /// The view, if it has changed since the last call.
    pub fn changed(&mut self) -> Option<ClusterView> {
        let has_ended = self.view.has_changed().is_err();
        let latest = self.view.borrow_and_update();
        let has_changed = mem::take(&mut self.is_new) || latest.has_changed();
        match &*latest {
            // Nobody is left to say that the marker is void.
            ClusterView::Pending | ClusterView::Known(_) if has_ended => Some(
                ClusterView::Unavailable("the endpoint watch has failed".into()),
            ),
            latest => has_changed.then(|| latest.clone()),
        }
    }
}

fn checks(services: &[ServicePlan]) -> BTreeMap<ServiceName, HealthCheck> {
    let entry = |service: &ServicePlan| Some((service.name.clone(), service.check.clone()?));
    services.iter().filter_map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_is_told_once_and_does_not_outlive_its_watch() {
        let (task, view) = watch::channel(ClusterView::Pending);
        let mut handle = EndpointWatch {
            request: watch::Sender::default(),
            view,
            is_new: true,
        };
        assert_eq!(
            [handle.changed(), handle.changed()],
            [Some(ClusterView::Pending), None]
        );
        let known = ClusterView::Known(Default::default());
        task.send_replace(known.clone());
        assert_eq!([handle.changed(), handle.changed()], [Some(known), None]);
        drop(task);
        assert!(matches!(
            handle.changed(),
            Some(ClusterView::Unavailable(_))
        ));
    }
}
