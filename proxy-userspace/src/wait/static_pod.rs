//! A static Pod whose config hash must change.
//!
//! kubelet replaces the mirror Pod only when the old containers have stopped, so a health check
//! that follows this one meets the new process.

use std::time::Duration;

use futures_util::future::LocalBoxFuture;

use super::{Check, Miss, Subject, within};
use crate::k8s::lookup::Pods;

pub struct Changed {
    pub pods: Pods,
    /// The name in the manifest.
    pub component: String,
    pub node: String,
    pub old_hash: String,
}

impl Changed {
    fn mirror(&self) -> String {
        format!("{}-{}", self.component, self.node)
    }
}

impl Check for Changed {
    fn subject(&self) -> Subject {
        Subject {
            component: format!("static Pod {}", self.component),
            url: format!("{}/{}", self.pods.url(), self.mirror()),
            goal: format!("its config hash is not {}", self.old_hash),
        }
    }

    fn attempt(&self, limit: Duration) -> LocalBoxFuture<'_, Result<(), Miss>> {
        Box::pin(async move {
            let pod = within(limit, self.pods.get(&self.mirror())).await?;
            Err(Miss::NotYet(
                match pod.as_ref().map(|pod| pod.config_hash()) {
                    None => "there is no such Pod".into(),
                    Some(None) => "it has no config hash, so it is no static Pod".into(),
                    Some(Some(hash)) if hash == self.old_hash => {
                        format!("its config hash is still {hash}")
                    }
                    Some(Some(_)) => return Ok(()),
                },
            ))
        })
    }
}
