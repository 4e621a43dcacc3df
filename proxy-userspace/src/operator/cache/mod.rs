//! The objects of one kind, kept current by a watch, and the `writes` to them.
//!
//! The answer to a write enters the cache at once. So the next reconcile sees it even if the watch
//! lags, and neither repeats the write nor decides on what went before.

mod drift;
mod store;
mod writes;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::future;
use k8s_openapi::NamespaceResourceScope;
use kube::{Api, Client, Resource, runtime::watcher};
use tokio::sync::watch;

use self::store::Store;
pub use self::{drift::is_ours, writes::Error};
use super::metrics::Metrics;
use crate::k8s::informer::{self, Watched};

/// The client, and the counters of its requests.
#[derive(Clone)]
pub struct ApiClient {
    pub client: Client,
    pub metrics: Arc<Metrics>,
}

/// Clones share it.
#[derive(Clone)]
pub struct Cache<K> {
    kube: ApiClient,
    store: Arc<Mutex<Store<K>>>,
    changed: watch::Sender<()>,
}

impl<K: Watched> Cache<K> {
    pub async fn everywhere(kube: &ApiClient) -> Self {
        let api = Api::all(kube.client.clone());
        Self::start(kube, api, watcher::Config::default()).await
    }

    pub async fn within(kube: &ApiClient, namespace: &str) -> Self
    where
        K: Resource<Scope = NamespaceResourceScope>,
    {
        let api = Api::namespaced(kube.client.clone(), namespace);
        Self::start(kube, api, watcher::Config::default()).await
    }

    /// Returns once the first list is in. The watch runs until the process ends.
    pub async fn start(kube: &ApiClient, api: Api<K>, config: watcher::Config) -> Self {
        let cache = Self {
            kube: kube.clone(),
            store: Arc::default(),
            changed: watch::Sender::default(),
        };
        let mut listed = cache.subscribe();
        let (own, metrics) = (cache.clone(), kube.metrics.clone());
        let failed = move || metrics.count_watch_error(&K::kind(&()));
        tokio::spawn(informer::run(api, config, failed, move |event| {
            if own.store().observe(event) {
                own.changed.send_replace(());
            }
        }));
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
        let changes = self
            .0
            .iter_mut()
            .map(|receiver| Box::pin(receiver.changed()));
        let _ = future::select_all(changes).await;
        self.0.iter_mut().for_each(watch::Receiver::mark_unchanged);
    }
}
