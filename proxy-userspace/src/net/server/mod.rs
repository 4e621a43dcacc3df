//! An HTTP/1 server that any workload may reach: it accepts connections and runs hyper on each.
//!
//! kubelet must always get through, so `slots` bounds the connections and picks which to evict.

pub mod answer;
mod listener;
mod slots;

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use hyper::{http::request::Parts, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    task::{self, JoinSet},
    time,
};
use tokio_util::sync::CancellationToken;

use self::{answer::Answer, slots::ConnectionSlots};
pub use self::{listener::bind, slots::ConnectionSlot};
use super::outage::Outage;

/// The time a caller has to send a request's head. It also ends idle connections.
const HEAD_TIME: Duration = Duration::from_secs(10);
const HEAD_BYTES: usize = 16 * 1024;
/// The time that callers have to take their last answers.
const LAST_ANSWERS: Duration = Duration::from_millis(500);
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

/// Gives each request its answer.
pub trait Router: Send + Sync + 'static {
    fn answer(&self, request: &Parts, slot: &ConnectionSlot)
    -> impl Future<Output = Answer> + Send;
}

/// Serves until `closing` is cancelled, then finishes the answers under way.
pub async fn serve(listener: TcpListener, routes: impl Router, closing: CancellationToken) {
    let (routes, slots) = (Arc::new(routes), ConnectionSlots::within_file_limit());
    let mut connections = JoinSet::new();
    let mut outage = Outage::of("accept an HTTP connection".into(), "callers wait");
    while let Some(accepted) = closing.run_until_cancelled(listener.accept()).await {
        while connections.try_join_next().is_some() {}
        match accepted {
            Ok((stream, peer)) => {
                outage.worked();
                let slot = slots.admit(peer.ip().to_canonical());
                connections.spawn(serve_connection(
                    stream,
                    slot,
                    routes.clone(),
                    closing.clone(),
                ));
                // Lets this one be read, and an evicted one close, before the next comes in.
                task::yield_now().await;
            }
            Err(error) => {
                outage.failed(&error);
                if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
                    slots.evict();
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

async fn serve_connection(
    stream: TcpStream,
    slot: ConnectionSlot,
    routes: Arc<impl Router>,
    closing: CancellationToken,
) {
    // Only latency depends on it.
    let _ = stream.set_nodelay(true);
    let (slot, routes) = (&slot, &*routes);
    let service = service_fn(|request: hyper::Request<_>| async move {
        let _busy = slot.busy();
        Ok::<_, Infallible>(routes.answer(&request.into_parts().0, slot).await)
    });
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIME)
            .max_buf_size(HEAD_BYTES)
            .title_case_headers(true)
            // Queues a body instead of copying it, so that a concurrency limit knows when it has been sent.
            .writev(true)
            .serve_connection(TokioIo::new(stream), service)
    );
    tokio::select! {
        _ = &mut connection => {}
        () = slot.eviction().cancelled() => {}
        () = closing.cancelled() => {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}
