//! Tells the Service proxies that differ from kube-proxy by their DaemonSets.
//!
//! Whether turning unready resets a Pod's connections cannot be tried out without losing them.

use std::time::Duration;

use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::Container};
use kube::{Api, Client, api::ListParams};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::info;

use super::{
    Facts,
    api::{Error, Outage, TIME_LIMIT},
    objects::pod_template,
};
use crate::model::drain::ServiceProxy;

const LOSS: &str = "the Service proxy is taken to act as kube-proxy does";
const PAUSE: Duration = Duration::from_secs(600);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// Anywhere else, a team could change everyone's drains by naming a DaemonSet.
const NAMESPACES: [&str; 4] = ["kube-system", "kube-router", "cilium", "cilium-system"];
/// From this release on, Cilium keeps an unready backend for its open connections.
const CILIUM_KEEPS_UNREADY: [u32; 3] = [1, 18, 5];

pub(super) async fn follow(client: Client, facts: watch::Sender<Facts>) {
    let job = "list the DaemonSets cilium and kube-router";
    let mut outage = Outage::of(job.into(), LOSS);
    loop {
        let pause = match read(&client).await {
            Ok(proxy) => {
                outage.worked();
                if facts.borrow().service_proxy != proxy {
                    info!(?proxy, "found how the Service proxy acts");
                    facts.send_modify(|facts| facts.service_proxy = proxy);
                }
                PAUSE
            }
            Err(cause) => {
                outage.failed(&cause);
                PAUSE_AFTER_FAILURE
            }
        };
        // With jitter, so that proxies do not call in step.
        sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
    }
}

/// Whether a Pod that turns unready loses its connections. With no right to ask, it does not.
pub async fn resets_unready(client: Client) -> Result<bool, String> {
    match timeout(TIME_LIMIT, read(&client))
        .await
        .unwrap_or(Err(Error::Silent))
    {
        Ok(proxy) => Ok(proxy.resets_unready),
        Err(Error::Refused { code: 403, .. }) => Ok(false),
        Err(cause) => Err(format!("cannot tell which Service proxy runs: {cause}")),
    }
}

async fn read(client: &Client) -> Result<ServiceProxy, Error> {
    let api = Api::<DaemonSet>::all(client.clone());
    let mut found = Vec::new();
    for name in ["cilium", "kube-router"] {
        let params = ListParams::default().fields(&format!("metadata.name={name}"));
        found.extend(api.list(&params.match_any()).await?.items);
    }
    Ok(judge(&found))
}

fn judge(daemon_sets: &[DaemonSet]) -> ServiceProxy {
    let mut proxy = ServiceProxy::default();
    for daemon_set in daemon_sets {
        let namespace = daemon_set.metadata.namespace.as_deref().unwrap_or_default();
        let agent = pod_template(daemon_set).and_then(|pod| pod.containers.first());
        let Some(agent) = agent.filter(|_| NAMESPACES.contains(&namespace)) else {
            continue;
        };
        if daemon_set.metadata.name.as_deref() == Some("cilium") {
            proxy.resets_unready |=
                release(agent).is_some_and(|release| release < CILIUM_KEEPS_UNREADY);
        } else if flag(agent, "--run-service-proxy") != Some(false) {
            proxy.routes_to_terminating = true;
            proxy.resets_unready |= flag(agent, "--ipvs-graceful-termination") != Some(true);
        }
    }
    proxy
}

/// From a tag such as `v1.17.7` or `1.17.7-2`, which a digest may follow.
fn release(agent: &Container) -> Option<[u32; 3]> {
    let (_, tag) = agent.image.as_ref()?.split('@').next()?.rsplit_once(':')?;
    let mut numbers = tag.trim_start_matches('v').split(['.', '-', '_']);
    let mut next = || numbers.next()?.parse().ok();
    Some([next()?, next()?, next()?])
}

/// A boolean flag as Go reads it: the last one counts.
fn flag(agent: &Container, name: &str) -> Option<bool> {
    let mut words = agent.command.iter().chain(&agent.args).flatten().rev();
    words.find_map(|word| match word.strip_prefix(name)? {
        "" => Some(true),
        rest => Some(rest.strip_prefix('=')?.starts_with(['1', 't', 'T'])),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn traits(namespace: &str, name: &str, container: Value) -> (bool, bool) {
        let object = json!({
            "metadata": {"namespace": namespace, "name": name},
            "spec": {"template": {"spec": {"containers": [container]}}},
        });
        let proxy = judge(&[from_value(object).unwrap()]);
        (proxy.routes_to_terminating, proxy.resets_unready)
    }

    #[test]
    fn kube_router_is_judged_by_its_flags_and_only_in_a_system_namespace() {
        let with = |args: &[&str]| traits("kube-system", "kube-router", json!({"args": args}));
        assert_eq!(with(&[]), (true, true));
        assert_eq!(with(&["--ipvs-graceful-termination=false"]), (true, true));
        assert_eq!(with(&["--ipvs-graceful-termination"]), (true, false));
        assert_eq!(with(&["--run-service-proxy=false"]), (false, false));
        assert_eq!(traits("team", "kube-router", json!({})), (false, false));
    }

    #[test]
    fn cilium_is_judged_by_its_tag() {
        for (image, resets) in [
            ("cilium/cilium:v1.17.9@sha256:0a", true),
            ("registry.test:5000/cilium:1.18.2-1", true),
            ("cilium/cilium:v1.18.5", false),
            ("cilium/cilium:v1.20.0-rc.1", false),
            ("registry.test:5000/cilium@sha256:0a", false),
        ] {
            let found = traits("kube-system", "cilium", json!({"image": image}));
            assert_eq!(found, (false, resets), "{image}");
        }
    }
}
