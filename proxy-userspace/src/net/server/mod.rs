//! An HTTP/1 server that any workload may reach: it accepts connections and runs hyper on each.
//!
//! kubelet must always get through, so `seats` bounds the connections and picks which gives way.

pub mod answer;
mod listener;
mod seats;

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use hyper::{http::request::Parts, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    task::{self, JoinSet},
    time,
};
use tokio_util::sync::CancellationToken;

use self::{answer::Answer, seats::Seats};
pub use self::{listener::bind, seats::Seat};

/// The time a caller has to send a request's head. It also ends idle connections.
const HEAD_TIME: Duration = Duration::from_secs(10);
const HEAD_BYTES: usize = 16 * 1024;
/// The time that callers have to take their last answers.
const LAST_ANSWERS: Duration = Duration::from_millis(500);
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

/// Gives each request its answer.
pub trait Router: Send + Sync + 'static {
    fn answer(&self, request: &Parts, seat: &Seat) -> impl Future<Output = Answer> + Send;
}

/// Serves until `closing` is cancelled, then finishes the answers under way.
pub async fn serve(listener: TcpListener, routes: impl Router, closing: CancellationToken) {
    let (routes, seats) = (Arc::new(routes), Seats::within_file_limit());
    let mut connections = JoinSet::new();
    let mut failing = false;
    while let Some(accepted) = closing.run_until_cancelled(listener.accept()).await {
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok((stream, peer)) => {
                failing = false;
                let seat = seats.admit(peer.ip().to_canonical());
                connections.spawn(converse(stream, seat, routes.clone(), closing.clone()));
                // Lets this one be read, and an evicted one close, before the next comes in.
                task::yield_now().await;
            }
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    tracing::warn!("cannot accept an HTTP connection: {error}");
                }
                if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
                    seats.evict();
                }
                time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop(listener);
    let all_done = async { while connections.join_next().await.is_some() {} };
    // Whoever is slower is cut off when the set is dropped.
    let _ = time::timeout(LAST_ANSWERS, all_done).await;
}

async fn converse(
    stream: TcpStream,
    seat: Seat,
    routes: Arc<impl Router>,
    closing: CancellationToken,
) {
    // Only latency depends on it.
    let _ = stream.set_nodelay(true);
    let (seat, routes) = (&seat, &*routes);
    let service = service_fn(|request: hyper::Request<_>| async move {
        let _busy = seat.busy();
        Ok::<_, Infallible>(routes.answer(&request.into_parts().0, seat).await)
    });
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIME)
            .max_buf_size(HEAD_BYTES)
            .title_case_headers(true)
            // Queues a body instead of copying it, so that its lane knows when it has been sent.
            .writev(true)
            .serve_connection(TokioIo::new(stream), service)
    );
    tokio::select! {
        _ = &mut connection => {}
        () = seat.eviction().cancelled() => {}
        () = closing.cancelled() => {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}
