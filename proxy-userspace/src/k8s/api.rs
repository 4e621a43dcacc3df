//! Requests to the API server, each with a time limit.

use std::{error::Error as _, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use kube::{
    Client,
    api::{
        DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, WatchEvent,
        WatchParams,
    },
    client::ClientBuilder,
    core::Request,
};
use tokio::time::{Instant, sleep, timeout_at};
use tower::util::MapResponseLayer;
use tracing::{debug, info, warn};

use super::{
    objects::{List, Object},
    retry_after::RetryAfter,
};

const TIME_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the service account cannot be used: {0}")]
    Credentials(#[from] kube::config::InClusterError),
    #[error("the API server answers {code}: {message}")]
    Refused { code: u16, message: String },
    #[error("the API server does not answer")]
    Silent,
    #[error("no valid answer from the API server: {0}")]
    Exchange(String),
    #[error("cannot form the request: {0}")]
    Request(#[from] kube::core::request::Error),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        if let kube::Error::Api(status) = error {
            let (code, message) = (status.code, status.message);
            return Self::Refused { code, message };
        }
        // The outer errors name only layers of the client.
        let root = std::iter::successors(error.source(), |&it| it.source()).last();
        Self::Exchange(root.unwrap_or(&error).to_string())
    }
}

pub type Changes<T> = BoxStream<'static, Result<WatchEvent<T>, Error>>;

#[derive(Clone)]
pub struct Api {
    client: Client,
    retry_after: RetryAfter,
    pub namespace: String,
}

impl Api {
    /// Uses the Pod's service account, and never a kubeconfig. Sends nothing yet.
    pub fn in_cluster(namespace: Option<String>) -> Result<Self, Error> {
        let mut config = kube::Config::incluster()?;
        // Each caller has its own pace for retries.
        config.default_retry = false;
        let retry_after = RetryAfter::new();
        let noting = retry_after.clone();
        let layer = MapResponseLayer::new(move |response| {
            noting.note(&response);
            response
        });
        Ok(Self {
            namespace: namespace.unwrap_or_else(|| config.default_namespace.clone()),
            client: ClientBuilder::try_from(config)?.with_layer(&layer).build(),
            retry_after,
        })
    }

    /// For cluster-wide reads by a client that has its own retries.
    pub fn over(client: Client) -> Self {
        Self {
            namespace: client.default_namespace().into(),
            client,
            retry_after: RetryAfter::new(),
        }
    }

    /// From the API server's cache, which may lag.
    pub async fn get<T: Object>(&self, name: &str) -> Result<Option<T>, Error> {
        self.get_with(name, &GetParams::any()).await
    }

    pub async fn get_latest<T: Object>(&self, name: &str) -> Result<Option<T>, Error> {
        self.get_with(name, &GetParams::default()).await
    }

    async fn get_with<T: Object>(
        &self,
        name: &str,
        params: &GetParams,
    ) -> Result<Option<T>, Error> {
        let request = self.of::<T>().get(name, params)?;
        match self.limited(self.client.request(request)).await {
            Err(Error::Refused { code: 404, .. }) => Ok(None),
            answer => answer.map(Some),
        }
    }

    pub async fn list<T: Object>(&self, params: &ListParams) -> Result<List<T>, Error> {
        self.limited(self.client.request(self.of::<T>().list(params)?))
            .await
    }

    pub async fn watch<T: Object>(
        &self,
        params: &WatchParams,
        version: &str,
    ) -> Result<Changes<T>, Error> {
        let request = self.of::<T>().watch(params, version)?;
        let changes = self.limited(self.client.request_events(request)).await?;
        Ok(changes.map(|change| Ok(change?)).boxed())
    }

    pub async fn create<T: Object>(&self, object: &serde_json::Value) -> Result<(), Error> {
        let body = object.to_string().into_bytes();
        let request = self.of::<T>().create(&PostParams::default(), body)?;
        self.limited(self.client.request_text(request))
            .await
            .map(drop)
    }

    pub async fn merge<T: Object>(
        &self,
        name: &str,
        patch: serde_json::Value,
    ) -> Result<(), Error> {
        let request =
            (self.of::<T>()).patch(name, &PatchParams::default(), &Patch::Merge(patch))?;
        self.limited(self.client.request_text(request))
            .await
            .map(drop)
    }

    /// An object that is already gone is no error.
    pub async fn delete<T: Object>(&self, name: &str) -> Result<(), Error> {
        let request = self.of::<T>().delete(name, &DeleteParams::default())?;
        match self.limited(self.client.request_text(request)).await {
            Err(Error::Refused { code: 404, .. }) => Ok(()),
            answer => answer.map(drop),
        }
    }

    fn of<T: Object>(&self) -> Request {
        let (group, resource, namespace) = (T::GROUP, T::RESOURCE, &self.namespace);
        Request::new(match T::NAMESPACED {
            true => format!("{group}/namespaces/{namespace}/{resource}"),
            false => format!("{group}/{resource}"),
        })
    }

    /// A pause that the server has asked for counts towards the time limit.
    async fn limited<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
        let (deadline, pause) = (Instant::now() + TIME_LIMIT, self.retry_after.left());
        if pause > TIME_LIMIT / 2 {
            let message = "it has asked for a pause, by Retry-After".into();
            return Err(Error::Refused { code: 429, message });
        } else if !pause.is_zero() {
            sleep(pause).await;
        }
        let answer = timeout_at(deadline, request).await;
        Ok(answer.map_err(|_| Error::Silent)??)
    }
}

/// Logs a lasting failure once, and then its end.
pub struct Outage {
    /// What fails, as in "watch Pod a".
    job: String,
    /// What follows from that.
    loss: &'static str,
    ongoing: bool,
}

impl Outage {
    pub fn of(job: String, loss: &'static str) -> Self {
        Self {
            job,
            loss,
            ongoing: false,
        }
    }

    pub fn failed(&mut self, cause: &Error) {
        if std::mem::replace(&mut self.ongoing, true) {
            debug!("still cannot {}: {cause}", self.job);
        } else {
            warn!("cannot {}, so {}: {cause}", self.job, self.loss);
        }
    }

    pub fn worked(&mut self) {
        if std::mem::take(&mut self.ongoing) {
            info!("can {} again", self.job);
        }
    }
}

/// Between half of `pause` and all of it, so that proxies do not call in step.
pub fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.5 + fastrand::f64() / 2.0)
}
