//! kube's `watcher`, for callers who must know when it is in doubt.
//!
//! A `watcher` reconnects in silence, and after an error it does not say when it works again. A drain
//! needs both, so the client that the `watcher` is given reports each watch request as an event.
//! Only a digest of each object is passed on.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use backon::ExponentialBuilder;
use futures_util::StreamExt;
use hyper::Request;
use kube::{
    Api, Client, ResourceExt,
    client::Body,
    runtime::{utils::ResetTimerBackoff, watcher},
};
use tokio::{
    sync::{Mutex, mpsc},
    task::JoinSet,
    time::{Instant, sleep, sleep_until},
};
use tower::service_fn;

use super::{
    api::{self, Error, Outage},
    objects::Object,
};

/// How many events may wait for their reader.
const QUEUE: usize = 256;
/// A server that ends each watch at once must not be called in a tight loop.
const MIN_RENEWAL: Duration = Duration::from_secs(1);
/// The usual [`Options::backoff`].
pub(super) const BACKOFF: (Duration, Duration) =
    (Duration::from_millis(500), Duration::from_secs(15));
/// After so long without a failure, the backoff starts over.
const BACKOFF_RESET: Duration = Duration::from_secs(60);

/// Digests by their objects' names.
pub type Table<D> = BTreeMap<String, D>;

pub enum Event<D> {
    /// The whole collection. Versions since the last event may have been missed.
    Listed(Table<D>),
    /// The watch is open, and goes on from the last event.
    Opened,
    /// The very next change. `None` is a deletion.
    Changed(String, Option<D>),
    /// After either of these, changes are late until `Opened`.
    Ended,
    Failed(Error),
}

/// An event of one object, which is `None` while it does not exist.
pub enum ObjectEvent<K> {
    /// It was read anew. Versions since the last event may have been missed.
    Read(Option<K>),
    /// Its very next version.
    Changed(Option<K>),
    Failed,
}

#[derive(Clone)]
pub struct Options {
    pub config: watcher::Config,
    /// The first and the longest pause after a failure. Jitter adds up to as much again.
    pub backoff: (Duration, Duration),
    /// The longest pause, jitter included, while the server is away and so suffers no load.
    pub max_pause_while_down: Duration,
}

/// The events of a watch, and its task.
type Running<D> = (mpsc::Receiver<Event<D>>, JoinSet<()>);

/// Runs until it is dropped.
pub struct Watch<D> {
    start: Box<dyn Fn() -> Running<D> + Send + Sync>,
    running: Running<D>,
    resource: String,
    outage: Outage,
    has_opened: bool,
    trouble: Option<String>,
    /// The last event. There is none while a list is awaited.
    heard_at: Option<Instant>,
}

impl<D: Send + 'static> Watch<D> {
    /// `scope` is [`Api::all`] or [`Api::default_namespaced`].
    pub fn new<K: Object>(
        client: &Client,
        scope: fn(Client) -> Api<K>,
        options: Options,
        outage: Outage,
        digest: impl Fn(K) -> D + Clone + Send + Sync + 'static,
    ) -> Self {
        let client = client.clone();
        let start = move || {
            let ((sender, events), mut task) = (mpsc::channel(QUEUE), JoinSet::new());
            task.spawn(run(
                client.clone(),
                scope,
                options.clone(),
                digest.clone(),
                sender,
            ));
            (events, task)
        };
        Self {
            running: start(),
            start: Box::new(start),
            resource: K::plural(&()).into(),
            outage,
            has_opened: false,
            trouble: None,
            heard_at: None,
        }
    }

    /// Dropping the future loses nothing.
    pub async fn next(&mut self) -> Event<D> {
        let Some(event) = self.running.0.recv().await else {
            return std::future::pending().await;
        };
        self.heard_at = Some(Instant::now());
        let resource = &self.resource;
        match &event {
            Event::Listed(_) | Event::Changed(..) => {}
            Event::Opened => {
                (self.has_opened, self.trouble) = (true, None);
                self.outage.worked();
            }
            Event::Ended => {
                self.trouble = Some(format!("the API server ended the watch of {resource}"))
            }
            Event::Failed(cause) => {
                self.trouble = Some(format!("cannot watch {resource}: {cause}"));
                if !is_expired(cause) {
                    self.outage.failed(cause);
                }
            }
        }
        event
    }

    /// Starts over with a list, which is never stale, whatever the watch has yet to deliver.
    pub fn relist(&mut self) {
        (self.running, self.heard_at) = ((self.start)(), None);
    }

    /// For how long its connection may have been dead. `None` while a list is awaited.
    pub fn silence(&self) -> Option<Duration> {
        self.heard_at.map(|time| time.elapsed())
    }

    /// Whether the collection has been listed, and its watch opened.
    pub fn is_synced(&self) -> bool {
        self.has_opened
    }

    /// Why changes are not coming.
    pub fn trouble(&self) -> Option<&str> {
        self.trouble.as_deref()
    }
}

