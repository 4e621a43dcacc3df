//! The operator. `groups` runs each ProxyGroup's Pods, and `services` gives them their config, each
//! EgressService and IngressService its Services, and each policy its number. Both read the resources of
//! `api` from the caches of one [`Context`], and run only while this process is the `leader`.

pub mod api;
pub mod cache;
mod context;
mod events;
mod external;
pub mod groups;
pub mod inspect;
mod leader;
pub mod metrics;
pub mod names;
pub mod proxies;
mod routes;
pub mod services;

use std::{io, net::SocketAddr, sync::atomic::Ordering};

pub use context::{Context, Settings, Witnesses};
use kube::Client;
use tokio::{
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;
use tracing::info;

use self::{leader::Candidate, routes::Routes};
use crate::net::server;

pub struct Options {
    pub listen: SocketAddr,
    /// How the lease names this process.
    pub name: String,
    pub settings: Settings,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {0}")]
    Listen(SocketAddr, #[source] io::Error),
    #[error("cannot handle signals")]
    Signals(#[source] io::Error),
    #[error("lost the lease")]
    Lease(#[from] leader::Lost),
    #[error("a controller has stopped")]
    Stopped,
}

/// Runs until SIGTERM or SIGINT, or until the lease is lost. The process must then end, and its
/// successor begins with fresh caches.
pub async fn run(client: Client, options: Options) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Signals)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Signals)?;
    let listener =
        server::bind(options.listen).map_err(|cause| Error::Listen(options.listen, cause))?;
    let routes = Routes::default();
    let never = CancellationToken::new();
    tokio::spawn(server::serve(listener, routes.clone(), never));
    info!("listening on {}, and waiting to lead", options.listen);

    let (namespace, lease_readable) = (&options.settings.namespace, routes.lease_readable.clone());
    let mut candidate = Candidate::new(client.clone(), namespace, &options.name, lease_readable);
    let mut controllers = JoinSet::new();
    let lead = async {
        let since = candidate.win().await;
        routes.metrics.leader.set(1);
        let control = async {
            routes.listing.store(true, Ordering::Relaxed);
            let context = Context::start(client, options.settings, routes.metrics.clone()).await;
            routes.context.get_or_init(|| context.clone());
            routes.listing.store(false, Ordering::Relaxed);
            controllers.spawn(groups::run(context.clone()));
            controllers.spawn(services::run(context));
            controllers.join_next().await
        };
        tokio::select! {
            lost = candidate.hold(since) => Error::Lease(lost),
            _ = control => Error::Stopped,
        }
    };
    let result = tokio::select! {
        error = lead => Err(error),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    controllers.shutdown().await;
    if !matches!(result, Err(Error::Lease(_))) {
        candidate.resign().await;
    }
    result
}
