//! Keeps the config that the API gave last, for as long as the mounted file is behind it.
//!
//! kubelet cannot refresh the file while the API server is away. A container that restarts then
//! would bring back Services and `allowFrom` entries that have been removed. The copy lies in
//! `/dev/shm`, which lasts as long as the Pod, like the data plane. An `emptyDir` would stop
//! `kubectl drain`.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::PathBuf,
};

use tracing::warn;

use crate::config::Format;

pub struct Cache(PathBuf);

impl Cache {
    pub fn of(namespace: &str, config_map: &str) -> Self {
        Self(format!("/dev/shm/outfall_{namespace}_{config_map}").into())
    }

    /// Other containers of the Pod can write to the folder, so another user's file does not count.
    pub fn load<C: Format>(&self) -> Option<C> {
        let owner = fs::symlink_metadata(&self.0).ok()?.uid();
        (owner == nix::unistd::geteuid().as_raw()).then(|| C::load(&self.0).ok())?
    }

    pub fn store(&self, text: &str) {
        if let Err(cause) = self.replace(text) {
            let path = self.0.display();
            warn!("cannot write {path}, so a restart may apply an older config: {cause}");
        }
    }

    fn replace(&self, text: &str) -> io::Result<()> {
        let draft = self.0.with_added_extension("new");
        match fs::remove_file(&draft) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => return Err(cause),
            _ => {}
        }
        let mut options = File::options();
        let mut file = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&draft)?;
        file.write_all(text.as_bytes())?;
        fs::rename(draft, &self.0)
    }

    pub fn clear(&self) {
        // Usually there is none.
        let _ = fs::remove_file(&self.0);
    }
}
