//! The runtime's directory of network configs, of which it uses the first by name.
//!
//! A conflist gets the entry in place. A single plugin's `.conf` cannot hold a chain, so it stays
//! as it is, and a chained copy that sorts before it takes its place.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::{
    Entry,
    conflist::{self, Unfit},
};
use crate::agent::files::{self, FileError, Survives, cannot};

/// It sorts before each of the extensions that a runtime reads.
const COPY_EXTENSION: &str = "by-outfall.conflist";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{} has no network config yet", .0.display())]
    Empty(PathBuf),
    #[error("cannot chain the plugin into {}: {}", .0.display(), .1)]
    Unfit(PathBuf, Unfit),
    #[error("another program is writing {}", .0.display())]
    Busy(PathBuf),
}

/// Puts the entry into the config in use, and returns the file that it had to write, if any. With
/// `always_copies` it edits no file of another's.
pub fn chain(dir: &Path, entry: &Entry, always_copies: bool) -> Result<Option<PathBuf>, Error> {
    let (copies, originals) = configs(dir)?;
    let Some(original) = originals.first() else {
        // A network plugin removes its file to say that it is not ready.
        copies.iter().try_for_each(|copy| files::remove(copy))?;
        return Err(Error::Empty(dir.into()));
    };
    let text = fs::read_to_string(original).map_err(cannot("read", original))?;
    let list = match is_list(original) {
        true => Ok(text.clone()),
        false => conflist::of_single(&text),
    };
    let chained = list.and_then(|list| conflist::with_entry(&list, entry));
    let chained = chained.map_err(|why| Error::Unfit(original.clone(), why))?;

    let (path, is_current);
    if always_copies || !is_list(original) {
        path = original.with_extension(COPY_EXTENSION);
        is_current = fs::read_to_string(&path).is_ok_and(|copy| conflist::extends(&copy, &chained));
        if !is_current {
            // The original may hold credentials.
            files::replace(&path, chained.as_bytes(), 0o600, Survives::PowerLoss)?;
        }
    } else {
        (path, is_current) = (original.clone(), chained == text);
        edit(&path, &text, &chained)?;
    }
    let mut stale = copies.iter().filter(|copy| **copy != path);
    stale.try_for_each(|copy| files::remove(copy))?;
    Ok((!is_current).then_some(path))
}

/// Whether any file has the entry.
pub fn is_chained(dir: &Path) -> Result<bool, FileError> {
    let (copies, originals) = configs(dir)?;
    let has_entry = |path: &PathBuf| {
        let text = fs::read_to_string(path).unwrap_or_default();
        conflist::without_entry(&text).is_ok_and(|rest| rest != text)
    };
    Ok(copies.iter().chain(&originals).any(has_entry))
}

/// Takes the entry out of every file.
pub fn unchain(dir: &Path) -> Result<(), Error> {
    let (copies, originals) = configs(dir)?;
    for path in originals.iter().filter(|path| is_list(path)) {
        // A file that cannot be read or parsed calls no plugin.
        if let Ok(text) = fs::read_to_string(path)
            && let Ok(unchained) = conflist::without_entry(&text)
        {
            edit(path, &text, &unchained)?;
        }
    }
    Ok(copies.iter().try_for_each(|copy| files::remove(copy))?)
}

/// Our copies, and the others' files, each in the runtime's order.
fn configs(dir: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>), FileError> {
    let is_config = |path: &PathBuf| {
        let extension = path.extension().unwrap_or_default();
        ["conf", "conflist", "json"]
            .map(AsRef::as_ref)
            .contains(&extension)
            && !path.is_dir()
    };
    let is_copy = |path: &PathBuf| path.to_string_lossy().ends_with(COPY_EXTENSION);
    Ok(files::list(dir)?
        .into_iter()
        .filter(is_config)
        .partition(is_copy))
}

fn is_list(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension == "conflist")
}

/// A link stays a link.
fn edit(path: &Path, old: &str, new: &str) -> Result<(), Error> {
    if old == new {
        return Ok(());
    }
    let file = path.canonicalize().map_err(cannot("follow", path))?;
    let is_unchanged = || fs::read(&file).is_ok_and(|bytes| bytes == old.as_bytes());
    match files::replace_if(
        &file,
        new.as_bytes(),
        0o600,
        Survives::PowerLoss,
        is_unchanged,
    )? {
        true => Ok(()),
        false => Err(Error::Busy(path.into())),
    }
}