impl<K: Object> Watch<K> {
    /// Watches one object. `loss` tells the log what a failure leads to. A watch is renewed after
    /// `timeout` seconds, by default 290, and a dead connection is noticed no sooner.
    pub fn named(
        client: &Client,
        scope: fn(Client) -> Api<K>,
        name: &str,
        loss: &'static str,
        timeout: Option<u32>,
    ) -> Self {
        let config = watcher::Config {
            timeout,
            ..Default::default()
        };
        let options = Options {
            config: config.fields(&format!("metadata.name={name}")),
            backoff: BACKOFF,
            max_pause_while_down: Duration::MAX,
        };
        let outage = Outage::of(format!("watch {} {name}", K::kind(&())), loss);
        Self::new(client, scope, options, outage, |object| object)
    }

    /// Dropping the future loses nothing.
    pub async fn next_version(&mut self) -> ObjectEvent<K> {
        loop {
            match self.next().await {
                Event::Listed(table) => return ObjectEvent::Read(table.into_values().next()),
                Event::Changed(_, object) => return ObjectEvent::Changed(object),
                Event::Failed(_) => return ObjectEvent::Failed,
                Event::Opened | Event::Ended => {}
            }
        }
    }
}

impl<D: PartialEq> Event<D> {
    /// Returns whether the table may have changed.
    pub fn apply_to(self, table: &mut Table<D>) -> bool {
        match self {
            Self::Listed(all) => *table = all,
            Self::Changed(name, digest) if table.get(&name) == digest.as_ref() => return false,
            Self::Changed(name, Some(digest)) => drop(table.insert(name, digest)),
            Self::Changed(name, None) => drop(table.remove(&name)),
            Self::Opened | Self::Ended | Self::Failed(_) => return false,
        }
        true
    }
}

async fn run<K: Object, D: Send + 'static>(
    client: Client,
    scope: fn(Client) -> Api<K>,
    options: Options,
    digest: impl Fn(K) -> D,
    events: mpsc::Sender<Event<D>>,
) {
    let mut pauses = pauses(options.backoff);
    let list_and_watch = || {
        let api = scope(reporting(client.clone(), events.clone()));
        watcher(api, options.config.clone()).boxed()
    };
    let (mut stream, mut listing) = (list_and_watch(), Table::new());
    while let Some(event) = stream.next().await {
        let event = match event {
            Ok(watcher::Event::Init) => {
                listing.clear();
                continue;
            }
            Ok(watcher::Event::InitApply(object)) => {
                listing.insert(object.name_any(), digest(object));
                continue;
            }
            Ok(watcher::Event::InitDone) => Event::Listed(mem::take(&mut listing)),
            Ok(watcher::Event::Apply(object)) => {
                Event::Changed(object.name_any(), Some(digest(object)))
            }
            Ok(watcher::Event::Delete(object)) => Event::Changed(object.name_any(), None),
            Err(error) => {
                let (cause, can_resume) = explain(error);
                if !can_resume || is_expired(&cause) {
                    stream = list_and_watch();
                }
                let mut pause = pauses.next().unwrap_or(options.backoff.1);
                if is_expired(&cause) || !matches!(cause, Error::Refused { .. }) {
                    pause = pause.min(options.max_pause_while_down);
                }
                let _ = events.send(Event::Failed(cause)).await;
                sleep(pause).await;
                continue;
            }
        };
        let _ = events.send(event).await;
    }
}

/// The pause after each failure, without end. kube's `backoff` adapter starts over at each attempt
/// to list, so its pauses would never grow.
pub(super) fn pauses((first, longest): (Duration, Duration)) -> impl Iterator<Item = Duration> {
    let backoff = ExponentialBuilder::new()
        .with_min_delay(first)
        .with_max_delay(longest);
    let backoff = watcher::ExponentialBackoff::from(backoff.with_jitter().without_max_times());
    ResetTimerBackoff::new(backoff, BACKOFF_RESET)
}

/// The cause, and whether the watch can go on from its last version with no change lost.
fn explain(error: watcher::Error) -> (Error, bool) {
    use watcher::Error::*;
    match error {
        WatchStartFailed(cause) | WatchFailed(cause @ kube::Error::ReadEvents(_)) => {
            (cause.into(), true)
        }
        InitialListFailed(cause) | WatchFailed(cause) => (cause.into(), false),
        WatchError(status) => (kube::Error::Api(status).into(), false),
        NoResourceVersion => (Error::Exchange("it has no resourceVersion".into()), false),
    }
}

/// The version is too old to go on from, as is usual after a restart of the server.
fn is_expired(cause: &Error) -> bool {
    matches!(cause, Error::Refused { code: 410, .. })
}

/// A client that sends `Opened` for each watch that the server accepts, and `Ended` before the next.
fn reporting<D: Send + 'static>(client: Client, events: mpsc::Sender<Event<D>>) -> Client {
    let namespace = client.default_namespace().to_owned();
    let opened_at = Arc::new(Mutex::new(None::<Instant>));
    let service = service_fn(move |request: Request<Body>| {
        let (client, events, opened_at) = (client.clone(), events.clone(), opened_at.clone());
        async move {
            if !api::is_watch(&request) {
                return client.send(request).await;
            }
            let mut opened_at = opened_at.lock().await;
            if let Some(time) = opened_at.take() {
                let _ = events.send(Event::Ended).await;
                sleep_until(time + MIN_RENEWAL).await;
            }
            let response = client.send(request).await?;
            if response.status().is_success() {
                *opened_at = Some(Instant::now());
                let _ = events.send(Event::Opened).await;
            }
            Ok(response)
        }
    });
    Client::new(service, namespace)
}
