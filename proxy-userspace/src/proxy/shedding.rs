//! Takes a proxy on a cordoned node out of its Services, while its Pod stays ready.
//!
//! A DaemonSet keeps a Pod on a cordoned node. If that Pod turned unready, the DaemonSet would never
//! count as rolled out. So its Services select one more label, which the proxy removes for as long
//! as the `cordon` check fails.

use std::{str::FromStr, sync::Arc, time::Duration};

use tokio::time::sleep;
use tracing::info;

use super::state::Gateway;
use crate::{health::Audience, net::outage::Outage};

const PAUSE: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct ServingLabel {
    key: String,
    value: String,
}

impl FromStr for ServingLabel {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
        let (key, value) = pair.ok_or("write it as KEY=VALUE")?;
        let (key, value) = (key.into(), value.into());
        Ok(Self { key, value })
    }
}

pub async fn follow(gateway: Arc<Gateway>, ServingLabel { key, value }: ServingLabel) {
    // Unknown at first, since an earlier container may have removed the label.
    let mut written = None;
    let mut outage = Outage::of(format!("write the Pod's label {key}"), "it stays as it is");
    loop {
        let sheds = gateway.facts(Audience::Loopback).sheds();
        if written != Some(sheds) {
            let label = (!sheds).then_some(value.as_str());
            if let Err(cause) = gateway.cluster.label_pod(&key, label).await {
                outage.failed(&cause);
                // A write that seemed to fail may have been made.
                written = None;
                sleep(PAUSE_AFTER_FAILURE).await;
                continue;
            }
            outage.worked();
            match written.replace(sheds) {
                _ if sheds => info!("left the Services, by removing the label {key}"),
                Some(_) => info!("joined the Services again"),
                None => {}
            }
        }
        sleep(PAUSE).await;
    }
}
