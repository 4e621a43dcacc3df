//! Keeps a digest of each object of a collection: a paged list, then a watch that is resumed.
//!
//! It serves drains, which have no time to lose, so it retries far sooner than a `follower`.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use kube::api::{ListParams, WatchEvent, WatchParams};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{
    api::{Api, Changes, Error, Outage, jittered},
    objects::Object,
};

const LOSS: &str = "witnesses cannot clear the drain";
/// A Node can take tens of kilobytes, and a page is held whole while it is parsed.
const PAGE: u32 = 250;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// The longest pause while the server is away, and while it is there but refuses.
const PAUSE_WHILE_AWAY: Duration = Duration::from_secs(1);
const PAUSE_WHILE_REFUSED: Duration = Duration::from_secs(5);
/// A watch that has lasted this long starts the pauses over.
const STEADY: Duration = Duration::from_secs(2);
const SPAN: Duration = Duration::from_secs(290);
/// A watch that the server has not ended this long after its span is on a dead connection.
const OVERDUE: Duration = Duration::from_secs(10);

/// Digests by their objects' names.
pub type Table<D> = BTreeMap<String, D>;

pub enum Update<D> {
    /// The whole collection. Versions since the last update may have been missed.
    Listed(Table<D>),
    /// The very next change. `None` is a deletion.
    Changed(String, Option<D>),
    /// Nothing more is heard, for this cause, until `Resumed` or `Listed`.
    Lost(String),
    /// Changes go on from the last one. Those that were missed are still to come.
    Resumed,
}

/// Which objects of a kind are meant.
pub enum Scope {
    All,
    Named(String),
    Labelled(String),
}

/// The updates of a collection, and whether they are coming.
pub struct Mirror<D> {
    updates: BoxStream<'static, Update<D>>,
    listed: bool,
    trouble: Option<String>,
}

impl<D: Send + 'static> Mirror<D> {
    /// Sends nothing until it is polled.
    pub fn new<T: Object>(
        api: &Api,
        scope: Scope,
        digest: impl Fn(&T) -> D + Send + Sync + 'static,
    ) -> Self {
        let (field_selector, label_selector) = match scope {
            Scope::All => (None, None),
            Scope::Named(name) => (Some(format!("metadata.name={name}")), None),
            Scope::Labelled(labels) => (None, Some(labels)),
        };
        let reader = Reader {
            api: api.clone(),
            params: ListParams {
                field_selector,
                label_selector,
                ..ListParams::default().limit(PAGE)
            },
            digest: Box::new(digest),
            outage: Outage::of(format!("watch {}", T::RESOURCE), LOSS),
            version: None,
            watch: None,
            not_before: Instant::now(),
            pause: FIRST_PAUSE,
        };
        let updates = stream::unfold(reader, |mut it| async { Some((it.next().await, it)) });
        Self {
            updates: updates.boxed(),
            listed: false,
            trouble: None,
        }
    }

    /// Dropping the future loses nothing, and interrupts no request.
    pub async fn next(&mut self) -> Update<D> {
        let Some(update) = self.updates.next().await else {
            return std::future::pending().await;
        };
        self.listed |= matches!(update, Update::Listed(_));
        self.trouble = match &update {
            Update::Lost(cause) => Some(cause.clone()),
            _ => None,
        };
        update
    }

    pub fn is_listed(&self) -> bool {
        self.listed
    }

    pub fn trouble(&self) -> Option<&str> {
        self.trouble.as_deref()
    }
}

impl<D: PartialEq> Update<D> {
    /// Returns whether the table may have changed.
    pub fn apply_to(self, table: &mut Table<D>) -> bool {
        match self {
            Self::Listed(all) => *table = all,
            Self::Changed(name, digest) if table.get(&name) == digest.as_ref() => return false,
            Self::Changed(name, Some(digest)) => drop(table.insert(name, digest)),
            Self::Changed(name, None) => drop(table.remove(&name)),
            Self::Lost(_) | Self::Resumed => return false,
        }
        true
    }
}

