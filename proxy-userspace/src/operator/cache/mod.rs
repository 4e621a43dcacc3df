//! The objects of one kind, kept current by a watch, and the `writes` to them.
//!
//! The answer to a write enters the cache at once. So the next pass sees it even if the watch
//! lags, and neither repeats the write nor decides on what went before.

mod drift;
mod store;
mod writes;

use std::{
    fmt::Debug,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use futures_util::{StreamExt, future};
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Client, Resource,
    runtime::{WatchStreamExt, watcher},
};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tracing::{info, warn};

use self::store::Store;
pub use self::{drift::is_ours, writes::Error};
use super::metrics::Metrics;

pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}

impl<K> Object for K where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}

/// The way to the API server.
#[derive(Clone)]
pub struct Link {
    pub client: Client,
    pub metrics: Arc<Metrics>,
}

/// Clones share it.
#[derive(Clone)]
pub struct Cache<K> {
    link: Link,
    store: Arc<Mutex<Store<K>>>,
    changed: watch::Sender<()>,
}

impl<K: Object> Cache<K> {
    pub async fn everywhere(link: &Link) -> Self {
        let api = Api::all(link.client.clone());
        Self::start(link, api, watcher::Config::default()).await
    }

    pub async fn within(link: &Link, namespace: &str) -> Self
    where
        K: Resource<Scope = NamespaceResourceScope>,
    {
        let api = Api::namespaced(link.client.clone(), namespace);
        Self::start(link, api, watcher::Config::default()).await
    }

    /// Returns once the first list is in. The watch runs until the process ends.
    pub async fn start(link: &Link, api: Api<K>, config: watcher::Config) -> Self {
        let cache = Self {
            link: link.clone(),
            store: Arc::default(),
            changed: watch::Sender::default(),
        };
        let mut listed = cache.subscribe();
        tokio::spawn(cache.clone().follow(api, config));
        // `cache` holds a sender, so the wait cannot fail.
        let _ = listed.changed().await;
        cache
    }

    /// The namespace of a cluster-wide object is "".
    pub fn get(&self, namespace: &str, name: &str) -> Option<Arc<K>> {
        self.store().get(namespace, name)
    }

    /// In the order of namespace and name.
    pub fn all(&self) -> Vec<Arc<K>> {
        self.store().all()
    }

    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    fn store(&self) -> MutexGuard<'_, Store<K>> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn follow(self, api: Api<K>, config: watcher::Config) {
        let mut events = pin!(watcher(api, config).default_backoff());
        let mut failing = false;
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => {
                    // Each attempt begins with `Init`, whether it will work or not.
                    if !matches!(event, watcher::Event::Init) && std::mem::take(&mut failing) {
                        info!("can watch {} again", K::plural(&()));
                    }
                    if self.store().observe(event) {
                        self.changed.send_replace(());
                    }
                }
                Err(cause) => {
                    self.link.metrics.count_watch_error(&K::kind(&()));
                    if !std::mem::replace(&mut failing, true) {
                        warn!("cannot watch {}: {cause}", K::plural(&()));
                    }
                }
            }
        }
    }
}

/// Changes to any of several caches.
pub struct Changes(Vec<watch::Receiver<()>>);

impl Changes {
    /// Takes at least one subscription.
    pub fn of(subscriptions: impl IntoIterator<Item = watch::Receiver<()>>) -> Self {
        Self(subscriptions.into_iter().collect())
    }

    /// Returns once there has been a change since it last returned. It is safe to cancel.
    pub async fn next(&mut self) {
        let changes = self.0.iter_mut().map(|it| Box::pin(it.changed()));
        let _ = future::select_all(changes).await;
        self.0.iter_mut().for_each(watch::Receiver::mark_unchanged);
    }
}
