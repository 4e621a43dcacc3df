//! Keeps the setup in step with the config and with the files that it names.

use std::{collections::BTreeSet, convert::Infallible, path::PathBuf, sync::Arc, time::Duration};

use tokio::{task::block_in_place, time::sleep};
use tracing::{error, info};

use super::{
    setup::Setup,
    state::{self, Proxy, lock},
};
use crate::{
    config::{Edit, Edits, Format},
    model::api_proxy::ApiConfig,
};

const PAUSE: Duration = Duration::from_secs(1);

pub struct Reloader {
    proxy: Arc<Proxy>,
    folder: PathBuf,
    /// Why the latest edit is not in force.
    refusal: Option<String>,
    /// That edit, if all that it lacks is its files, which may yet come.
    awaited: Option<ApiConfig>,
    /// The files that are not in force, as last logged.
    faults: BTreeSet<String>,
}

impl Reloader {
    pub fn new(proxy: Arc<Proxy>, folder: PathBuf) -> Self {
        Self {
            proxy,
            folder,
            refusal: None,
            awaited: None,
            faults: BTreeSet::new(),
        }
    }

    pub async fn run(mut self, mut edits: Edits<ApiConfig>) -> Infallible {
        loop {
            tokio::select! {
                Some(edit) = edits.recv() => block_in_place(|| self.take(edit)),
                () = sleep(PAUSE) => block_in_place(|| self.look_at_files()),
            }
            let error = self.refusal.as_ref().or(self.faults.first());
            lock(&self.proxy.config_status).error = error.cloned();
        }
    }

    fn take(&mut self, edit: Edit<ApiConfig>) {
        self.awaited = edit.as_ref().ok().cloned();
        let applied = edit
            .map_err(|error| error.to_string())
            .and_then(|config| self.apply(config));
        if let Err(cause) = applied {
            self.proxy.metrics.count_reload(false);
            error!("keeping the last good config: {cause}");
            self.refusal = Some(cause);
        }
    }

    fn apply(&mut self, config: ApiConfig) -> Result<(), String> {
        let proxy = &self.proxy;
        let setup = Setup::new(config, &self.folder, Some(&proxy.setup()))?;
        let hash = setup.config.hash();
        proxy.drainer.reconfigure(state::plan(&setup.config));
        *lock(&proxy.setup) = setup.into();
        proxy.metrics.count_reload(true);
        info!(%hash, "applied the edited config");
        lock(&proxy.config_status).hash = hash;
        (self.refusal, self.awaited) = (None, None);
        Ok(())
    }

    fn look_at_files(&mut self) {
        if let Some(config) = self.awaited.clone() {
            // Its failure has been logged.
            let _ = self.apply(config);
        }
        let mut setup = Setup::clone(&self.proxy.setup());
        let (mut has_changed, known) = (false, std::mem::take(&mut self.faults));
        for change in setup.renew() {
            match change {
                Ok(key) => {
                    info!("reloaded {key}");
                    has_changed = true;
                }
                Err(cause) => {
                    if !known.contains(&cause) {
                        error!("keeping the last good file: {cause}");
                    }
                    self.faults.insert(cause);
                }
            }
        }
        if has_changed {
            *lock(&self.proxy.setup) = setup.into();
        }
    }
}