struct Reader<T, D> {
    api: Api,
    params: ListParams,
    digest: Box<dyn Fn(&T) -> D + Send + Sync>,
    outage: Outage,
    /// Where a watch goes on from. `None` calls for a list.
    version: Option<String>,
    /// With the time at which it was opened.
    watch: Option<(Changes<T>, Instant)>,
    not_before: Instant,
    pause: Duration,
}

impl<T: Object, D> Reader<T, D> {
    async fn next(&mut self) -> Update<D> {
        let cause = match self.advance().await {
            Ok(Some(update)) => return update,
            Ok(None) => None,
            Err(cause) => Some(cause),
        };
        if (self.watch.take()).is_some_and(|(_, opened)| opened.elapsed() > STEADY) {
            self.pause = FIRST_PAUSE;
        }
        match &cause {
            // The version is too old to go on from, as is usual after a restart of the server.
            Some(Error::Refused { code: 410, .. }) => self.version = None,
            Some(cause) => self.outage.failed(cause),
            None => {}
        }
        self.pause = self.pause.min(match cause {
            Some(Error::Refused { code, .. }) if code != 410 => PAUSE_WHILE_REFUSED,
            _ => PAUSE_WHILE_AWAY,
        });
        self.not_before = Instant::now() + jittered(self.pause);
        self.pause *= 2;
        Update::Lost(match cause {
            Some(cause) => format!("cannot watch {}: {cause}", T::RESOURCE),
            None => format!("the API server ended the watch of {}", T::RESOURCE),
        })
    }

    /// `None` is the end of a watch.
    async fn advance(&mut self) -> Result<Option<Update<D>>, Error> {
        let Some((changes, opened)) = &mut self.watch else {
            sleep_until(self.not_before).await;
            return self.connect().await.map(Some);
        };
        loop {
            let change = timeout_at(*opened + SPAN + OVERDUE, changes.next()).await;
            let (object, exists) = match change.map_err(|_| Error::Silent)?.transpose()? {
                Some(WatchEvent::Added(it) | WatchEvent::Modified(it)) => (it, true),
                Some(WatchEvent::Deleted(it)) => (it, false),
                Some(WatchEvent::Bookmark(mark)) => {
                    self.version = Some(mark.metadata.resource_version);
                    continue;
                }
                Some(WatchEvent::Error(status)) => {
                    self.version = None;
                    return Err(kube::Error::Api(status).into());
                }
                None => return Ok(None),
            };
            let metadata = object.metadata();
            self.version = Some(metadata.resource_version.clone());
            let digest = exists.then(|| (self.digest)(&object));
            return Ok(Some(Update::Changed(metadata.name.clone(), digest)));
        }
    }

    /// A list is handed on only with its watch open, as it is worth nothing without.
    async fn connect(&mut self) -> Result<Update<D>, Error> {
        let (version, update) = match self.version.clone() {
            Some(version) => (version, Update::Resumed),
            None => self.list().await?,
        };
        let params = WatchParams {
            field_selector: self.params.field_selector.clone(),
            label_selector: self.params.label_selector.clone(),
            ..WatchParams::default().timeout(SPAN.as_secs() as u32)
        };
        let changes = self.api.watch(&params, &version).await?;
        (self.version, self.watch) = (Some(version), Some((changes, Instant::now())));
        self.outage.worked();
        Ok(update)
    }

    /// A list with no version is never stale, and its pages are of one moment.
    async fn list(&mut self) -> Result<(String, Update<D>), Error> {
        let (mut params, mut table) = (self.params.clone(), Table::new());
        loop {
            let page = self.api.list::<T>(&params).await?;
            let entry = |it: &T| (it.metadata().name.clone(), (self.digest)(it));
            table.extend(page.items.iter().map(entry));
            params.continue_token = page.metadata.next_page.filter(|it| !it.is_empty());
            if params.continue_token.is_none() {
                return Ok((page.metadata.resource_version, Update::Listed(table)));
            }
        }
    }
}
