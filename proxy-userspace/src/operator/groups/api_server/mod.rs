//! What a group of type `kube-apiserver` has beside its Pods: a `certificate`, and the `objects`
//! that are its config and its Services.

mod certificate;
pub mod objects;

use std::{sync::Arc, time::SystemTime};

use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use serde_json::json;

use self::certificate::Issued;
use crate::operator::{
    Context,
    api::{ApiMode, NotReady, ProxyGroup, ServiceType},
    cache::{self, is_ours},
    external, names,
};

/// What a caller needs to know.
#[derive(Clone, Debug, Default)]
pub struct Access {
    pub url: Option<String>,
    pub ca_bundle: Option<String>,
    pub server_name: Option<String>,
}

/// Does all that can be done, and returns the first thing that keeps the Pods from working.
pub async fn supply(
    context: &Context,
    group: &ProxyGroup,
    pods: &[Arc<Pod>],
    access: &mut Access,
) -> Result<(), NotReady> {
    [
        check_callers(context, group),
        store_config(context, group).await,
        certify(context, group, access).await,
        expose(context, group, pods, access).await,
    ]
    .into_iter()
    .collect()
}

fn check_callers(context: &Context, group: &ProxyGroup) -> Result<(), NotReady> {
    let spec = group.spec.api_server();
    if spec.mode == ApiMode::Noauth {
        return Ok(());
    }
    if context.settings.impersonating_account.is_none() {
        let why = "mode auth needs the account that may impersonate; set the chart's value \
                   operator.apiProxy.allowImpersonation to true, or make a group with mode noauth";
        return Err(NotReady::new("NoImpersonation", why));
    }
    let name = spec.client_ca_secret.as_ref().ok_or_else(|| {
        let why = "kubeAPIServer.clientCASecret: mode auth needs it; name a Secret with a ca.crt";
        NotReady::new("Invalid", why)
    })?;
    given(context, name, &["ca.crt"]).map(drop)
}

async fn store_config(context: &Context, group: &ProxyGroup) -> Result<(), NotReady> {
    let namespace = &context.settings.namespace;
    let text = objects::config(group, namespace).map_err(|why| NotReady::new("Invalid", why))?;
    let metadata = names::config_metadata(group, namespace);
    let map = json!({"metadata": metadata, "data": {names::CONFIG_KEY: text}});
    written(context.config_maps.apply(&map).await).map(drop)
}

async fn certify(
    context: &Context,
    group: &ProxyGroup,
    access: &mut Access,
) -> Result<(), NotReady> {
    let (settings, spec) = (&context.settings, group.spec.api_server());
    if let Some(name) = &spec.tls_secret {
        let secret = given(context, name, &["tls.crt", "tls.key"])?;
        access.ca_bundle = text(&secret, "ca.crt").filter(|pem| !pem.is_empty());
        return Ok(());
    }
    let own = objects::host(group, &settings.namespace);
    let mut hosts = vec![own.clone(), format!("{own}.{}", settings.cluster_domain)];
    hosts.extend(spec.hostnames.iter().cloned());
    let before = context
        .secrets
        .get(&settings.namespace, &objects::tls_secret(group));
    let before = before.map(|secret| Issued::read(|key| text(&secret, key).unwrap_or_default()));
    let issued = before
        .unwrap_or_default()
        .renewed(&hosts, SystemTime::now());
    let issued = issued
        .map_err(|why| NotReady::new("Invalid", format!("kubeAPIServer.hostnames: {why}")))?;
    let secret = json!({
        "metadata": names::suffixed_metadata(group, &settings.namespace, objects::TLS),
        "type": "kubernetes.io/tls",
        "data": issued.data(),
    });
    let stored = written(context.secrets.apply(&secret).await)?;
    access.ca_bundle = stored.and_then(|secret| text(&secret, "ca.crt"));
    access.server_name = Some(own);
    Ok(())
}

async fn expose(
    context: &Context,
    group: &ProxyGroup,
    pods: &[Arc<Pod>],
    access: &mut Access,
) -> Result<(), NotReady> {
    let (services, namespace) = (&context.services, &context.settings.namespace);
    written(services.apply(&objects::service(group, namespace)).await)?;
    let spec = group.spec.api_server();
    let given = spec.hostnames.first();
    let address = if group.spec.service_type() == ServiceType::ClusterIP {
        let old = services.get(namespace, &external::name(&group.name_any()));
        if let Some(old) = old.filter(|service| is_ours(&**service)) {
            written(services.delete(&old).await)?;
        }
        let own = objects::host(group, namespace);
        Some(external::authority(given.unwrap_or(&own), objects::PORT))
    } else {
        let wanted = external::service(group, namespace, vec![objects::port()]);
        let live = written(services.apply(&wanted).await)?;
        live.and_then(|service| {
            external::address(&service, external::ports(&service).next()?, given, pods)
        })
    };
    access.url = address.map(|address| format!("https://{}", address.trim_end_matches(":443")));
    Ok(())
}

/// A Secret that the group names.
fn given(context: &Context, name: &str, keys: &[&str]) -> Result<Arc<Secret>, NotReady> {
    let namespace = &context.settings.namespace;
    let has_keys = |secret: &Arc<Secret>| keys.iter().all(|key| text(secret, key).is_some());
    context
        .secrets
        .get(namespace, name)
        .filter(has_keys)
        .ok_or_else(|| {
            let why = format!(
                "waiting for Secret {namespace}/{name} with {}",
                keys.join(" and ")
            );
            NotReady::new("SecretNotFound", why)
        })
}

fn text(secret: &Secret, key: &str) -> Option<String> {
    String::from_utf8(secret.data.as_ref()?.get(key)?.0.clone()).ok()
}

/// `None` if the cache was behind, which brings another reconcile.
fn written<T>(outcome: Result<T, cache::Error>) -> Result<Option<T>, NotReady> {
    match outcome {
        Err(error) if !error.is_stale() => Err(NotReady::new("WriteFailed", error.to_string())),
        outcome => Ok(outcome.ok()),
    }
}
