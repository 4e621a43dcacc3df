//! The way to the API server: a pool of HTTP/1.1 connections, since only those can be upgraded.

use std::{
    env,
    error::Error,
    io, iter,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
    vec,
};

use hyper::{Request, Response, StatusCode, Uri, body::Incoming};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{
        Client,
        connect::{HttpConnector, dns::Name},
    },
    rt::{TokioExecutor, TokioTimer},
};
use tower::{service_fn, util::BoxCloneSyncService};
use tower_http::timeout::TimeoutError;

use super::{Body, refusal::Refusal};
use crate::net::{dns::Resolver, tls::Trust};

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// Below the API server's 90 s, so that it never closes one that is just being used.
const IDLE_TIME: Duration = Duration::from_secs(60);
const IDLE_CONNECTIONS: usize = 64;
/// A quiet watch on a dead API server ends after this and three probes.
const KEEPALIVE: Duration = Duration::from_secs(15);

/// glibc's own lookups do not work in a static binary.
type Lookup = BoxCloneSyncService<Name, vec::IntoIter<SocketAddr>, io::Error>;

#[derive(Clone)]
pub struct Pool(Client<HttpsConnector<HttpConnector<Lookup>>, Body>);

impl Pool {
    pub fn new(trust: Trust) -> Self {
        let resolver = Arc::new(Resolver::system());
        let lookup = service_fn(move |name| look_up(resolver.clone(), name));
        let mut tcp = HttpConnector::new_with_resolver(Lookup::new(lookup));
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIME));
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE / 3));
        tcp.set_keepalive_retries(Some(3));
        let tls = HttpsConnectorBuilder::new().with_tls_config(trust.config());
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIME)
            .pool_max_idle_per_host(IDLE_CONNECTIONS)
            .build(tls.https_or_http().enable_http1().wrap_connector(tcp));
        Self(client)
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, Refusal> {
        self.0.request(request).await.map_err(|error| {
            let causes = || iter::successors(error.source(), |&it| it.source());
            let cause = causes().last().unwrap_or(&error);
            let (code, what) = if causes().any(|it| it.is::<TimeoutError>()) {
                (
                    StatusCode::REQUEST_TIMEOUT,
                    "the request's body has stalled",
                )
            } else if error.is_connect() {
                (
                    StatusCode::SERVICE_UNAVAILABLE,
                    "cannot reach the API server",
                )
            } else {
                (StatusCode::BAD_GATEWAY, "the API server gave no answer")
            };
            Refusal::new(code, format!("{what}: {cause}"))
        })
    }
}

async fn look_up(resolver: Arc<Resolver>, name: Name) -> io::Result<vec::IntoIter<SocketAddr>> {
    let found = resolver.addresses(name.as_str()).await;
    let found = found.map_err(io::Error::other)?.into_iter();
    Ok(Vec::from_iter(found.map(|ip| (ip, 0).into())).into_iter())
}

/// The API server that kubelet tells a Pod of.
pub fn in_cluster() -> Result<Uri, String> {
    let url = || {
        let host = env::var("KUBERNETES_SERVICE_HOST").ok()?;
        let port: u16 = env::var("KUBERNETES_SERVICE_PORT").ok()?.parse().ok()?;
        let server = match host.parse::<IpAddr>() {
            Ok(ip) => SocketAddr::new(ip, port).to_string(),
            Err(_) => format!("{host}:{port}"),
        };
        format!("https://{server}").parse().ok()
    };
    url().ok_or_else(|| {
        "upstream.url: it is not set, and this is no Pod; add it, as in https://192.0.2.1:6443"
            .into()
    })
}
