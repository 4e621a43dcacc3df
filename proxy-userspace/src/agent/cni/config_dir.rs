//! The runtime's directory of network configs, of which it uses the first by name.
//!
//! Many network plugins write their file anew when they start, which on a node that has restarted
//! is before the agent runs. So the entry goes into a copy that sorts before that file. On request
//! a conflist is edited in place instead, but a single plugin's `.conf` cannot hold a chain.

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

/// What had to be written.
#[derive(Debug, PartialEq)]
pub enum Change {
    /// The config in use lacked the entry.
    Chained(PathBuf),
    /// The copy had the entry, but was behind its original.
    Renewed(PathBuf),
}

/// Puts the entry into the config in use.
pub fn chain(dir: &Path, entry: &Entry, edits_in_place: bool) -> Result<Option<Change>, Error> {
    let (mut copies, originals) = configs(dir)?;
    let mut change = None;
    for (index, original) in originals.iter().enumerate() {
        let copy = original.with_extension(COPY_EXTENSION);
        if index == 0 && edits_in_place && is_list(original) {
            let (text, chained) = read_chained(original, entry)?;
            edit(original, &text, &chained)?;
            change = (text != chained).then(|| Change::Chained(original.clone()));
            break;
        } else if index == 0 {
            change = write_copy(original, &copy, entry)?;
        } else if copies.contains(&copy) {
            // A plugin that has put its own file first, as Multus does, may delegate to this copy.
            // No runtime reads it, so a fault here is none of the node's.
            let _ = write_copy(original, &copy, entry);
        }
        copies.retain(|other| *other != copy);
    }
    // A network plugin removes its file to say that it is not ready, or gone.
    copies.iter().try_for_each(|copy| files::remove(copy))?;
    match originals.is_empty() {
        true => Err(Error::Empty(dir.into())),
        false => Ok(change),
    }
}

/// The file's text, and that as a list with the entry.
fn read_chained(path: &Path, entry: &Entry) -> Result<(String, String), Error> {
    let text = fs::read_to_string(path).map_err(cannot("read", path))?;
    let chained = match is_list(path) {
        true => conflist::with_entry(&text, entry),
        false => conflist::of_single(&text).and_then(|list| conflist::with_entry(&list, entry)),
    };
    Ok((text, chained.map_err(|why| Error::Unfit(path.into(), why))?))
}

fn write_copy(original: &Path, copy: &Path, entry: &Entry) -> Result<Option<Change>, Error> {
    let (_, chained) = read_chained(original, entry)?;
    let old = fs::read_to_string(copy).unwrap_or_default();
    if conflist::extends(&old, &chained) {
        return Ok(None);
    }
    // The original may hold credentials.
    files::replace(copy, chained.as_bytes(), 0o600, Survives::PowerLoss)?;
    Ok(Some(match has_entry(&old) {
        true => Change::Renewed(copy.into()),
        false => Change::Chained(copy.into()),
    }))
}

fn has_entry(text: &str) -> bool {
    conflist::without_entry(text).is_ok_and(|rest| rest != text)
}

/// Whether any file has the entry.
pub fn is_chained(dir: &Path) -> Result<bool, FileError> {
    let (copies, originals) = configs(dir)?;
    let mut texts = copies.iter().chain(&originals).flat_map(fs::read_to_string);
    Ok(texts.any(|text| has_entry(&text)))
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
