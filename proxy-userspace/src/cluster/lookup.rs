//! Single reads of Pods, for a command that runs in a Pod or beside a kubeconfig.

use std::{collections::BTreeMap, env, net::IpAddr, path::Path};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use kube::{
    Client, Config,
    api::{GetParams, ListParams},
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{api, objects::Owner};
use crate::{model::container::Container, net::proxies::Proxies};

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
    server: String,
    path: String,
    daemon_sets: String,
    in_cluster: bool,
}

impl Pods {
    /// Reads `kubeconfig`, else `$KUBECONFIG` or `~/.kube/config`, else the Pod's service account.
    /// It sends nothing, and runs no credential plugin.
    pub async fn open(kubeconfig: Option<&Path>, namespace: Option<&str>) -> Result<Self, Error> {
        let file = match kubeconfig {
            Some(path) => Some(Kubeconfig::read_from(path)),
            None if has_kubeconfig() => Some(Kubeconfig::read()),
            None => None,
        };
        let in_cluster = file.is_none();
        let mut config = match file {
            Some(file) => from_kubeconfig(file.map_err(lasting)?).await?,
            None => Config::incluster().map_err(|cause| {
                lasting(format!(
                    "there is no kubeconfig and no service account ({cause}); give --kubeconfig"
                ))
            })?,
        };
        config.default_retry = false;
        let (path, daemon_sets) = paths(namespace.unwrap_or(&config.default_namespace));
        let server = config.cluster_url.to_string();
        let client = async {
            // A credential plugin runs here, and may never end.
            let made = tokio::task::spawn_blocking(|| Client::try_from(config)).await;
            made.map_err(lasting)?.map_err(lasting)
        };
        Ok(Self {
            client: client.boxed().shared(),
            server: server.trim_end_matches('/').to_owned(),
            path,
            daemon_sets,
            in_cluster,
        })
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

    /// For other kinds of object.
    pub async fn client(&self) -> Result<Client, Error> {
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
        let client = self.client.clone().await?;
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
        let page: Page = self.client.clone().await?.request(request).await?;
        let next = page.metadata.next_page.filter(|it| !it.is_empty());
        Ok((page.items, next))
    }

    /// Has the API server make a `GET` to a Pod. `route` is `NAME:PORT/proxy/PATH`.
    pub async fn relay(&self, route: &str) -> Result<String, Error> {
        let request = hyper::Request::get(format!("{}/{route}", self.path));
        let request = request.body(Vec::new()).map_err(lasting)?;
        let answer = self.client.clone().await?.request_text(request).await;
        // Here even a 400 may be the Pod's, or be about its address.
        answer.map_err(|cause| Error::Passing(Error::from(cause).to_string()))
    }
}

/// Of a namespace's Pods, and of its DaemonSets.
fn paths(namespace: &str) -> (String, String) {
    (
        format!("/api/v1/namespaces/{namespace}/pods"),
        format!("/apis/apps/v1/namespaces/{namespace}/daemonsets"),
    )
}

fn has_kubeconfig() -> bool {
    env::var_os("KUBECONFIG").is_some_and(|it| !it.is_empty())
        || env::home_dir().is_some_and(|home| home.join(".kube/config").exists())
}

async fn from_kubeconfig(file: Kubeconfig) -> Result<Config, Error> {
    let mut named = file.clusters.iter().filter_map(|it| it.cluster.as_ref());
    let own_proxy = named.find_map(|it| it.proxy_url.as_ref()?.parse::<hyper::Uri>().ok());
    let options = KubeConfigOptions::default();
    let config = Config::from_custom_kubeconfig(file, &options).await;
    let mut config = config.map_err(|cause| lasting(format!("the kubeconfig: {cause}")))?;
    // kube takes HTTPS_PROXY without a look at NO_PROXY, and cannot use it.
    if let Some(proxy) = config.proxy_url.take() {
        let proxies = Proxies::from_env().map_err(lasting)?;
        if Some(proxy) == own_proxy || proxies.to(&config.cluster_url).is_some() {
            return Err(lasting(format!(
                "the API server {} is reached only without a proxy; add it to NO_PROXY, and use \
                 a kubeconfig with no proxy-url",
                config.cluster_url
            )));
        }
    }
    Ok(config)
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
        self.metadata.annotations.get(CONFIG_HASH).map(|it| &**it)
    }

    /// Whether it is being deleted, or has ended for good.
    pub fn is_over(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
            || matches!(&*self.status.phase, "Succeeded" | "Failed")
    }

    pub fn is_owned_by(&self, name: &str) -> bool {
        (self.metadata.owner_references.iter()).any(|it| it.name == name)
    }

    /// Whether all its containers run, and have passed their startup probes.
    pub fn has_started(&self) -> bool {
        let containers = &self.status.containers;
        !containers.is_empty() && containers.iter().all(|it| it.started)
    }

    /// Native sidecars too.
    pub fn containers(&self) -> impl Iterator<Item = &Container> {
        (self.spec.containers.iter()).chain(&self.spec.init_containers)
    }
}
