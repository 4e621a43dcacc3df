//! Bounds the routes that read the data plane, in threads and in memory.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use bytes::Bytes;
use hyper::StatusCode;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::{self, AbortHandle},
    time,
};

use crate::net::server::{ConnectionSlot, answer::Refusal};

const QUEUE_TIME: Duration = Duration::from_secs(8);
/// The time a caller has to read an answer that does not fit in the socket's buffer.
const SEND_TIME: Duration = Duration::from_secs(5);

/// A queue of requests, of which a few at a time are worked on or sent.
pub struct ConcurrencyLimit {
    permits: Arc<Semaphore>,
    /// An address has one request at a time in the queue, so its backlog delays only itself.
    addresses: Mutex<HashMap<IpAddr, Weak<Semaphore>>>,
}

type Permits = [OwnedSemaphorePermit; 2];

impl ConcurrencyLimit {
    pub fn new(at_once: usize) -> Self {
        Self {
            permits: Arc::new(Semaphore::new(at_once)),
            addresses: Mutex::default(),
        }
    }

    async fn acquire(&self, peer: IpAddr) -> Option<Permits> {
        let own = self.queue_of(peer).acquire_owned().await.ok()?;
        Some([own, self.permits.clone().acquire_owned().await.ok()?])
    }

    fn queue_of(&self, peer: IpAddr) -> Arc<Semaphore> {
        let mut queues = self
            .addresses
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = queues.get(&peer).and_then(Weak::upgrade);
        let queue = queue.unwrap_or_else(|| Arc::new(Semaphore::new(1)));
        queues.insert(peer, Arc::downgrade(&queue));
        queue
    }

    /// Makes a body on a blocking thread. The permits last until the body has been sent, and a
    /// caller that hangs up does not free them before the work has ended.
    pub async fn render(
        &self,
        slot: &ConnectionSlot,
        work: impl FnOnce() -> Result<Vec<u8>, Refusal> + Send + 'static,
    ) -> Result<Bytes, Refusal> {
        Refusal::if_greedy(slot)?;
        let Ok(Some(permits)) = time::timeout(QUEUE_TIME, self.acquire(slot.peer())).await else {
            return Err(Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "too many callers are ahead; try again",
            ));
        };
        let done = task::spawn_blocking(move || (work(), permits)).await;
        let (body, permits) =
            done.map_err(|e| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, e))?;
        let (body, eviction) = (body?, slot.eviction().clone());
        let timer = task::spawn(async move {
            time::sleep(SEND_TIME).await;
            eviction.cancel();
        });
        Ok(Bytes::from_owner(Unsent {
            body,
            timer: timer.abort_handle(),
            _permits: permits,
        }))
    }
}

struct Unsent {
    body: Vec<u8>,
    timer: AbortHandle,
    _permits: Permits,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.timer.abort();
    }
}
