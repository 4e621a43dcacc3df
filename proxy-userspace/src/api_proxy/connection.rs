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
use tracing::{debug, warn};

use super::{
    exchange,
    identity::Identity,
    refusal::Refusal,
    setup::{Agent, Setup},
    state::{Place, Proxy, lock},
    strangers::Stranger,
    tls,
};
use crate::model::api_proxy::{ApiLimits, Auth};

const ACCEPT_PAUSE: Duration = Duration::from_millis(10);
const KEEPALIVE: Duration = Duration::from_secs(30);
const STREAMS: u32 = 250;
/// How long a refusal stands, and how often an open request's rights are looked at.
const VERDICT_TIME: Duration = Duration::from_secs(1);
/// For what is on its way to a caller that has stopped reading another answer.
const LAST_BYTES: Duration = Duration::from_millis(500);

/// It counts as open while its task or one of its requests holds it.
pub struct Connection {
    pub proxy: Arc<Proxy>,
    pub peer: SocketAddr,
    chain: Vec<CertificateDer<'static>>,
    verdict: Mutex<Option<Verdict>>,
    activity: watch::Sender<Activity>,
    stranger: Mutex<Option<Stranger>>,
    _place: Place,
}

struct Verdict {
    identity: Result<Arc<Identity>, Refusal>,
    setup: Arc<Setup>,
    until: SystemTime,
}

#[derive(Clone, Copy, Default)]
struct Activity {
    requests: u32,
    has_asked: bool,
    is_unwelcome: bool,
    has_stalled: bool,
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
        let (traffic, limit) = (&proxy.traffic, proxy.limits().connections);
        let place = traffic.connections.take(limit).or_else(|| {
            // The one that is closed is either a stranger's, or this one.
            proxy.metrics.count_turned_away("limit");
            (traffic.strangers.evict()).then(|| traffic.connections.take(u32::MAX))?
        });
        if let Some(place) = place {
            let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
            let (stranger, evicted) = traffic.strangers.add(peer.ip());
            let served = converse(stream, peer, (place, stranger), proxy.clone());
            tokio::spawn(evicted.run_until_cancelled_owned(served));
            // Lets an evicted one close before the next comes in.
            yield_now().await;
        }
    }
}

async fn converse(
    stream: TcpStream,
    peer: SocketAddr,
    (place, stranger): (Place, Stranger),
    proxy: Arc<Proxy>,
) {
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
        stranger: Some(stranger).into(),
        _place: place,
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
        return connection.proxy.metrics.count_turned_away("slow");
    }
    // HTTP/2 gets a GOAWAY, and HTTP/1.1 is closed after the answer under way.
    serving.as_mut().graceful_shutdown();
    tokio::select! {
        _ = serving => {}
        () = connection.idle_for(limits.client_timeout) => {}
        () = async {
            connection.until(|it| it.has_stalled).await;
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
        agent: (&Agent, &Auth),
    ) -> Result<Arc<Identity>, Refusal> {
        // A renewed certificate can be shown only on a new connection.
        let close = |_: &Refusal| self.activity.send_modify(|it| it.is_unwelcome = true);
        self.judge(setup, agent).inspect_err(close)
    }

    /// So that a valid caller is no stranger even before its first request.
    fn identify_early(&self) {
        let setup = self.proxy.setup();
        if let Some(agent) = setup.agent.as_ref().zip(setup.config.auth.as_ref()) {
            // A request will be told of a refusal.
            let _ = self.judge(&setup, agent);
        }
    }

    fn judge(
        &self,
        setup: &Arc<Setup>,
        (agent, auth): (&Agent, &Auth),
    ) -> Result<Arc<Identity>, Refusal> {
        let (mut verdict, now) = (lock(&self.verdict), SystemTime::now());
        let stands = |it: &&Verdict| Arc::ptr_eq(&it.setup, setup) && now < it.until;
        if let Some(known) = verdict.as_ref().filter(stands) {
            return known.identity.clone();
        }
        let identity = (agent.authority.value.verify(&self.chain))
            .map_err(|why| Refusal::new(StatusCode::UNAUTHORIZED, why))
            .and_then(|it| Identity::of(it.subject(), auth).map(Arc::new));
        let expiry = identity.as_ref().ok().and_then(|_| {
            self.welcome();
            tls::next_expiry(&self.chain, now)
        });
        *verdict = Some(Verdict {
            identity: identity.clone(),
            setup: setup.clone(),
            until: expiry.unwrap_or(now + VERDICT_TIME),
        });
        identity
    }

    /// The caller has shown a valid credential, so it gives way to nobody.
    pub fn welcome(&self) {
        lock(&self.stranger).take();
    }

    /// Waits until the caller is no longer all that it was: its certificate has expired, or its CA
    /// or a grant is gone. Without an identity the API server is the judge, and this never ends.
    pub async fn until_revoked(self: Arc<Self>, was: Option<Arc<Identity>>) {
        let Some(was) = was else {
            return pending().await;
        };
        loop {
            let setup = self.proxy.setup();
            let agent = setup.agent.as_ref().zip(setup.config.auth.as_ref());
            let now = agent.and_then(|it| self.identity(&setup, it).ok());
            if !now.is_some_and(|now| was.groups.iter().all(|it| now.groups.contains(it))) {
                return;
            }
            drop(setup);
            sleep(VERDICT_TIME).await;
        }
    }

    /// The caller has stopped reading an answer. Its others may finish.
    pub fn stall(&self) {
        (self.activity).send_modify(|it| (it.has_stalled, it.is_unwelcome) = (true, true));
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
