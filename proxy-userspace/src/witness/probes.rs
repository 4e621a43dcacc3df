//! Probes the Services of the witness's own config, for drains that have no marker.

use std::{
    collections::HashMap,
    net::IpAddr,
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use hyper::Uri;
use tokio::sync::Semaphore;

use super::{lock, rate_limit::RateLimit};
use crate::{
    config,
    drain::{Answer, Prober},
    model::{
        ServiceName,
        settings::Config,
        witness::{DIAL_TIME, ProbeQuery, ProbeResult},
    },
    net::dns::Resolver,
};

const PER_SECOND: u32 = 1000;
const PER_SECOND_AND_CALLER: u32 = 500;
const AT_ONCE: usize = 128;

pub struct Probes {
    prober: Prober,
    urls: Mutex<HashMap<ServiceName, Uri>>,
    slots: Semaphore,
    rate_limit: Mutex<RateLimit>,
}

/// Why no probe was sent.
#[derive(Debug, thiserror::Error)]
pub enum NotSent {
    #[error("this witness's config has no Service of that name with a healthCheck")]
    Unknown,
    #[error("too many probes are asked for; try again")]
    Busy,
}

impl Probes {
    /// Loads the config, and applies its edits from then on.
    pub fn following(path: &Path) -> Result<Arc<Self>, config::Error> {
        let mut edits = config::follow(path);
        let rate_limit = RateLimit::new(Duration::from_secs(1), PER_SECOND, PER_SECOND_AND_CALLER);
        let probes = Arc::new(Self {
            // With no address of its own, it names whichever Pod answers.
            prober: Prober::new(Vec::new(), Resolver::system()),
            urls: Mutex::default(),
            slots: Semaphore::new(AT_ONCE),
            rate_limit: Mutex::new(rate_limit),
        });
        probes.apply(config::load(path)?);
        let following = probes.clone();
        tokio::spawn(async move {
            while let Some(edit) = edits.recv().await {
                match edit {
                    Ok(config) => following.apply(config),
                    Err(error) => tracing::warn!("keeping the last good config: {error}"),
                }
            }
        });
        Ok(probes)
    }

    fn apply(&self, config: Config) {
        let checks = config
            .services
            .iter()
            .flat_map(|service| &service.health_check);
        self.prober.prepare(checks);
        let services = config.services.into_iter();
        let checked = services.filter_map(|service| Some((service.name, service.health_check?)));
        let urls: HashMap<_, _> = checked.collect();
        tracing::info!(services = urls.len(), "applied the config");
        *lock(&self.urls) = urls;
    }

    pub async fn send(&self, query: &ProbeQuery, caller: IpAddr) -> Result<ProbeResult, NotSent> {
        let url = lock(&self.urls).get(&query.service).cloned();
        let url = url.ok_or(NotSent::Unknown)?;
        let _slot = self.slots.try_acquire().map_err(|_| NotSent::Busy)?;
        if !lock(&self.rate_limit).grants(caller, Instant::now()) {
            return Err(NotSent::Busy);
        }
        Ok(match self.prober.ask(&url, query.family, DIAL_TIME).await {
            Answer::Elsewhere { pod, draining } => ProbeResult::Pod { pod, draining },
            Answer::Lost(error) => ProbeResult::Lost { error },
            Answer::Here => ProbeResult::Lost {
                error: "the answer names the witness itself".into(),
            },
        })
    }
}
