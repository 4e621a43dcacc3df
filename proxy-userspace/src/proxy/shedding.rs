//! Takes a proxy on a cordoned node out of its Services, while its Pod stays ready.
//!
//! A DaemonSet keeps a Pod on a cordoned node. If that Pod turned unready, the DaemonSet would never
//! count as rolled out. So its Services select one more label, which the proxy removes for as long
//! as the `cordon` check fails.

use std::{str::FromStr, sync::Arc, time::Duration};

use tokio::time::sleep;
use tracing::{info, warn};

use super::state::Gateway;
use crate::health::Audience;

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
    let (mut written, mut is_failing) = (None, false);
    loop {
        let sheds = gateway.facts(Audience::Loopback).sheds();
        if written != Some(sheds) {
            let label = (!sheds).then_some(value.as_str());
            let outcome = gateway.cluster.label_pod(&key, label).await;
            match &outcome {
                Ok(()) if sheds => info!("left the Services, by removing the label {key}"),
                Ok(()) if written.is_some() => info!("joined the Services again"),
                Err(cause) if !is_failing => warn!("cannot write the Pod's label {key}: {cause}"),
                _ => {}
            }
            is_failing = outcome.is_err();
            // A write that seemed to fail may have been made.
            written = (!is_failing).then_some(sheds);
        }
        sleep(if is_failing {
            PAUSE_AFTER_FAILURE
        } else {
            PAUSE
        })
        .await;
    }
}
