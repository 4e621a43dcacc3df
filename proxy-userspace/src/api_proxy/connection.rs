//! A caller's connection, from its handshake to its orderly end.

use std::{
    convert::Infallible,
    future::pending,
    net::SocketAddr,
    pin::pin,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use hyper::{StatusCode, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{sleep, timeout},
};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tracing::{debug, warn};

use super::{
    exchange,
    identity::Identity,
    refusal::Refusal,
    setup::{Agent, Setup},
    state::{Place, Proxy, lock},
};
use crate::model::api_proxy::{ApiLimits, Auth};

const ACCEPT_PAUSE: Duration = Duration::from_millis(10);
const KEEPALIVE: Duration = Duration::from_secs(30);
const STREAMS: u32 = 250;
/// How long the verdict on a certificate stands.
const VERDICT_TIME: Duration = Duration::from_secs(1);

/// It counts as open while its task or one of its requests holds it.
pub struct Connection {
    pub proxy: Arc<Proxy>,
    pub peer: SocketAddr,
    chain: Vec<CertificateDer<'static>>,
    verdict: Mutex<Option<Verdict>>,
    activity: watch::Sender<Activity>,
    _place: Place,
}

struct Verdict {
    identity: Result<Arc<Identity>, Refusal>,
    setup: Arc<Setup>,
    at: Instant,
}

#[derive(Clone, Copy, Default)]
struct Activity {
    requests: u32,
    has_asked: bool,
    is_unwelcome: bool,
}

/// A request, until the last byte of its answer or its session.
pub struct Busy(pub Arc<Connection>);

pub async fn accept(listener: TcpListener, proxy: Arc<Proxy>) -> Infallible {
    let mut failing = false;
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    warn!("cannot accept a connection: {error}");
                }
                sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        failing = false;
        *lock(&proxy.traffic.last_arrival) = Some(Instant::now());
        let limit = proxy.setup().config.limits.connections;
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        match proxy.traffic.connections.take(limit) {
            Some(place) => drop(tokio::spawn(converse(stream, peer, place, proxy.clone()))),
            None => proxy.metrics.count_turned_away("limit"),
        }
    }
}

async fn converse(stream: TcpStream, peer: SocketAddr, place: Place, proxy: Arc<Proxy>) {
    let setup = proxy.setup();
    let limits = setup.config.limits;
    tune(&stream, &limits);
    let handshake = setup.front.value.acceptor(setup.agent.is_some());
    let handshake = handshake.accept(stream);
    drop(setup);
    let stream = match timeout(limits.client_timeout, handshake).await {
        Ok(Ok(stream)) => stream,
        Ok(Err(cause)) => {
            debug!(%peer, "no handshake: {cause}");
            return proxy.metrics.count_turned_away("handshake");
        }
        Err(_) => return proxy.metrics.count_turned_away("slow"),
    };
    let chain = stream.get_ref().1.peer_certificates();
    let connection = Arc::new(Connection {
        chain: chain.unwrap_or_default().to_vec(),
        proxy,
        peer,
        verdict: Mutex::default(),
        activity: watch::Sender::default(),
        _place: place,
    });

    let mut builder = auto::Builder::new(TokioExecutor::new());
    let header_bytes = limits.header_bytes;
    // hyper's own time limit for a head would also close connections that are merely idle.
    (builder.http1().header_read_timeout(None)).max_buf_size(header_bytes as usize);
    (builder.http2().max_concurrent_streams(STREAMS)).max_header_list_size(header_bytes);
    let service = service_fn(|request| {
        let answer = exchange::answer(request, Busy::begin(&connection));
        async { Ok::<_, Infallible>(answer.await) }
    });
    let mut serving = pin!(builder.serve_connection_with_upgrades(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut serving => return,
        () = connection.should_close(&limits) => {}
    }
    if !connection.activity.borrow().has_asked {
        return connection.proxy.metrics.count_turned_away("slow");
    }
    // HTTP/2 gets a GOAWAY, and HTTP/1.1 is closed after the answer under way.
    serving.as_mut().graceful_shutdown();
    tokio::select! {
        _ = serving => {}
        () = connection.idle_for(limits.client_timeout) => {}
    }
}

/// Without these the connection is slower, or outlives a dead caller for longer, and still works.
fn tune(stream: &TcpStream, limits: &ApiLimits) {
    let socket = SockRef::from(stream);
    let _ = socket.set_tcp_nodelay(true);
    let probes = TcpKeepalive::new().with_time(KEEPALIVE);
    let _ = socket.set_tcp_keepalive(&probes.with_interval(KEEPALIVE));
    let _ = socket.set_tcp_user_timeout(Some(limits.idle_timeout));
}

impl Connection {
    /// Who the caller is now.
    pub fn identity(
        &self,
        setup: &Arc<Setup>,
        (agent, auth): (&Agent, &Auth),
    ) -> Result<Arc<Identity>, Refusal> {
        let mut verdict = lock(&self.verdict);
        let stands =
            |it: &&Verdict| Arc::ptr_eq(&it.setup, setup) && it.at.elapsed() < VERDICT_TIME;
        if let Some(known) = verdict.as_ref().filter(stands) {
            return known.identity.clone();
        }
        let identity = (agent.authority.value.verify(&self.chain))
            .map_err(|why| Refusal::new(StatusCode::UNAUTHORIZED, why))
            .and_then(|it| Identity::of(it.subject(), auth).map(Arc::new));
        if identity.is_err() {
            // A renewed certificate can be shown only on a new connection.
            self.activity.send_modify(|it| it.is_unwelcome = true);
        }
        *verdict = Some(Verdict {
            identity: identity.clone(),
            setup: setup.clone(),
            at: Instant::now(),
        });
        identity
    }

    async fn should_close(&self, limits: &ApiLimits) {
        // Even in a drain, a connection that was accepted gets its first answer.
        let first = timeout(limits.client_timeout, self.until(|it| it.has_asked));
        if first.await.is_ok() {
            tokio::select! {
                () = self.proxy.until_closing() => {}
                () = self.until(|it| it.is_unwelcome) => {}
                () = self.idle_for(limits.idle_timeout) => {}
            }
        }
    }

    async fn until(&self, wanted: impl FnMut(&Activity) -> bool) {
        // `self` holds the sender, so the wait cannot fail.
        let _ = self.activity.subscribe().wait_for(wanted).await;
    }

    async fn idle_for(&self, time: Duration) {
        let mut activity = self.activity.subscribe();
        loop {
            let is_idle = activity.borrow_and_update().requests == 0;
            let rest = async {
                if is_idle {
                    sleep(time).await
                } else {
                    pending().await
                }
            };
            tokio::select! {
                biased;
                _ = activity.changed() => {}
                () = rest => return,
            }
        }
    }
}

impl Busy {
    fn begin(connection: &Arc<Connection>) -> Self {
        let activity = &connection.activity;
        activity.send_modify(|it| (it.requests, it.has_asked) = (it.requests + 1, true));
        Self(connection.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.activity.send_modify(|it| it.requests -= 1);
    }
}
