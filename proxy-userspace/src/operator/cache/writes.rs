//! Every write of the controllers. Each has a time limit and is counted. That of a cached object
//! names its UID, so that it never hits a newer object of the same name.

use std::{sync::Arc, time::Duration};

use kube::{
    ResourceExt,
    api::{DeleteParams, GetParams, Patch, PatchParams, PostParams, Preconditions},
    core::{Request, object::HasStatus},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tracing::{debug, info};

use super::{ApiClient, Cache, Watched, drift};
use crate::operator::names::{self, MANAGED_BY, MANAGER};

const TIME_LIMIT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{kind} {name} exists and is not the operator's")]
    NotOurs { kind: String, name: String },
    #[error("the API server answers {code}: {message}")]
    Refused { code: u16, message: String },
    #[error("the API server does not answer")]
    Silent,
    #[error("no valid answer from the API server: {0}")]
    Exchange(Box<kube::Error>),
    #[error("cannot form the request: {0}")]
    Request(#[from] kube::core::request::Error),
    #[error("cannot form the object: {0}")]
    Object(#[from] serde_json::Error),
}

impl Error {
    /// The cache was behind. The change that it missed brings another reconcile.
    pub fn is_stale(&self) -> bool {
        matches!(
            self,
            Self::Refused {
                code: 404 | 409,
                ..
            }
        )
    }
}

impl<K: Watched> Cache<K> {
    /// Makes the object as `desired` says, by server-side apply, and undoes others' edits of its
    /// content. It sends nothing if the object already is so, and never takes over another's.
    /// `apiVersion`, `kind` and the operator's marks are added.
    pub async fn apply(&self, desired: &impl Serialize) -> Result<Arc<K>, Error>
    where
        K: Serialize,
    {
        let mut body = typed::<K>(serde_json::to_value(desired)?);
        let digest = format!("{:.16}", names::digest(body.to_string()));
        body["metadata"]["annotations"][drift::APPLIED] = digest.as_str().into();
        body["metadata"]["labels"][MANAGED_BY] = MANAGER.into();
        let text = |key: &str| body["metadata"][key].as_str().unwrap_or("").to_owned();
        let (namespace, name) = (text("namespace"), text("name"));

        if let Some(live) = self.get(&namespace, &name) {
            if !drift::is_ours(&*live) {
                let (kind, name) = (K::kind(&()).into(), format!("{namespace}/{name}"));
                return Err(Error::NotOurs { kind, name });
            }
            // The API server respells some values, which only its own answer can settle.
            if self.store().answers(&live, &digest) {
                return Ok(live);
            }
            if drift::is_edited(&*live) {
                info!("undoing an edit of {} {namespace}/{name}", K::kind(&()));
                self.claim(&live).await?;
            } else if drift::covers(&serde_json::to_value(&*live)?, &body) {
                return Ok(live);
            }
            body["metadata"]["uid"] = live.uid().into();
        } else {
            // Ignored for a new object, and a conflict with one that the cache has yet to see.
            body["metadata"]["resourceVersion"] = "1".into();
        }
        let namespace = Some(&*namespace).filter(|name| !name.is_empty());
        let request = Request::new(K::url_path(&(), namespace));
        let request = request.patch(&name, &forced(), &Patch::Apply(body))?;
        let answer: K = self.write(request).await?;
        let answers = (!drift::is_edited(&answer)).then_some(digest);
        Ok(self.record(answer, answers))
    }

    /// Sends nothing if the status already is so.
    pub async fn set_status(&self, object: &K, status: &K::Status) -> Result<(), Error>
    where
        K: HasStatus<Status: Serialize + PartialEq>,
    {
        if object.status() == Some(status) {
            return Ok(());
        }
        let (name, uid) = (object.name_any(), object.uid());
        let body = json!({"metadata": {"name": name, "uid": uid}, "status": status});
        let patch = Patch::Apply(typed::<K>(body));
        let request = at(object).patch_subresource("status", &name, &forced(), &patch)?;
        self.record(self.write(request).await?, None);
        Ok(())
    }

    /// A strategic merge patch, which only Kubernetes' own kinds take. `patch` is an object.
    pub async fn patch(&self, object: &K, mut patch: Value) -> Result<Arc<K>, Error> {
        patch["metadata"]["uid"] = object.uid().into();
        let params = PatchParams::apply(MANAGER);
        let request = at(object).patch(&object.name_any(), &params, &Patch::Strategic(patch))?;
        Ok(self.record(self.write(request).await?, None))
    }

    /// An object that is gone, or on its way, is no error.
    pub async fn delete(&self, object: &K) -> Result<(), Error> {
        if object.meta().deletion_timestamp.is_some() {
            return Ok(());
        }
        let params = DeleteParams::background().preconditions(Preconditions {
            uid: object.uid(),
            resource_version: None,
        });
        let request = at(object).delete(&object.name_any(), &params)?;
        match self.write::<Value>(request).await {
            // An object that lingers, as a Pod does, must show as deleted in the very next reconcile.
            Ok(answer) if answer["metadata"]["deletionTimestamp"].is_string() => {
                self.record(serde_json::from_value(answer)?, None);
                Ok(())
            }
            Err(error) if !error.is_stale() => Err(error),
            _ => Ok(()),
        }
    }

    async fn claim(&self, cached: &K) -> Result<(), Error> {
        let request = at(cached).get(&cached.name_any(), &GetParams::default())?;
        let whole: K = self.kube.send(request).await?;
        let metadata = json!({
            "resourceVersion": whole.resource_version(),
            "managedFields": drift::claim(whole.managed_fields()),
        });
        let patch = json!({"metadata": metadata});
        self.patch(cached, patch).await.map(drop)
    }

    fn record(&self, answer: K, answers: Option<String>) -> Arc<K> {
        let (object, is_news) = self.store().record(answer, answers);
        if is_news {
            self.changed.send_replace(());
        }
        object
    }

    async fn write<T: DeserializeOwned>(
        &self,
        request: hyper::Request<Vec<u8>>,
    ) -> Result<T, Error> {
        self.kube.write::<K, T>(request).await
    }
}

impl ApiClient {
    /// For a kind that has no cache.
    pub async fn create<K: Watched + Serialize>(&self, object: &K) -> Result<(), Error> {
        let request = at(object).create(&PostParams::default(), serde_json::to_vec(object)?)?;
        self.write::<K, Value>(request).await.map(drop)
    }

    /// For a kind that has no cache. An object that is gone is no error.
    pub async fn delete<K: Watched>(&self, namespace: &str, name: &str) -> Result<(), Error> {
        let request = Request::new(K::url_path(&(), Some(namespace)));
        let request = request.delete(name, &DeleteParams::background())?;
        match self.write::<K, Value>(request).await {
            Err(error) if !error.is_stale() => Err(error),
            _ => Ok(()),
        }
    }

    async fn write<K: Watched, T: DeserializeOwned>(
        &self,
        request: hyper::Request<Vec<u8>>,
    ) -> Result<T, Error> {
        debug!("{} {}", request.method(), request.uri().path());
        let answer = self.send(request).await;
        self.metrics.count_write(&K::kind(&()), answer.is_ok());
        answer
    }

    async fn send<T: DeserializeOwned>(
        &self,
        request: hyper::Request<Vec<u8>>,
    ) -> Result<T, Error> {
        let answer = tokio::time::timeout(TIME_LIMIT, self.client.request(request)).await;
        Ok(answer.map_err(|_| Error::Silent)??)
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused {
                code: status.code,
                message: status.message,
            },
            other => Self::Exchange(other.into()),
        }
    }
}

fn at<K: Watched>(object: &K) -> Request {
    Request::new(K::url_path(&(), object.meta().namespace.as_deref()))
}

fn typed<K: Watched>(mut body: Value) -> Value {
    body["apiVersion"] = K::api_version(&()).into();
    body["kind"] = K::kind(&()).into();
    body
}

fn forced() -> PatchParams {
    PatchParams::apply(MANAGER).force()
}
