//! Tells an uninstall from a roll, and cleans the node.
//!
//! Both end in SIGTERM. By then Helm has deleted the agent's RBAC too, so it can ask nothing, and a
//! refusal is no proof: a starting API server gives one as well. But the API checks a watch only
//! when it is opened, so one on the agent's own DaemonSet still brings the deletion.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client, runtime::watcher::Event};

use super::{
    Error,
    cni::{config_dir, install::Installation},
    files,
    view::{Key, watches::named},
};
use crate::{datapath::Capture, k8s::informer};

/// Two watches that are renewed at different times, so that one is always open.
const WATCH_SECONDS: [u32; 2] = [283, 173];
/// For the runtime to load its config, and to end the calls that it began under the old one.
const RELOAD_TIME: Duration = Duration::from_secs(2);

/// The flag is set while the DaemonSet is known to be deleted.
pub fn watch_for_deletion(client: &Client, daemon_set: &Key) -> Arc<AtomicBool> {
    let is_deleted = Arc::new(AtomicBool::new(false));
    for seconds in WATCH_SECONDS {
        let api = Api::<DaemonSet>::namespaced(client.clone(), &daemon_set.namespace);
        let (is_deleted, mut fate) = (is_deleted.clone(), Fate::default());
        let observe = move |event| {
            if let Some(news) = fate.observe(event) {
                is_deleted.store(news, Ordering::Relaxed);
            }
        };
        let config = named(&daemon_set.name).timeout(seconds);
        tokio::spawn(informer::run(api, config, || {}, observe));
    }
    is_deleted
}

#[derive(Default)]
struct Fate {
    /// A name that is merely wrong must not make each roll an uninstall.
    has_existed: bool,
    is_in_list: bool,
}

impl Fate {
    /// Whether the DaemonSet is deleted, if the event tells.
    fn observe(&mut self, event: Event<DaemonSet>) -> Option<bool> {
        match event {
            Event::Init => {
                self.is_in_list = false;
                None
            }
            Event::InitApply(object) | Event::Apply(object) => {
                (self.has_existed, self.is_in_list) = (true, true);
                Some(object.metadata.deletion_timestamp.is_some())
            }
            Event::InitDone => (self.has_existed && !self.is_in_list).then_some(true),
            Event::Delete(_) => Some(true),
        }
    }
}

/// The caller has claimed the directories. They stay, empty, since they may be mount points.
pub fn clean(
    installation: &Installation,
    capture: Result<Capture, Error>,
    keeps_program: bool,
) -> Result<(), Error> {
    let dirs = &installation.entry.dirs;
    // This alone lets every Pod start, whatever fails below.
    files::remove(&dirs.waiting())?;
    let unchained = config_dir::unchain(&installation.conf_dir);
    let detached = capture.and_then(|capture| Ok(capture.remove()?));
    unchained?;
    thread::sleep(RELOAD_TIME);
    if !keeps_program {
        files::remove(&installation.program())?;
    }
    // Another attempt needs the records.
    detached?;
    let rest = [dirs.socket(), dirs.capture(), dirs.sandboxes()];
    Ok(rest.iter().try_for_each(|path| files::remove(path))?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn fate(events: impl IntoIterator<Item = Event<DaemonSet>>) -> Option<bool> {
        let mut fate = Fate::default();
        let news = events.into_iter().filter_map(|event| fate.observe(event));
        news.fold(None, |_, latest| Some(latest))
    }

    #[test]
    fn only_a_daemon_set_that_was_seen_to_go_counts_as_deleted() {
        use Event::*;
        let alive = DaemonSet::default;
        let going = json!({"metadata": {"deletionTimestamp": "2030-01-01T00:00:00Z"}});
        assert_eq!(fate([Init, InitDone]), None);
        assert_eq!(fate([Init, InitApply(alive()), InitDone]), Some(false));
        // A list that is refused ends after its first event.
        assert_eq!(fate([Apply(alive()), Init, Init]), Some(false));
        assert_eq!(fate([Apply(alive()), Init, InitDone]), Some(true));
        assert_eq!(fate([Apply(alive()), Delete(alive())]), Some(true));
        assert_eq!(
            fate([Apply(serde_json::from_value(going).unwrap())]),
            Some(true)
        );
        assert_eq!(fate([Delete(alive()), Apply(alive())]), Some(false));
    }
}
