//! A witness: it tells draining proxies what its node's rules do with a new connection.
//!
//! It dials the `marker` Service, the `probes` that its config names and its node's `kube_proxy`,
//! and nothing else. A caller picks among these, and a `rate_limit` bounds how often.

mod kube_proxy;
mod marker;
pub(crate) mod metrics;
mod probes;
mod rate_limit;
mod routes;

use std::{
    io,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use hyper::Uri;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use self::{kube_proxy::Health, marker::Marker, metrics::Metrics, probes::Probes, routes::Routes};
use crate::{config, net::server};

pub struct Options {
    pub listen: SocketAddr,
    pub node: String,
    /// The URL of the marker Service.
    pub marker: Option<Uri>,
    /// A proxy's config, whose `healthCheck` URLs may be probed.
    pub config: Option<PathBuf>,
    /// The root of kube-proxy's health server.
    pub kube_proxy: Option<Uri>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("bad config")]
    Config(#[from] config::Error),
    #[error("cannot listen on {0}")]
    Listen(SocketAddr, #[source] io::Error),
    #[error("cannot handle signals")]
    Signals(#[source] io::Error),
}

/// Serves until SIGTERM or SIGINT. It holds nothing that a successor could not find out again.
pub async fn run(options: Options) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Signals)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Signals)?;
    let metrics = Arc::new(Metrics::new());
    let probes = options.config.as_deref().map(Probes::following);
    let routes = Routes {
        probes: probes.transpose()?,
        marker: options.marker.map(|url| Marker::new(url, metrics.clone())),
        kube_proxy: Health::following(options.kube_proxy),
        node: options.node,
        metrics,
    };
    let cannot_listen = |cause| Error::Listen(options.listen, cause);
    let listener = server::bind(options.listen).map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;
    tracing::info!(node = routes.node, "listening on {address}");

    let closing = CancellationToken::new();
    let signalled = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        closing.cancel();
    };
    tokio::join!(server::serve(listener, routes, closing.clone()), signalled);
    Ok(())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
