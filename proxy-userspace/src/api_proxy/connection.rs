//! A caller's connection, from its handshake to its orderly end.

use std::{
    convert::Infallible,
    future::pending,
    net::SocketAddr,
    pin::pin,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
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
    task::yield_now,
    time::{sleep, timeout},
};
use tokio_rustls::rustls::pki_types::CertificateDer;
use tracing::debug;

use super::{
    exchange,
    identity::Identity,
    refusal::Refusal,
    setup::{Impersonator, Setup},
    state::{Permit, Proxy, lock},
    unauthenticated::Evictable,
};
use crate::{
    model::api_proxy::{ApiLimits, Auth},
    net::outage::Outage,
};

const ACCEPT_PAUSE: Duration = Duration::from_millis(10);
const KEEPALIVE: Duration = Duration::from_secs(30);
const STREAMS: u32 = 250;
/// How long a refusal stands, and how often an open request's rights are looked at.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);
/// For what is on its way to a caller that has stopped reading another answer.
const LAST_BYTES: Duration = Duration::from_millis(500);

/// It counts as open while its task or one of its requests holds it.
pub struct Connection {
    pub proxy: Arc<Proxy>,
    pub peer: SocketAddr,
    chain: Vec<CertificateDer<'static>>,
    authentication: Mutex<Option<Authentication>>,
    activity: watch::Sender<Activity>,
    evictable: Mutex<Option<Evictable>>,
    _permit: Permit,
}

struct Authentication {
    identity: Result<Arc<Identity>, Refusal>,
    setup: Arc<Setup>,
    until: SystemTime,
}

#[derive(Clone, Copy, Default)]
struct Activity {
    requests: u32,
    has_asked: bool,
    must_close: bool,
    has_stalled: bool,
}

/// A request, until the last byte of its answer or its session.
pub struct Busy(pub Arc<Connection>);

pub async fn accept(listener: TcpListener, proxy: Arc<Proxy>) -> Infallible {
    let mut outage = Outage::of("accept a connection".into(), "callers wait");
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                outage.failed(&error);
                sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        outage.worked();
        *lock(&proxy.traffic.last_arrival) = Some(Instant::now());
        let (traffic, limit) = (&proxy.traffic, proxy.limits().connections);
        let permit = traffic.connections.take(limit).or_else(|| {
            // The one that is closed is either an unauthenticated one, or this one.
            proxy.metrics.count_refused("limit");
            (traffic.unauthenticated.evict()).then(|| traffic.connections.take(u32::MAX))?
        });
        if let Some(permit) = permit {
            let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
            let (evictable, evicted) = traffic.unauthenticated.add(peer.ip());
            let served = serve_connection(stream, peer, (permit, evictable), proxy.clone());
            tokio::spawn(evicted.run_until_cancelled_owned(served));
            // Lets an evicted one close before the next comes in.
            yield_now().await;
        }
    }
}

