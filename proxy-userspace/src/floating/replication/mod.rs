//! The thread that keeps the standby's table like the owner's, by mutual TLS.
//!
//! This file opens and accepts connections. Each becomes a `stream` of `frames`, and the `hub` gives
//! them all the changes that eBPF reports. If any change is lost, its stream ends, and the next
//! begins with the whole table again.

mod frames;
mod hub;
mod stream;

use std::{
    io::{self, ErrorKind},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    runtime,
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};
use tracing::{debug, error};

use self::{hub::Hub, stream::SILENCE};
use super::{
    lease::clock,
    shared::{Orders, Part, Shared},
    tasks::while_ordered,
};
use crate::model::floating::{Floating, Rejection};

const REDIAL: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(20))
    .with_max_delay(LONGEST_PAUSE)
    .without_max_times();
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const CONNECT_TIME: Duration = Duration::from_secs(1);

/// Gives the thread's work.
pub fn prepare(shared: Arc<Shared>) -> io::Result<impl FnOnce() + Send> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let ring = shared.replica.changes().map_err(io::Error::other)?;
    Ok(move || {
        if let Err(error) = runtime.block_on(run(&Hub::new(shared, ring))) {
            error!("replication has failed: {error}");
        }
    })
}

async fn run(hub: &Hub) -> io::Result<()> {
    let (shared, mut orders) = (&hub.shared, hub.shared.orders.subscribe());
    let owner = |orders: &Orders| orders.local.zip(orders.replication.follows);
    // A stream outlives the order that opened it: the member that dialled may become the owner.
    let (opened, mut streams) = mpsc::unbounded_channel();
    let accept = async |local| listen(hub, local, |stream| _ = opened.send(stream)).await;
    let dial =
        async |(local, owner)| redial(hub, local, owner, |stream| _ = opened.send(stream)).await;
    let serve = async {
        let mut running = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some(connection) = streams.recv() => {
                    // Each member needs one, and the rest are strangers with a member's address.
                    if running.len() < 2 * Floating::MAX_MEMBERS {
                        running.push(serve(hub, connection));
                    }
                }
                Some(()) = running.next() => {}
            }
        }
    };
    tokio::select! {
        biased;
        _ = orders.wait_for(|orders| orders.is_over) => Ok(()),
        // Ahead of the streams, so that none takes in flows that are then forgotten.
        result = forget_when_ordered(hub) => result,
        result = hub.follow_ring() => result,
        () = while_ordered(shared, |orders| orders.local, accept) => Ok(()),
        () = while_ordered(shared, owner, dial) => Ok(()),
        () = serve => Ok(()),
    }
}

/// A TCP connection that has yet to prove anything.
struct Connection {
    socket: TcpStream,
    peer: IpAddr,
    /// If this member has dialled. It hangs up when the stream has ended.
    dialler: Option<oneshot::Sender<()>>,
}

async fn forget_when_ordered(hub: &Hub) -> io::Result<()> {
    let (shared, mut done) = (&hub.shared, 0);
    let mut orders = shared.orders.subscribe();
    loop {
        let ordered = orders
            .wait_for(|orders| orders.replication.forget != done)
            .await;
        done = ordered.map_err(io::Error::other)?.replication.forget;
        hub.end_all("this member has dropped its flows");
        (shared
            .replica
            .doubt()
            .and_then(|()| shared.replica.forget_doubted()))
        .map_err(io::Error::other)?;
        shared.tell(|state| state.facts.forgotten = done);
    }
}

async fn listen(hub: &Hub, local: SocketAddr, opened: impl Fn(Connection)) {
    let listener = loop {
        let bound = TcpListener::bind(local).await;
        let problem = bound.as_ref().err();
        let problem = problem.map(|error| format!("cannot listen on TCP {local}: {error}"));
        hub.shared.state().note(Part::Listener, problem);
        match bound {
            Ok(listener) => break listener,
            Err(_) => sleep(LONGEST_PAUSE).await,
        }
    };
    loop {
        match listener.accept().await {
            Ok((socket, peer)) if hub.shared.orders.borrow().peers.contains(&peer.ip()) => {
                opened(Connection {
                    socket,
                    peer: peer.ip(),
                    dialler: None,
                });
            }
            Ok(_) => hub.shared.state().reject(Rejection::Stranger),
            // Such as for want of descriptors.
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

/// Opens a stream to the owner whenever there is none.
async fn redial(hub: &Hub, local: SocketAddr, owner: IpAddr, opened: impl Fn(Connection)) {
    let mut pauses = REDIAL.build();
    loop {
        if hub.has_stream_to(owner) {
            sleep(Duration::from_millis(100)).await;
            continue;
        }
        let began = clock();
        match connect(local, owner).await {
            Ok(socket) => {
                let (dialler, ended) = oneshot::channel();
                opened(Connection {
                    socket,
                    peer: owner,
                    dialler: Some(dialler),
                });
                let _ = ended.await;
            }
            Err(error) => {
                let problem = format!("cannot reach {owner} on TCP port {}: {error}", local.port());
                hub.shared.state().note(Part::Stream, Some(problem));
            }
        }
        if clock() > began + 4 * SILENCE {
            pauses = REDIAL.build();
        }
        sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
    }
}

async fn connect(local: SocketAddr, owner: IpAddr) -> io::Result<TcpStream> {
    let socket = match local {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.bind(SocketAddr::new(local.ip(), 0))?;
    timeout(
        CONNECT_TIME,
        socket.connect(SocketAddr::new(owner, local.port())),
    )
    .await?
}

/// Runs one connection to its end, and takes note of how that came.
async fn serve(
    hub: &Hub,
    Connection {
        socket,
        peer,
        dialler,
    }: Connection,
) {
    let (keys, has_dialled) = (hub.shared.state().settings.keys.clone(), dialler.is_some());
    let handshake = async {
        socket.set_nodelay(true)?;
        match has_dialled {
            true => keys.connect(socket).await,
            false => keys.accept(socket).await,
        }
    };
    let (ended, invalid) = match timeout(SILENCE, handshake).await {
        Ok(Ok(secured)) => (
            stream::run(hub, secured, peer, has_dialled).await,
            Rejection::Malformed,
        ),
        Ok(Err(error)) => (Err(error), Rejection::Key),
        Err(elapsed) => (Err(elapsed.into()), Rejection::Key),
    };
    let Err(error) = ended else { return };
    let mut state = hub.shared.state();
    match error.kind() {
        ErrorKind::InvalidData => state.reject(invalid),
        ErrorKind::Unsupported => state.reject(Rejection::Version),
        _ => {}
    }
    // The member that dials closes a stream that it no longer needs, and says so itself if one fails.
    if has_dialled && hub.shared.orders.borrow().replication.follows == Some(peer) {
        let problem = match error.kind() {
            ErrorKind::UnexpectedEof => format!("{peer} has closed the stream of flows"),
            _ => format!("the stream of flows from {peer} has ended: {error}"),
        };
        state.note(Part::Stream, Some(problem));
    } else {
        debug!("the stream with {peer} has ended: {error}");
    }
}
