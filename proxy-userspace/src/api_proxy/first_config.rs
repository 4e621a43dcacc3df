//! The config that an API proxy starts with, when it follows a ConfigMap.
//!
//! The mounted file may be older than the ConfigMap, and hold grants that have been taken back.
//! So the proxy waits for the API, without which it could serve nobody in any case.

use std::{path::Path, time::Duration};

use hyper::{StatusCode, http::request::Parts};
use tokio::{net::TcpListener, time::sleep};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::{
    k8s::Cluster,
    model::api_proxy::ApiConfig,
    net::server::{
        self, ConnectionSlot, Router,
        answer::{Answer, answer},
    },
};

const PAUSE: Duration = Duration::from_secs(1);

/// Meanwhile `/livez` passes on `health`, since kubelet's back-off would outlast the outage.
pub async fn await_stored(cluster: &Cluster, file: &Path, health: TcpListener) -> ApiConfig {
    let done = CancellationToken::new();
    let read = async {
        let _done = done.clone().drop_guard();
        loop {
            if let Some(config) = cluster.stored_config(file).await {
                return config;
            }
            warn!("waiting for the ConfigMap, since the mounted file may hold older grants");
            sleep(PAUSE).await;
        }
    };
    tokio::join!(read, server::serve(health, Waiting, done.clone())).0
}

struct Waiting;

impl Router for Waiting {
    async fn answer(&self, request: &Parts, _: &ConnectionSlot) -> Answer {
        let status = match request.uri.path() {
            "/livez" => StatusCode::OK,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        answer(status, "text/plain", "waiting for the ConfigMap\n")
    }
}
