//! Puts the plugin on the node, and puts it back whenever another program takes it away.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use inotify::{Inotify, WatchMask};
use nix::poll::{PollFd, PollFlags, poll};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    Entry, NAME,
    config_dir::{self, Change, Error},
};
use crate::{
    agent::{
        files::{self, FileError, Survives, cannot},
        health::{Health, Part},
    },
    net::outage::Outage,
};

const OWN_PROGRAM: &str = "/proc/self/exe";
/// inotify does not see a write through a link, nor a directory that is made anew.
const LOOK_MILLISECONDS: u16 = 500;
/// Another program may undo each repair at once.
const PAUSE_AFTER_REPAIR: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Installation {
    pub bin_dir: PathBuf,
    pub conf_dir: PathBuf,
    pub entry: Entry,
    /// Edit the network plugin's conflist, and keep no chained copy of it.
    pub edits_in_place: bool,
}

/// What `stat` says of a file, as far as any change alters it.
type Stamp = (u64, i64, i64);

impl Installation {
    pub fn program(&self) -> PathBuf {
        self.bin_dir.join(NAME)
    }

    /// Blocks until `stop` is cancelled, and leaves everything in place.
    pub fn keep(&self, health: &Health, stop: &CancellationToken) {
        let mut inotify = Inotify::init()
            .inspect_err(|cause| warn!("following the CNI config without inotify: {cause}"))
            .ok();
        let mut outage = Outage::of("install the CNI plugin".into(), "new Pods may not wait");
        let (mut program, mut was_chained) = (None, false);
        while !stop.is_cancelled() {
            if let Some(inotify) = &inotify {
                let changes = WatchMask::CLOSE_WRITE | WatchMask::MOVE | WatchMask::DELETE;
                // The next look makes up for a directory that cannot be watched.
                let _ = (inotify.watches()).add(&self.conf_dir, changes | WatchMask::CREATE);
            }
            let result = self.install(&mut program);
            health.report(Part::Plugin, result.as_ref().err());
            match &result {
                Ok(_) => outage.worked(),
                Err(cause) => outage.failed(cause),
            }
            match &result {
                Ok(Some(Change::Chained(file))) if was_chained => warn!(
                    "another program has changed the CNI config, so Pods may have started \
                     without the plugin; it is back in {}",
                    file.display()
                ),
                Ok(Some(Change::Chained(file))) => {
                    info!("chained the CNI plugin into {}", file.display());
                }
                Ok(Some(Change::Renewed(file))) => {
                    info!(
                        "the CNI config has changed, so {} is renewed",
                        file.display()
                    );
                }
                Ok(None) | Err(_) => {}
            }
            if was_chained && matches!(result, Ok(Some(_))) {
                health.metrics.cni_repairs.inc();
                thread::sleep(PAUSE_AFTER_REPAIR);
            }
            was_chained |= result.is_ok();
            wait_for_change(inotify.as_mut());
        }
    }

    /// The program comes first, since an entry without it would keep every Pod from starting.
    fn install(&self, copied: &mut Option<Stamp>) -> Result<Option<Change>, Error> {
        let program = self.program();
        if copied.is_none() || *copied != stamp(&program) {
            copy_program(OWN_PROGRAM.as_ref(), &program)?;
            *copied = stamp(&program);
        }
        config_dir::chain(&self.conf_dir, &self.entry, self.edits_in_place)
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    let file = fs::metadata(path).ok()?;
    Some((file.ino(), file.ctime(), file.ctime_nsec()))
}

pub(super) fn copy_program(from: &Path, to: &Path) -> Result<(), FileError> {
    if !is_same(from, to).unwrap_or(false) {
        let source = File::open(from).map_err(cannot("read", from))?;
        files::replace(to, source, 0o755, Survives::PowerLoss)?;
    }
    let file = fs::metadata(to).map_err(cannot("read", to))?;
    if file.mode() & 0o100 == 0 {
        let runnable = std::os::unix::fs::PermissionsExt::from_mode(0o755);
        fs::set_permissions(to, runnable).map_err(cannot("set the mode of", to))?;
    }
    Ok(())
}

/// Compares piece by piece, since the program would take a good part of the agent's memory.
fn is_same(one: &Path, other: &Path) -> io::Result<bool> {
    let (one, mut other) = (File::open(one)?, File::open(other)?);
    if one.metadata()?.len() != other.metadata()?.len() {
        return Ok(false);
    }
    let (mut one, mut theirs) = (BufReader::with_capacity(1 << 16, one), Vec::new());
    loop {
        let ours = one.fill_buf()?;
        theirs.resize(ours.len(), 0);
        other.read_exact(&mut theirs)?;
        if ours.is_empty() || ours != theirs {
            return Ok(ours.is_empty());
        }
        one.consume(theirs.len());
    }
}

fn wait_for_change(inotify: Option<&mut Inotify>) {
    let readable =
        (inotify.as_deref()).map(|events| PollFd::new(events.as_fd(), PollFlags::POLLIN));
    // A signal only makes the next look an early one.
    let _ = poll(&mut Vec::from_iter(readable), LOOK_MILLISECONDS);
    if let Some(inotify) = inotify {
        while inotify.read_events(&mut [0; 4096]).is_ok() {}
    }
}
