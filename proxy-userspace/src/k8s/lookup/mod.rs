//! Single reads of Pods, for a command that runs in a Pod or beside a kubeconfig.

mod client;
mod kubeconfig;
pub mod yaml;

use std::{collections::BTreeMap, net::IpAddr, path::Path};

use client::Settings;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use hyper::Uri;
use kube::{
    Client, Config,
    api::{GetParams, ListParams},
    core::Request,
};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use tower::service_fn;

use super::{api, objects::Owner, retry_after::RetryAfter};
use crate::{model::container::Container, net::tls::Trust};

const PODS_A_PAGE: u32 = 500;
/// kubelet's digest of a static Pod's manifest, which it copies to the mirror Pod.
const CONFIG_HASH: &str = "kubernetes.io/config.hash";

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Asking again cannot help.
    #[error("{0}")]
    Lasting(String),
    #[error("{0}")]
    Passing(String),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        if let Some(cause) = client::plugin_fault(&error) {
            return Self::Passing(cause);
        }
        match api::Error::from(error) {
            error @ api::Error::Refused { code: 400, .. } => lasting(error),
            error => Self::Passing(error.to_string()),
        }
    }
}

fn lasting(cause: impl ToString) -> Error {
    Error::Lasting(cause.to_string())
}

/// The Pods of one namespace. Callers set their own time limits.
#[derive(Clone)]
pub struct Pods {
    client: Shared<BoxFuture<'static, Result<Client, Error>>>,
    retry_after: RetryAfter,
    server: String,
    path: String,
    daemon_sets: String,
    in_cluster: bool,
}

impl Pods {
    /// Reads `kubeconfig`, else `$KUBECONFIG` or `~/.kube/config`, else the Pod's service account.
    /// It sends nothing, and runs no credential plugin.
    pub async fn open(kubeconfig: Option<&Path>, namespace: Option<&str>) -> Result<Self, Error> {
        Self::open_in(kubeconfig, None, namespace).await
    }

    /// The same, in a context other than the current one.
    pub async fn open_in(
        kubeconfig: Option<&Path>,
        context: Option<&str>,
        namespace: Option<&str>,
    ) -> Result<Self, Error> {
        if let Some(context) = kubeconfig::load(kubeconfig, context).map_err(lasting)? {
            return Self::of_context(context, namespace);
        }
        let mut config = Config::incluster().map_err(|cause| {
            lasting(format!(
                "there is no kubeconfig and no service account ({cause}); give --kubeconfig"
            ))
        })?;
        config.default_retry = false;
        let own = config.clone();
        Ok(Self {
            in_cluster: true,
            ..Self::new(&config, namespace, || own.try_into())
        })
    }

    /// With a kubeconfig's credentials, but at another of its cluster's servers. That is verified
    /// by `trust`, or else as the kubeconfig's own server would be.
    pub fn open_at(kubeconfig: &Path, server: Uri, trust: Option<Trust>) -> Result<Self, Error> {
        let context = kubeconfig::load(Some(kubeconfig), None).map_err(lasting)?;
        let mut context = context.ok_or_else(|| lasting("there is no kubeconfig"))?;
        let usual = std::mem::replace(&mut context.server, server);
        let name = usual
            .host()
            .map(|host| host.trim_matches(['[', ']']).to_owned());
        let cluster = &mut context.cluster;
        (cluster.tls_server_name, cluster.proxy_url) =
            (cluster.tls_server_name.take().or(name), None);
        let settings = Settings::new(context, trust)
            .map_err(in_kubeconfig)?
            .direct();
        Ok(Self::new(&settings.config.clone(), None, || {
            settings.client()
        }))
    }

    fn of_context(context: kubeconfig::Context, namespace: Option<&str>) -> Result<Self, Error> {
        let settings = Settings::new(context, None).map_err(in_kubeconfig)?;
        Ok(Self::new(&settings.config.clone(), namespace, || {
            settings.client()
        }))
    }

    fn new(
        config: &Config,
        namespace: Option<&str>,
        make: impl FnOnce() -> kube::Result<Client> + Send + 'static,
    ) -> Self {
        let (path, daemon_sets) = paths(namespace.unwrap_or(&config.default_namespace));
        let retry_after = RetryAfter::new();
        let noted = retry_after.clone();
        let client = async {
            // A credential plugin runs here, and may never end.
            let made = tokio::task::spawn_blocking(make).await.map_err(lasting)?;
            let explain = |error| client::plugin_fault(&error).unwrap_or_else(|| error.to_string());
            Ok(noting(made.map_err(explain).map_err(lasting)?, noted))
        };
        Self {
            client: client.boxed().shared(),
            retry_after,
            server: config
                .cluster_url
                .to_string()
                .trim_end_matches('/')
                .to_owned(),
            path,
            daemon_sets,
            in_cluster: false,
        }
    }

    /// The Pods of another namespace, by the same client.
    pub fn of_namespace(&self, namespace: &str) -> Self {
        let (path, daemon_sets) = paths(namespace);
        Self {
            path,
            daemon_sets,
            ..self.clone()
        }
    }

