//! Tar archives that hold no time or owner, so that equal files give equal bytes.

use std::{fs, io::Write, path::Path};

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};
use tar::{Builder, EntryType, Header};

pub struct Archive(Builder<Vec<u8>>);

impl Default for Archive {
    fn default() -> Self {
        Self(Builder::new(Vec::new()))
    }
}

impl Archive {
    pub fn file(&mut self, name: impl AsRef<Path>, content: &[u8]) -> Result<()> {
        self.add(name.as_ref(), EntryType::Regular, content, 0o644)
    }

    pub fn program(&mut self, name: &str, content: &[u8]) -> Result<()> {
        self.add(name.as_ref(), EntryType::Regular, content, 0o755)
    }

    pub fn directory(&mut self, name: &str) -> Result<()> {
        self.add(name.as_ref(), EntryType::Directory, &[], 0o755)
    }

    /// Adds the files below `source` under `name`.
    pub fn tree(&mut self, name: &Path, source: &Path) -> Result<()> {
        if !source.is_dir() {
            return self.file(name, &fs::read(source)?);
        }
        let mut entries = fs::read_dir(source)?.collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_key(fs::DirEntry::file_name);
        entries
            .iter()
            .try_for_each(|entry| self.tree(&name.join(entry.file_name()), &entry.path()))
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        Ok(self.0.into_inner()?)
    }

    fn add(&mut self, name: &Path, kind: EntryType, content: &[u8], mode: u32) -> Result<()> {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        Ok(self.0.append_data(&mut header, name, content)?)
    }
}

pub fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes)?;
    Ok(encoder.finish()?)
}
