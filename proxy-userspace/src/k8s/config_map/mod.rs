//! Follows the config in its ConfigMap, since kubelet can take a minute to refresh the file.
//!
//! The API decides whenever it answers. The file counts only when it does not, and then only if
//! `history` shows that the file is the newer of the two. `cache` carries that across a restart.

mod cache;
mod history;

use std::{path::Path, time::Duration};

use cache::Cache;
use history::{History, Version};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, api::ListParams};
use tokio::{sync::mpsc, time::timeout};
use tracing::{info, warn};

use super::{
    api::Error,
    watch::{ObjectEvent, Watch},
};
use crate::config::{self, Edit, Edits, Format};

const LOSS: &str = "edits apply only once kubelet has refreshed the file";
/// How long an edit of the file waits for the API.
const TIME_LIMIT: Duration = Duration::from_secs(1);
/// How long the start waits for it.
const TIME_LIMIT_AT_START: Duration = Duration::from_secs(3);

/// Logs why there is none.
pub async fn read<C: Format>(client: &Client, name: &str, file: &Path) -> Option<C> {
    let cache = Cache::of(client.default_namespace(), name);
    // A list needs no right beyond those of the watch.
    let params = ListParams::default().fields(&format!("metadata.name={name}"));
    let api = Api::<ConfigMap>::default_namespaced(client.clone());
    let list = timeout(TIME_LIMIT_AT_START, api.list(&params)).await;
    let list = list.map_or(Err(Error::Silent), |list| list.map_err(Error::from));
    let config = list
        .map_err(|cause| cause.to_string())
        .and_then(|mut list| {
            let (map, key) = (list.items.pop().ok_or("it does not exist")?, key_of(file));
            let config = match text_of(map, &key) {
                Some(text) => C::parse(name, text.as_bytes()).inspect(|_| cache.store(&text)),
                None => Err(config::missing_key(name, &key)),
            };
            config.map_err(|cause| cause.to_string())
        });
    let tell = |cause: &String| info!("ConfigMap {name} cannot be read through the API: {cause}");
    config.inspect_err(tell).ok()
}

/// The config that this Pod has had from the API, if the mounted file had not caught up with it.
pub fn cached<C: Format>(client: &Client, name: &str) -> Option<C> {
    let config = Cache::of(client.default_namespace(), name).load()?;
    warn!("starting with ConfigMap {name} as last read, since the mounted file may be older");
    Some(config)
}

pub fn merge<C: Format>(
    client: Client,
    name: &str,
    file: &Path,
    loaded: &Edit<C>,
    in_force: &C,
    file_edits: Edits<C>,
) -> Edits<C> {
    let mut history = History::new(version(loaded));
    history.api_shows(Some(in_force.hash()), false);
    let merger = Merger {
        cache: Cache::of(client.default_namespace(), name),
        watch: Watch::named(&client, Api::default_namespaced, name, LOSS, None),
        origin: format!("ConfigMap {name}"),
        key: key_of(file),
        history,
        text: None,
        missing: false,
    };
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(merger.run(file_edits, sender));
    receiver
}

struct Merger {
    watch: Watch<ConfigMap>,
    origin: String,
    key: String,
    history: History,
    cache: Cache,
    /// The config as the API last showed it, to pass over edits of labels and other keys.
    text: Option<String>,
    missing: bool,
}

impl Merger {
    async fn run<C: Format>(mut self, mut file_edits: Edits<C>, merged: mpsc::Sender<Edit<C>>) {
        loop {
            if self.history.file_is_current() {
                self.cache.clear();
            }
            let edit = tokio::select! {
                event = self.watch.next_version() => self.on_api(event),
                Some(edit) = file_edits.recv() => self.on_file(edit).await,
            };
            if let Some(edit) = edit
                && merged.send(edit).await.is_err()
            {
                return;
            }
        }
    }

    fn on_api<C: Format>(&mut self, event: ObjectEvent<ConfigMap>) -> Option<Edit<C>> {
        let (map, unbroken) = match event {
            ObjectEvent::Read(map) => (map, false),
            ObjectEvent::Changed(map) => (map, true),
            ObjectEvent::Failed => return None,
        };
        let was_missing = std::mem::replace(&mut self.missing, map.is_none());
        if self.missing && !was_missing {
            warn!("{} does not exist; keeping the last config", self.origin);
        }
        let text = text_of(map?, &self.key);
        if unbroken && text.is_some() && text == self.text {
            return None;
        }
        let edit = match &text {
            Some(text) => C::parse(&self.origin, text.as_bytes()),
            None => Err(config::missing_key(&self.origin, &self.key)),
        };
        if let (Ok(_), Some(text)) = (&edit, &text) {
            self.cache.store(text);
        }
        self.text = text;
        let is_news = self.history.api_shows(version(&edit), unbroken);
        is_news.then_some(edit)
    }

    async fn on_file<C: Format>(&mut self, edit: Edit<C>) -> Option<Edit<C>> {
        let version = version(&edit);
        if self.history.file_catches_up(&version) {
            return None;
        }
        self.watch.relist();
        if let Ok(event @ ObjectEvent::Read(Some(_))) =
            timeout(TIME_LIMIT, self.watch.next_version()).await
        {
            let newest = self.on_api(event);
            self.history.file_catches_up(&version);
            return newest;
        }
        if !self.history.file_overtakes(version) {
            let origin = &self.origin;
            warn!(
                "passing over an edit of the file, which may be older than {origin} as last read"
            );
            return None;
        }
        self.text = None;
        Some(edit)
    }
}

fn key_of(file: &Path) -> String {
    file.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into()
}

/// The entry named as the file is, or else the only one, which a mount may have renamed.
fn text_of(map: ConfigMap, key: &str) -> Option<String> {
    let mut data = map.data?;
    match data.len() {
        1 => data.into_values().next(),
        _ => data.remove(key),
    }
}

fn version<C: Format>(edit: &Edit<C>) -> Version {
    edit.as_ref().ok().map(C::hash)
}
