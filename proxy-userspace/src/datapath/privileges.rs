//! The capabilities that the data plane needs.

use std::fs;

use super::error::{Doing, Error, absent};

/// Bit, name and use.
pub const NEEDED: [(u32, &str, &str); 3] = [
    (12, "CAP_NET_ADMIN", "to attach to interfaces"),
    (
        21,
        "CAP_SYS_ADMIN",
        "to load eBPF programs and adopt a predecessor's maps",
    ),
    (13, "CAP_NET_RAW", "to reset connections at a deadline"),
];

/// The effective set, as a mask.
pub fn effective() -> Result<u64, Error> {
    let action = "read this process's capabilities";
    let status = fs::read_to_string("/proc/self/status").doing(action)?;
    status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok())
        .ok_or_else(|| absent("CapEff line"))
        .doing(action)
}

pub fn require() -> Result<(), Error> {
    let held = effective()?;
    let missing: Vec<String> = NEEDED
        .iter()
        .filter(|(bit, ..)| held >> bit & 1 == 0)
        .map(|(_, name, purpose)| format!("{name} ({purpose})"))
        .collect();
    if missing.is_empty() {
        Ok(())
    } else {
        Err(Error::Capabilities(missing.join(", ")))
    }
}