async fn serve_connection(
    stream: TcpStream,
    peer: SocketAddr,
    (permit, evictable): (Permit, Evictable),
    proxy: Arc<Proxy>,
) {
    let setup = proxy.setup();
    let limits = setup.config.limits;
    tune(&stream, &limits);
    let handshake = setup
        .server_tls
        .value
        .acceptor(setup.impersonator.is_some());
    let handshake = handshake.accept(stream);
    drop(setup);
    let stream = match timeout(limits.client_timeout, handshake).await {
        Ok(Ok(stream)) => stream,
        Ok(Err(cause)) => {
            debug!(%peer, "no handshake: {cause}");
            return proxy.metrics.count_refused("handshake");
        }
        Err(_) => return proxy.metrics.count_refused("slow"),
    };
    let chain = stream.get_ref().1.peer_certificates();
    let connection = Arc::new(Connection {
        chain: chain.unwrap_or_default().to_vec(),
        proxy,
        peer,
        authentication: Mutex::default(),
        activity: watch::Sender::default(),
        evictable: Some(evictable).into(),
        _permit: permit,
    });
    connection.identify_early();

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
        return connection.proxy.metrics.count_refused("slow");
    }
    // HTTP/2 gets a GOAWAY, and HTTP/1.1 is closed after the answer under way.
    serving.as_mut().graceful_shutdown();
    tokio::select! {
        _ = serving => {}
        () = connection.idle_for(limits.client_timeout) => {}
        () = async {
            connection.until(|activity| activity.has_stalled).await;
            connection.idle_for(LAST_BYTES).await;
        } => {}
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
        impersonator: (&Impersonator, &Auth),
    ) -> Result<Arc<Identity>, Refusal> {
        // A renewed certificate can be shown only on a new connection.
        let close = |_: &Refusal| {
            self.activity
                .send_modify(|activity| activity.must_close = true)
        };
        self.authenticate(setup, impersonator).inspect_err(close)
    }

    /// So that a valid caller counts as authenticated even before its first request.
    fn identify_early(&self) {
        let setup = self.proxy.setup();
        if let Some(impersonator) = setup.auth() {
            // A request will be told of a refusal.
            let _ = self.authenticate(&setup, impersonator);
        }
    }

    fn authenticate(
        &self,
        setup: &Arc<Setup>,
        (impersonator, auth): (&Impersonator, &Auth),
    ) -> Result<Arc<Identity>, Refusal> {
        let (mut authentication, now) = (lock(&self.authentication), SystemTime::now());
        let stands =
            |known: &&Authentication| Arc::ptr_eq(&known.setup, setup) && now < known.until;
        if let Some(known) = authentication.as_ref().filter(stands) {
            return known.identity.clone();
        }
        let identity = (impersonator.client_cas.value.verify(&self.chain))
            .map_err(|why| Refusal::new(StatusCode::UNAUTHORIZED, why))
            .and_then(|certificate| Identity::of(certificate.subject(), auth).map(Arc::new));
        let expiry = identity.as_ref().ok().and_then(|_| {
            self.mark_authenticated();
            impersonator.client_cas.value.next_expiry(&self.chain, now)
        });
        *authentication = Some(Authentication {
            identity: identity.clone(),
            setup: setup.clone(),
            until: expiry.unwrap_or(now + RECHECK_INTERVAL),
        });
        identity
    }

    /// The caller has shown a valid credential, so its connection is never evicted.
    pub fn mark_authenticated(&self) {
        lock(&self.evictable).take();
    }

    /// Waits until the caller is no longer all that it was: its certificate has expired, or its CA
    /// or a grant is gone. Without an identity the API server decides, and this never ends.
    pub async fn until_revoked(self: Arc<Self>, was: Option<Arc<Identity>>) {
        let Some(was) = was else {
            return pending().await;
        };
        loop {
            let setup = self.proxy.setup();
            let impersonator = setup.auth();
            let now =
                impersonator.and_then(|impersonator| self.identity(&setup, impersonator).ok());
            if !now.is_some_and(|now| was.groups.iter().all(|group| now.groups.contains(group))) {
                return;
            }
            drop(setup);
            sleep(RECHECK_INTERVAL).await;
        }
    }

    /// The caller has stopped reading an answer. Its others may finish.
    pub fn stall(&self) {
        (self.activity)
            .send_modify(|activity| (activity.has_stalled, activity.must_close) = (true, true));
    }

    async fn should_close(&self, limits: &ApiLimits) {
        // Even in a drain, a connection that was accepted gets its first answer.
        let first = timeout(
            limits.client_timeout,
            self.until(|activity| activity.has_asked),
        );
        if first.await.is_ok() {
            tokio::select! {
                () = self.proxy.until_closing() => {}
                () = self.until(|activity| activity.must_close) => {}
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
        activity.send_modify(|activity| {
            (activity.requests, activity.has_asked) = (activity.requests + 1, true)
        });
        Self(connection.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0
            .activity
            .send_modify(|activity| activity.requests -= 1);
    }
}
