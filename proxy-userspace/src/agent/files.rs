//! What the agent keeps on its node, and how it writes files that others read at any moment.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::{self, ErrorKind, Read},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

#[derive(Debug, thiserror::Error)]
#[error("cannot {verb} {}: {cause}", path.display())]
pub struct FileError {
    verb: &'static str,
    path: PathBuf,
    cause: io::Error,
}

/// For `map_err`.
pub fn cannot(verb: &'static str, path: &Path) -> impl Fn(io::Error) -> FileError {
    move |cause| FileError {
        verb,
        path: path.into(),
        cause,
    }
}

/// Where agent and plugin meet. Both paths are the same on the host and in the agent's container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Dirs {
    /// It lasts through a restart of the node.
    pub state_dir: PathBuf,
    pub run_dir: PathBuf,
}

impl Dirs {
    pub fn waiting(&self) -> PathBuf {
        self.state_dir.join("waiting.json")
    }

    pub fn sandboxes(&self) -> PathBuf {
        self.state_dir.join("sandboxes")
    }

    pub fn capture(&self) -> PathBuf {
        self.state_dir.join("capture")
    }

    pub fn socket(&self) -> PathBuf {
        self.run_dir.join("agent.sock")
    }

    /// Makes the directories, and keeps other agents out of them until the file is dropped.
    pub fn claim(&self) -> Result<File, FileError> {
        for dir in [&self.run_dir, &self.sandboxes(), &self.capture()] {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
            made.map_err(cannot("make", dir))?;
        }
        let lock = File::open(&self.run_dir).map_err(cannot("open", &self.run_dir))?;
        let locked = lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("an agent runs on this node already"),
            TryLockError::Error(cause) => cause,
        });
        locked.map_err(cannot("lock", &self.run_dir))?;
        Ok(lock)
    }
}

/// What a file must survive.
#[derive(Clone, Copy, PartialEq)]
pub enum Survives {
    ProcessExit,
    PowerLoss,
}

/// A reader sees the old content or the new. An old file's owner and mode stay, and a new one gets
/// `mode`.
pub fn replace(
    path: &Path,
    content: impl Read,
    mode: u32,
    survives: Survives,
) -> Result<(), FileError> {
    replace_if(path, content, mode, survives, || true).map(drop)
}

/// The same for a file that others write too. It asks `is_wanted` at the last moment, and returns
/// the answer.
pub fn replace_if(
    path: &Path,
    mut content: impl Read,
    mode: u32,
    survives: Survives,
    is_wanted: impl Fn() -> bool,
) -> Result<bool, FileError> {
    // No runtime takes a file with this extension for a network's config.
    let draft = path.with_added_extension("outfall-draft");
    let mut write = || {
        let mut file = File::create(&draft)?;
        let old = fs::metadata(path).ok();
        if let Some(old) = &old {
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
        }
        file.set_permissions(old.map_or(Permissions::from_mode(mode), |old| old.permissions()))?;
        io::copy(&mut content, &mut file)?;
        if survives == Survives::PowerLoss {
            file.sync_all()?;
        }
        // A program that is open for writing cannot be run.
        drop(file);
        if !is_wanted() {
            return fs::remove_file(&draft).map(|()| false);
        }
        fs::rename(&draft, path)?;
        if let Some(dir) = path.parent().filter(|_| survives == Survives::PowerLoss) {
            File::open(dir)?.sync_all()?;
        }
        Ok(true)
    };
    let written = write().inspect_err(|_| drop(fs::remove_file(&draft)));
    written.map_err(cannot("write", path))
}

/// Removes a file or a tree, if it is there.
pub fn remove(path: &Path) -> Result<(), FileError> {
    let removed = match path.is_dir() {
        true => fs::remove_dir_all(path),
        false => fs::remove_file(path),
    };
    match removed {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cannot("remove", path)(cause)),
        _ => Ok(()),
    }
}

/// The entries of a directory in the order of their bytes. One that is missing has none.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>, FileError> {
    let paths: io::Result<Vec<PathBuf>> = match fs::read_dir(dir) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()),
    };
    let mut paths = paths.map_err(cannot("list", dir))?;
    paths.sort_by(|one, other| one.as_os_str().cmp(other.as_os_str()));
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_agent_is_kept_out_until_the_first_has_gone() {
        let root = tempfile::tempdir().unwrap();
        let dirs = Dirs {
            state_dir: root.path().join("state"),
            run_dir: root.path().join("run"),
        };
        let first = dirs.claim().unwrap();
        let refusal = dirs.claim().unwrap_err().to_string();
        assert!(refusal.ends_with("runs on this node already"), "{refusal}");
        first.unlock().unwrap();
        dirs.claim().unwrap();
    }
}
