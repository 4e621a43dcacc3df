//! Lists and watches every object of a kind, for as long as the process runs.

use std::{fmt::Debug, pin::pin};

use futures_util::StreamExt;
use kube::{
    Api, Resource,
    runtime::{WatchStreamExt, watcher, watcher::Event},
};
use serde::de::DeserializeOwned;

use crate::net::outage::Outage;

pub trait Watched:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}

impl<K> Watched for K where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static
{
}

/// Calls `failed` for each failure, and tries again with a backoff.
pub async fn run<K: Watched>(
    api: Api<K>,
    config: watcher::Config,
    failed: impl Fn(),
    mut observe: impl FnMut(Event<K>),
) {
    let job = format!("watch {}", K::plural(&()));
    let mut outage = Outage::of(job, "their changes go unseen");
    let mut events = pin!(watcher(api, config).default_backoff());
    while let Some(event) = events.next().await {
        match event {
            // Each attempt begins with this, whether it will work or not.
            Ok(Event::Init) => observe(Event::Init),
            Ok(event) => {
                outage.worked();
                observe(event);
            }
            Err(cause) => {
                failed();
                outage.failed(&cause);
            }
        }
    }
}
