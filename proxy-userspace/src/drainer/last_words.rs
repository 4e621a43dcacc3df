//! A Pod's metrics die with it, so the word of how it ended is left where it will be found.

use std::{
    fs::OpenOptions,
    io::{ErrorKind, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use crate::model::handover::Parting;

/// What kubelet keeps of a termination message.
const MESSAGE_BYTES: usize = 4096;
/// Container runtimes split log lines at 16 KiB.
const LOG_BYTES: usize = 16_000;

/// Writes the termination message, if kubelet has provided a file for it.
pub fn leave(parting: &Parting, path: &Path) {
    let written = OpenOptions::new()
        .write(true)
        .truncate(true)
        // A pipe with no reader must not hold up the exit.
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .and_then(|mut file| file.write_all(json(parting, MESSAGE_BYTES).as_bytes()));
    if let Some(error) = written.err().filter(|e| e.kind() != ErrorKind::NotFound) {
        tracing::warn!("cannot write the report to {}: {error}", path.display());
    }
}

pub fn log(parting: &Parting) {
    let json = json(parting, LOG_BYTES);
    match parting {
        Parting::HandedOver(handover) => tracing::info!("{handover}"),
        Parting::Drained(it) if it.outcome.is_drained() => tracing::info!("drain report: {json}"),
        Parting::Drained(_) => tracing::warn!("drain report: {json}"),
    }
}

fn json(parting: &Parting, max_bytes: usize) -> String {
    let text = match parting {
        Parting::Drained(report) => serde_json::to_string(&report.abridged(max_bytes)),
        Parting::HandedOver(handover) => serde_json::to_string(handover),
    };
    text.unwrap_or_default()
}
