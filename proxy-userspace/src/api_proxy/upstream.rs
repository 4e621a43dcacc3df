//! The way to the API server: a pool of HTTP/1.1 connections, since only those can be upgraded.

use std::{
    env,
    error::Error,
    io, iter,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use bytes::Bytes;
use hyper::{
    Request, Response, StatusCode, Uri,
    body::{Body as _, Incoming},
    header,
    upgrade::Upgraded,
};
use hyper_rustls::{HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{
    client::legacy::{self, Client},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use socket2::SockRef;
use tokio::{net::TcpStream, time::timeout};
use tower::{BoxError, ServiceExt, service_fn, util::BoxCloneSyncService};
use tower_http::timeout::TimeoutError;

use super::{
    Body,
    refusal::{HUNG_UP, Refusal},
};
use crate::net::{
    dialer,
    tls::{self, Trust},
};

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// For the lookup, the connection and the handshake together.
const OPENING_TIME: Duration = Duration::from_secs(8);
/// Below the API server's 90 s, so that it never closes one that is just being used.
const IDLE_TIME: Duration = Duration::from_secs(60);
const IDLE_CONNECTIONS: usize = 64;
const KEEPALIVE: Duration = Duration::from_secs(15);
/// A connection is dead when data or keep-alive probes go unacknowledged for this long.
const SILENCE: Duration = Duration::from_secs(25);
/// Each warning is a header, and the API server sends about 4 KiB of them.
const HEADERS: usize = 1024;

type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;
type Connector = BoxCloneSyncService<Uri, Stream, BoxError>;

/// An error in reading the caller's body, which is no fault of the API server's.
#[derive(Debug, thiserror::Error)]
#[error("the request's body")]
pub struct UploadError(#[source] pub hyper::Error);

#[derive(Clone)]
pub struct Pool(Client<Connector, Body>);

impl Pool {
    pub fn new(trust: Trust) -> Self {
        let mut tcp = dialer::connector(Some(CONNECT_TIME));
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE / 3));
        tcp.set_keepalive_retries(Some(3));
        tcp.set_tcp_user_timeout(Some(SILENCE));
        let tls = HttpsConnectorBuilder::new().with_tls_config(trust.config());
        let tls = tls.https_or_http().enable_http1().wrap_connector(tcp);
        let connector = service_fn(move |url: Uri| {
            let opened = timeout(OPENING_TIME, tls.clone().oneshot(url));
            async {
                opened
                    .await
                    .map_err(|_| "no TLS handshake came about in time")?
            }
        });
        let client = Client::builder(TokioExecutor::new())
            .http1_max_headers(HEADERS)
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIME)
            .pool_max_idle_per_host(IDLE_CONNECTIONS)
            .build(Connector::new(connector));
        Self(client)
    }

    /// A read that meets a dead connection is sent once more.
    pub async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, Refusal> {
        let (head, body) = request.into_parts();
        let is_read = head.method.is_safe()
            && body.is_end_stream()
            && !head.headers.contains_key(header::UPGRADE);
        let again = is_read.then(|| Request::from_parts(head.clone(), Body::default()));
        let is_dead = |error: &legacy::Error| {
            !error.is_connect() && io_kind(error) == Some(io::ErrorKind::TimedOut)
        };
        let answer = match (self.0.request(Request::from_parts(head, body)).await, again) {
            (Err(error), Some(again)) if is_dead(&error) => self.0.request(again).await,
            (answer, _) => answer,
        };
        answer.map_err(|error| refusal(&error))
    }
}

fn causes(error: &legacy::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    iter::successors(error.source(), |&cause| cause.source())
}

fn io_kind(error: &legacy::Error) -> Option<io::ErrorKind> {
    causes(error).find_map(|cause| cause.downcast_ref().map(io::Error::kind))
}

fn refusal(error: &legacy::Error) -> Refusal {
    use io::ErrorKind::{InvalidData, InvalidInput};
    let (code, what) = if causes(error).any(|cause| cause.is::<TimeoutError>()) {
        (
            StatusCode::REQUEST_TIMEOUT,
            "the request's body has stalled",
        )
    } else if causes(error).any(|cause| cause.is::<UploadError>()) {
        match io_kind(error) {
            Some(InvalidData | InvalidInput) => {
                (StatusCode::BAD_REQUEST, "the request's body is malformed")
            }
            _ => return Refusal::new(HUNG_UP, "the caller hung up within the request's body"),
        }
    } else if error.is_connect() {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            "cannot reach the API server",
        )
    } else {
        (StatusCode::BAD_GATEWAY, "the API server gave no answer")
    };
    Refusal::new(code, format!("{what}: {}", tls::explain(error)))
}

/// An upgraded connection of the pool's, and what has been read from it already.
///
/// [`SILENCE`] would also end a session whose command is slow to read its input, so from here on
/// only keep-alive probes watch the connection.
pub fn session(upgraded: Upgraded) -> Option<(Bytes, TokioIo<Stream>)> {
    let parts = upgraded.downcast::<Stream>().ok()?;
    let socket = match &parts.io {
        MaybeHttpsStream::Http(plain) => plain.inner(),
        MaybeHttpsStream::Https(secure) => secure.inner().get_ref().0.inner().inner(),
    };
    SockRef::from(socket).set_tcp_user_timeout(None).ok()?;
    Some((parts.read_buf, TokioIo::new(parts.io)))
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
