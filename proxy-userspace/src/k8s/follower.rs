//! Follows one object by its name, which the API server serves from an index.

use std::time::Duration;

use futures_util::StreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{
    api::{Api, Changes, Error, Outage, jittered},
    objects::Object,
};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a watch runs before it is renewed, at most.
const SPAN: Duration = Duration::from_secs(290);
/// A watch that the server has not ended this long after its span is on a dead connection.
const OVERDUE: Duration = Duration::from_secs(10);

/// News of the object, which is `None` while it does not exist.
pub enum Sight<T> {
    /// It was read anew. Versions since the last sight may have been missed.
    Read(Option<T>),
    /// Its very next version.
    Changed(Option<T>),
    /// The API has failed, and will be tried again.
    Lost,
}

pub struct Follower<T> {
    api: Api,
    selector: String,
    span: Duration,
    outage: Outage,
    /// Where a watch goes on from. `None` calls for a read.
    version: Option<String>,
    watch: Option<(Changes<T>, Instant)>,
    not_before: Instant,
    pause: Duration,
}

impl<T: Object> Follower<T> {
    /// `loss` tells the log what a failure leads to.
    pub fn new(api: Api, name: &str, loss: &'static str) -> Self {
        Self {
            api,
            selector: format!("metadata.name={name}"),
            span: SPAN,
            outage: Outage::of(format!("watch {} {name}", T::KIND), loss),
            version: None,
            watch: None,
            not_before: Instant::now(),
            pause: FIRST_PAUSE,
        }
    }

    /// A shorter span finds a dead connection sooner.
    pub fn renewing_within(self, span: Duration) -> Self {
        Self { span, ..self }
    }

    /// Waits for news. Dropping the future loses none.
    pub async fn next(&mut self) -> Sight<T> {
        self.advance().await.unwrap_or_else(|cause| {
            (self.version, self.watch) = (None, None);
            self.not_before = Instant::now() + jittered(self.pause);
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
            // 410 only says that the version is too old to go on from.
            if !matches!(cause, Error::Refused { code: 410, .. }) {
                self.outage.failed(&cause);
            }
            Sight::Lost
        })
    }

    /// Reads the object as it is now, whatever the watch has yet to deliver.
    pub async fn reread(&mut self) -> Sight<T> {
        (self.version, self.watch, self.not_before) = (None, None, Instant::now());
        self.next().await
    }

    async fn advance(&mut self) -> Result<Sight<T>, Error> {
        loop {
            let Some((changes, overdue)) = &mut self.watch else {
                sleep_until(self.not_before).await;
                match self.version.clone() {
                    Some(version) => self.open(&version).await?,
                    None => return self.read().await,
                }
                continue;
            };
            let change = timeout_at(*overdue, changes.next()).await;
            let (object, exists) = match change.map_err(|_| Error::Silent)?.transpose()? {
                Some(WatchEvent::Added(it) | WatchEvent::Modified(it)) => (it, true),
                Some(WatchEvent::Deleted(it)) => (it, false),
                Some(WatchEvent::Bookmark(mark)) => {
                    self.version = Some(mark.metadata.resource_version);
                    self.pause = FIRST_PAUSE;
                    continue;
                }
                Some(WatchEvent::Error(status)) => return Err(kube::Error::Api(status).into()),
                None => {
                    self.watch = None;
                    continue;
                }
            };
            self.version = Some(object.metadata().resource_version.clone());
            self.pause = FIRST_PAUSE;
            return Ok(Sight::Changed(exists.then_some(object)));
        }
    }

    /// A list with no version is never stale, and gives a version even for a missing object.
    async fn read(&mut self) -> Result<Sight<T>, Error> {
        let params = ListParams::default().fields(&self.selector);
        let mut list = self.api.list(&params).await?;
        self.version = Some(list.metadata.resource_version);
        Ok(Sight::Read(list.items.pop()))
    }

    async fn open(&mut self, version: &str) -> Result<(), Error> {
        let span = jittered(self.span);
        let params = WatchParams::default().fields(&self.selector);
        let params = params.timeout(span.as_secs() as u32);
        let changes = self.api.watch(&params, version).await?;
        self.watch = Some((changes, Instant::now() + span + OVERDUE));
        // A server that ends each watch at once must not be called in a tight loop.
        self.not_before = Instant::now() + FIRST_PAUSE;
        self.outage.worked();
        Ok(())
    }
}
