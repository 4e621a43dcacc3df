//! The health of the node's kube-proxy, read in the background so that no reply waits for it.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use hyper::{StatusCode, Uri};
use tokio::{net::TcpStream, sync::Notify, time};

use super::lock;
use crate::{
    model::witness::{KubeProxy, KubeProxyState},
    net::http::{self, Request, host_and_port},
};

const TIME_LIMIT: Duration = Duration::from_secs(1);
/// The pause between readings while somebody asks, and what is added to it while nobody does.
const PAUSE: Duration = Duration::from_millis(500);
const IDLE: Duration = Duration::from_secs(10);

pub struct Health {
    latest: Mutex<KubeProxy>,
    wanted: Notify,
}

impl Health {
    pub fn following(root: Option<Uri>) -> Arc<Self> {
        let health = Arc::new(Self {
            latest: Mutex::new(KubeProxy {
                state: KubeProxyState::Absent,
                detail: "not asked".into(),
            }),
            wanted: Notify::new(),
        });
        if let Some(root) = root {
            tokio::spawn(health.clone().follow(root));
        }
        health
    }

    /// The last reading. It asks for a newer one, for the next caller.
    pub fn latest(&self) -> KubeProxy {
        self.wanted.notify_one();
        lock(&self.latest).clone()
    }

    async fn follow(self: Arc<Self>, root: Uri) {
        let mut before = None;
        loop {
            let reading = read(&root, before).await;
            if before.replace(reading.state) != Some(reading.state) {
                match reading.state {
                    KubeProxyState::Unhealthy => tracing::warn!("{reading}"),
                    _ => tracing::info!("{reading}"),
                }
            }
            *lock(&self.latest) = reading;
            time::sleep(PAUSE).await;
            let _ = time::timeout(IDLE, self.wanted.notified()).await;
        }
    }
}

/// `/healthz` also fails on a node that is being removed, so it serves only where `/livez` does
/// not exist, which is before Kubernetes 1.28.
async fn read(root: &Uri, before: Option<KubeProxyState>) -> KubeProxy {
    let mut path = "/livez";
    let mut status = get(root, path).await;
    if matches!(status, Ok(StatusCode::NOT_FOUND)) {
        path = "/healthz";
        status = get(root, path).await;
    }
    let was_there = before.is_some_and(|state| state != KubeProxyState::Absent);
    let state = match &status {
        Ok(StatusCode::OK) => KubeProxyState::Healthy,
        Ok(StatusCode::NOT_FOUND) => KubeProxyState::Absent,
        Ok(_) => KubeProxyState::Unhealthy,
        Err(_) if was_there => KubeProxyState::Unhealthy,
        // A hung one still has its socket, which tells it from a firewall.
        Err(http::Error::TimedOut(_)) if accepts(root).await => KubeProxyState::Unhealthy,
        Err(_) => KubeProxyState::Absent,
    };
    let detail = match status {
        Ok(status) => format!("{path} answers {}", status.as_u16()),
        Err(error) => format!("{path}: {error}"),
    };
    KubeProxy { state, detail }
}

async fn get(root: &Uri, path: &'static str) -> Result<StatusCode, http::Error> {
    let mut parts = root.clone().into_parts();
    parts.path_and_query = path.parse().ok();
    let url = Uri::from_parts(parts).map_err(|_| http::Error::Url)?;
    let request = Request::get(url).time_limit(TIME_LIMIT).headers_only();
    Ok(request.send().await?.status())
}

async fn accepts(root: &Uri) -> bool {
    let address = host_and_port(root).ok();
    let address = address.and_then(|(host, port)| Some(SocketAddr::new(host.parse().ok()?, port)));
    let Some(address) = address else {
        return false;
    };
    let connected = time::timeout(TIME_LIMIT, TcpStream::connect(address)).await;
    matches!(connected, Ok(Ok(_)))
}