    /// For one request, also for another kind of object. It fails during a pause that the API
    /// server has asked for, since waiting that out would look like silence.
    pub async fn client(&self) -> Result<Client, Error> {
        if !self.retry_after.left().is_zero() {
            let cause = "the API server has asked for a pause, by Retry-After";
            return Err(Error::Passing(cause.into()));
        }
        self.client.clone().await
    }

    pub fn server(&self) -> &str {
        &self.server
    }

    /// Whether it uses a Pod's service account.
    pub fn is_in_cluster(&self) -> bool {
        self.in_cluster
    }

    /// The collection's URL, to show.
    pub fn url(&self) -> String {
        format!("{}{}", self.server, self.path)
    }

    pub async fn get(&self, name: &str) -> Result<Option<Pod>, Error> {
        self.read(&self.path, name).await
    }

    /// A DaemonSet of the same namespace, as far as `T` reads it.
    pub async fn daemon_set<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        self.read(&self.daemon_sets, name).await
    }

    async fn read<T: DeserializeOwned>(&self, path: &str, name: &str) -> Result<Option<T>, Error> {
        let request = Request::new(path).get(name, &GetParams::default());
        let client = self.client().await?;
        match client.request(request.map_err(lasting)?).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            answer => Ok(Some(answer?)),
        }
    }

    /// A page of the Pods that a label selector picks, and where the next page begins.
    pub async fn page(
        &self,
        selector: &str,
        from: Option<String>,
    ) -> Result<(Vec<Pod>, Option<String>), Error> {
        let mut params = ListParams::default().labels(selector).limit(PODS_A_PAGE);
        params.continue_token = from;
        let request = Request::new(&self.path).list(&params).map_err(lasting)?;
        let page: Page = self.client().await?.request(request).await?;
        let next = page.metadata.next_page.filter(|token| !token.is_empty());
        Ok((page.items, next))
    }

    /// Has the API server make a `GET` to a Pod. `route` is `NAME:PORT/proxy/PATH`.
    pub async fn relay(&self, route: &str) -> Result<String, Error> {
        self.text(&format!("{}/{route}", self.path)).await
    }

    /// The body of a successful `GET`.
    pub async fn text(&self, path: &str) -> Result<String, Error> {
        let request = hyper::Request::get(path);
        let request = request.body(Vec::new()).map_err(lasting)?;
        let answer = self.client().await?.request_text(request).await;
        // Here even a 400 may be the Pod's, or be about its address.
        answer.map_err(|cause| Error::Passing(Error::from(cause).to_string()))
    }
}

/// The same client, which notes each answer's `Retry-After`.
fn noting(client: Client, retry_after: RetryAfter) -> Client {
    let namespace = client.default_namespace().to_owned();
    let service = service_fn(move |request| {
        let (client, retry_after) = (client.clone(), retry_after.clone());
        async move { (client.send(request).await).inspect(|answer| retry_after.note(answer)) }
    });
    Client::new(service, namespace)
}

/// Of a namespace's Pods, and of its DaemonSets.
fn paths(namespace: &str) -> (String, String) {
    (
        format!("/api/v1/namespaces/{namespace}/pods"),
        format!("/apis/apps/v1/namespaces/{namespace}/daemonsets"),
    )
}

fn in_kubeconfig(cause: String) -> Error {
    lasting(format!("the kubeconfig: {cause}"))
}

#[derive(Deserialize)]
struct Page {
    metadata: Metadata,
    items: Vec<Pod>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    metadata: Metadata,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: String,
    annotations: BTreeMap<String, String>,
    owner_references: Vec<Owner>,
    deletion_timestamp: Option<IgnoredAny>,
    #[serde(rename = "continue")]
    next_page: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    #[serde(rename = "podIP")]
    address: Option<IpAddr>,
    #[serde(rename = "containerStatuses")]
    containers: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    started: bool,
}

impl Pod {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn uid(&self) -> &str {
        &self.metadata.uid
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.status.address
    }

    pub fn config_hash(&self) -> Option<&str> {
        self.metadata
            .annotations
            .get(CONFIG_HASH)
            .map(|hash| &**hash)
    }

    /// Whether it is being deleted, or has ended for good.
    pub fn is_over(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
            || matches!(&*self.status.phase, "Succeeded" | "Failed")
    }

    pub fn is_owned_by(&self, name: &str) -> bool {
        (self.metadata.owner_references.iter()).any(|owner| owner.name == name)
    }

    /// Whether all its containers run, and have passed their startup probes.
    pub fn has_started(&self) -> bool {
        let containers = &self.status.containers;
        !containers.is_empty() && containers.iter().all(|container| container.started)
    }

    /// Native sidecars too.
    pub fn containers(&self) -> impl Iterator<Item = &Container> {
        (self.spec.containers.iter()).chain(&self.spec.init_containers)
    }
}
