//! Follows the config file as it changes.
//!
//! One `stat` of the path on each tick sees every kind of change alike: a write in place, a rename,
//! a swap of any symlink on the way, a deletion. inotify serves only to tell whether a writer still
//! has the file open. Without it, the file must stand still for longer before it is believed.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::{Edit, Edits, Format, read};

const TICK: Duration = Duration::from_millis(200);

// For how many ticks the file must stand still before it is read:
/// when no writer has it open;
const WHEN_CLOSED: u32 = 1;
/// when that cannot be known, or the file is missing or empty, as in the middle of a save;
const WHEN_UNSURE: u32 = 5;
/// when a writer keeps it open, as some never close it.
const WHEN_OPEN: u32 = 50;

/// Reports each change of the file's content from now on, until the receiver is dropped.
///
/// Call it before [`load`](super::load), so that no change falls between the two.
pub fn follow<C: Format>(path: impl Into<PathBuf>) -> Edits<C> {
    let inotify = Inotify::init()
        .inspect_err(|cause| tracing::warn!("following the config without inotify: {cause}"));
    let mut watcher = FileWatcher::new(path.into(), inotify.ok());
    let (sender, receiver) = mpsc::channel(1);
    thread::spawn(move || {
        while !sender.is_closed() {
            thread::sleep(TICK);
            if let Some(change) = watcher.tick() {
                // A receiver that has gone ends the loop.
                let _ = sender.blocking_send(change);
            }
        }
    });
    receiver
}

/// What `stat` says of a file, as far as any change alters it.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    inode: (u64, u64),
    bytes: u64,
    changed: (i64, i64),
}

impl Stamp {
    /// `None` for all but a regular file: a pipe cannot be read twice.
    fn of(path: &Path) -> Option<Self> {
        let file = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some(Self {
            inode: (file.dev(), file.ino()),
            bytes: file.len(),
            changed: (file.ctime(), file.ctime_nsec()),
        })
    }
}

pub(super) struct FileWatcher {
    path: PathBuf,
    writers: Option<Writers>,
    stamp: Option<Stamp>,
    /// Ticks since the last sign of a change that has not been read yet.
    still_for: Option<u32>,
    /// A digest of the content last read, or `None` if that failed.
    content: Option<Vec<u8>>,
}

impl FileWatcher {
    pub fn new(path: PathBuf, inotify: Option<Inotify>) -> Self {
        let mut writers = inotify.map(Writers::new);
        if let Some(writers) = &mut writers {
            writers.watch_target(&path);
        }
        let stamp = Stamp::of(&path);
        Self {
            content: stamp
                .and_then(|_| read(&path).ok())
                .map(|bytes| digest(&bytes)),
            // Timestamps are coarse, so a write in this very instant may leave the stamp as it is.
            still_for: stamp.map(|_| 0),
            path,
            writers,
            stamp,
        }
    }

    pub fn tick<C: Format>(&mut self) -> Option<Edit<C>> {
        let stamp = Stamp::of(&self.path);
        let written = self.writers.as_mut().is_some_and(Writers::read_events);
        if written || stamp != self.stamp {
            if let Some(writers) = &mut self.writers {
                writers.watch_target(&self.path);
            }
            self.stamp = stamp;
            self.still_for = Some(0);
            return None;
        }
        let still_for = self.still_for.as_mut()?;
        *still_for += 1;
        if *still_for < self.ticks_to_wait() {
            return None;
        }
        let bytes = read(&self.path);
        if Stamp::of(&self.path) != stamp {
            return None;
        }
        // The cause may pass with no change to the file, as a lack of descriptors does.
        self.still_for = (stamp.is_some() && bytes.is_err()).then_some(0);
        let content = bytes.as_deref().ok().map(digest);
        if content == self.content {
            return None;
        }
        self.content = content;
        Some(bytes.and_then(|bytes| C::parse(&self.path.display().to_string(), &bytes)))
    }

    fn ticks_to_wait(&self) -> u32 {
        let has_content = self.stamp.is_some_and(|stamp| stamp.bytes > 0);
        match self.writers.as_ref().and_then(|writers| writers.open) {
            Some(true) => WHEN_OPEN,
            Some(false) if has_content => WHEN_CLOSED,
            _ => WHEN_UNSURE,
        }
    }
}

fn digest(bytes: &[u8]) -> Vec<u8> {
    Sha256::digest(bytes).to_vec()
}

/// Watches the folder of the file that the path leads to, so as to see a new file's writer too.
struct Writers {
    inotify: Inotify,
    file: PathBuf,
    watch: Option<WatchDescriptor>,
    /// Whether the file was written and not closed since. `None` with no word of it, as when it is
    /// written from another host.
    open: Option<bool>,
}

impl Writers {
    fn new(inotify: Inotify) -> Self {
        Self {
            inotify,
            file: PathBuf::new(),
            watch: None,
            open: None,
        }
    }

    fn watch_target(&mut self, path: &Path) {
        let Ok(file) = path.canonicalize() else {
            return;
        };
        let mask = WatchMask::MODIFY | WatchMask::CLOSE_WRITE | WatchMask::MOVED_TO;
        let mut watches = self.inotify.watches();
        let watch = file
            .parent()
            .and_then(|folder| watches.add(folder, mask).ok());
        if watch != self.watch || file != self.file {
            self.open = None;
        }
        if let Some(old) = self.watch.take().filter(|old| Some(old) != watch.as_ref()) {
            // This fails if the folder is gone, and then so is the watch.
            let _ = watches.remove(old);
        }
        (self.file, self.watch) = (file, watch);
    }

    /// Reads the queued events, and says whether any was about the file.
    fn read_events(&mut self) -> bool {
        let mut buffer = [0; 4096];
        let mut written = false;
        while let Ok(events) = self.inotify.read_events(&mut buffer) {
            for event in events {
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    self.open = None;
                } else if Some(&event.wd) == self.watch.as_ref()
                    && event.name == self.file.file_name()
                {
                    self.open = Some(event.mask.contains(EventMask::MODIFY));
                    written = true;
                }
            }
        }
        written
    }
}
