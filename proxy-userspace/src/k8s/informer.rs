//! Lists and watches every object of a kind, for as long as the process runs.

use std::{fmt::Debug, pin::pin};

use futures_util::StreamExt;
use kube::{
    Api, Resource,
    runtime::{watcher, watcher::Event},
};
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::watch::{BACKOFF, pauses};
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
    let (mut events, mut pauses) = (pin!(watcher(api, config)), pauses(BACKOFF));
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
                sleep(pauses.next().unwrap_or(BACKOFF.1)).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use hyper::Response;
    use kube::{Client, client::Body};
    use tokio::{sync::mpsc, time::Instant};

    use super::*;
    use crate::k8s::objects::Pod;

    #[tokio::test]
    async fn the_pauses_grow_while_lists_fail() {
        let refuse = |_| async { Response::builder().status(403).body(Body::empty()) };
        let api = Api::<Pod>::all(Client::new(tower::service_fn(refuse), "default"));
        let (sender, mut failures) = mpsc::unbounded_channel();
        let failed = move || sender.send(Instant::now()).unwrap();
        tokio::spawn(run(api, watcher::Config::default(), failed, drop));

        let mut last = failures.recv().await.unwrap();
        for factor in [1, 2, 4] {
            let next = failures.recv().await.unwrap();
            assert!(next - last >= factor * BACKOFF.0, "{:?}", next - last);
            last = next;
        }
    }
}
