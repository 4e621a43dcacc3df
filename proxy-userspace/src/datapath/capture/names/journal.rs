//! Keeps what one Pod has learnt in a file, for the next agent.
//!
//! The first line has the Pod's entries for names, so that the next agent can answer before it has
//! reached the API. Each further line is a [`Change`]. Nothing is synced to the disk: whatever
//! ends the kernel also ends the processes that knew the addresses.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use super::learnt::{self, Binding, Change, Learnt};
use crate::model::capture::Entry;

/// Outdated lines that the file may have beyond as many as there are bindings.
const SPARE_LINES: usize = 1024;

/// A journal, with the entries and the addresses that it holds.
pub type Stored = (Journal, Vec<Entry>, Learnt);

pub struct Journal {
    path: PathBuf,
    /// `None` if the file may be missing or torn, and must be written anew.
    lines: Option<usize>,
}

impl Journal {
    /// A line that is torn or unreadable is left out.
    pub fn open(path: PathBuf) -> io::Result<Stored> {
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => read?,
        };
        let text = String::from_utf8_lossy(&bytes);
        let mut lines = (text.split_inclusive('\n')).filter_map(|line| line.strip_suffix('\n'));
        let entries = serde_json::from_str(lines.next().unwrap_or_default());
        let mut learnt = Learnt::default();
        (lines.filter_map(parse)).for_each(|change| learnt.apply(change));
        let journal = Self { path, lines: None };
        Ok((journal, entries.unwrap_or_default(), learnt))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_whole(&self) -> bool {
        self.lines.is_some()
    }

    /// `learnt` is still without these changes.
    pub fn append(
        &mut self,
        changes: &[Change],
        entries: &[Entry],
        learnt: &Learnt,
    ) -> io::Result<()> {
        let most = 2 * learnt.iter().len() + SPARE_LINES;
        let before = match self.lines {
            Some(lines) if lines <= most => lines,
            _ => self
                .rewrite(entries, learnt)
                .map(|()| learnt.iter().len())?,
        };
        self.lines = None;
        let text: String = (changes.iter().map(|(binding, at)| line(binding, *at))).collect();
        let mut file = File::options().append(true).open(&self.path)?;
        file.write_all(text.as_bytes())?;
        self.lines = Some(before + changes.len());
        Ok(())
    }

    pub fn rewrite(&mut self, entries: &[Entry], learnt: &Learnt) -> io::Result<()> {
        self.lines = None;
        let names: Vec<&Entry> = (entries.iter().filter(|entry| learnt::is_name(entry))).collect();
        let mut text = serde_json::to_string(&names)? + "\n";
        text.extend(learnt.iter().map(|(binding, at)| line(binding, *at)));
        let draft = self.path.with_extension("new");
        fs::write(&draft, text)?;
        fs::rename(draft, &self.path)?;
        self.lines = Some(learnt.iter().len());
        Ok(())
    }
}

fn line((address, name): &Binding, expiry: u64) -> String {
    format!("{expiry} {address} {name}\n")
}

fn parse(line: &str) -> Option<Change> {
    let (expiry, rest) = line.split_once(' ')?;
    let (address, name) = rest.split_once(' ')?;
    Some(((address.parse().ok()?, name.into()), expiry.parse().ok()?))
}
