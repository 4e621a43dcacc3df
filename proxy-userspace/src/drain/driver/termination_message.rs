//! A Pod's metrics die with it, so how it ended is left in its termination message and its log.

use std::{
    fs::OpenOptions,
    io::{ErrorKind, Write},
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use crate::model::handover::ExitReport;

/// What kubelet keeps of a termination message.
const MESSAGE_BYTES: usize = 4096;
/// Container runtimes split log lines at 16 KiB.
const LOG_BYTES: usize = 16_000;

/// Writes the termination message, if kubelet has provided a file for it.
pub fn write(report: &ExitReport, path: &Path) {
    let written = OpenOptions::new()
        .write(true)
        .truncate(true)
        // A pipe with no reader must not hold up the exit.
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .and_then(|mut file| file.write_all(json(report, MESSAGE_BYTES).as_bytes()));
    if let Some(error) = written
        .err()
        .filter(|error| error.kind() != ErrorKind::NotFound)
    {
        tracing::warn!("cannot write the report to {}: {error}", path.display());
    }
}

pub fn log(report: &ExitReport) {
    let json = json(report, LOG_BYTES);
    match report {
        ExitReport::HandedOver(handover) => tracing::info!("{handover}"),
        ExitReport::Drained(drain) if drain.outcome.is_drained() => {
            tracing::info!("drain report: {json}")
        }
        ExitReport::Drained(_) => tracing::warn!("drain report: {json}"),
    }
}

fn json(report: &ExitReport, max_bytes: usize) -> String {
    let text = match report {
        ExitReport::Drained(report) => serde_json::to_string(&report.abridged(max_bytes)),
        ExitReport::HandedOver(handover) => serde_json::to_string(handover),
    };
    text.unwrap_or_default()
}
