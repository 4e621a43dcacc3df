//! A Pod's metrics die with it, so the report of its drain is left where it will be found.

use std::{
    fs::OpenOptions,
    io::{ErrorKind, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use crate::model::drain::Report;

/// What kubelet keeps of a termination message.
const MESSAGE_BYTES: usize = 4096;
/// Container runtimes split log lines at 16 KiB.
const LOG_BYTES: usize = 16_000;

/// Writes the termination message, if kubelet has provided a file for it.
pub fn leave(report: &Report, path: &Path) {
    let written = OpenOptions::new()
        .write(true)
        .truncate(true)
        // A pipe with no reader must not hold up the exit.
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .and_then(|mut file| file.write_all(json(report, MESSAGE_BYTES).as_bytes()));
    if let Some(error) = written.err().filter(|e| e.kind() != ErrorKind::NotFound) {
        tracing::warn!("cannot write the report to {}: {error}", path.display());
    }
}

pub fn log(report: &Report) {
    let json = json(report, LOG_BYTES);
    if report.outcome.is_drained() {
        tracing::info!("drain report: {json}");
    } else {
        tracing::warn!("drain report: {json}");
    }
}

fn json(report: &Report, max_bytes: usize) -> String {
    serde_json::to_string(&report.abridged(max_bytes)).unwrap_or_default()
}
