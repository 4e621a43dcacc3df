//! A ProxyGroup whose every replica must have applied its current config.

use std::{cell::RefCell, rc::Rc, time::Duration};

use futures_util::future::LocalBoxFuture;

use super::{
    Check, Miss, Subject, active_pods,
    applied::{Selected, Wanted},
    within,
};
use crate::{
    k8s::lookup::Pods,
    net::dialer::Dialer,
    operator::{inspect::Found, names},
};

pub struct Group {
    pub name: String,
    /// Of any namespace. The group says which is its own.
    pub pods: Pods,
    pub relayed: bool,
    pub usual_port: u16,
    /// The check of the Pods, for the config that was last read.
    pub replicas: RefCell<Option<Rc<Selected>>>,
}

impl Group {
    async fn look(&self, limit: Duration) -> Result<(), Miss> {
        let found = within(limit, Found::read(&self.pods, &self.name)).await?;
        // In this order: the operator writes the config before it reports an edit as seen.
        within(limit, found.check_seen()).await?;
        let hash = within(limit, found.config_hash()).await?;
        let replicas = self.replicas_with(hash, &found.namespace);
        let pods = active_pods(&replicas.pods, &replicas.selector, limit).await?;
        let (have, want) = (pods.len(), found.desired_replicas);
        if have < want {
            return Err(Miss::NotYet(format!("it has {have} of {want} replicas")));
        }
        replicas.attempt(limit).await
    }

    fn replicas_with(&self, hash: String, namespace: &str) -> Rc<Selected> {
        let mut kept = self.replicas.borrow_mut();
        kept.take_if(|replicas| replicas.wanted.hash != hash);
        let fresh = || Selected {
            wanted: Wanted {
                hash,
                dialer: Dialer::default(),
            },
            pods: self.pods.of_namespace(namespace),
            selector: names::selector_text(&self.name),
            relayed: self.relayed,
            usual_port: self.usual_port,
            progress: Default::default(),
        };
        kept.get_or_insert_with(|| Rc::new(fresh())).clone()
    }
}

impl Check for Group {
    fn subject(&self) -> Subject {
        Subject {
            component: format!("ProxyGroup {}", self.name),
            url: self.pods.server().to_owned(),
            goal: "every replica has applied the current config".into(),
        }
    }

    fn attempt(&self, limit: Duration) -> LocalBoxFuture<'_, Result<(), Miss>> {
        Box::pin(self.look(limit))
    }

    fn pending_parts(&self) -> Vec<(Subject, String)> {
        let replicas = self.replicas.borrow();
        replicas
            .iter()
            .flat_map(|replicas| replicas.pending_parts())
            .collect()
    }
}
