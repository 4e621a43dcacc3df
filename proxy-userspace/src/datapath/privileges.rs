//! The capabilities that the data plane needs.

use caps::{CapSet, Capability};

use super::error::{Doing, Error};

pub const NEEDED: [(Capability, &str); 3] = [
    (Capability::CAP_NET_ADMIN, "to attach to interfaces"),
    (
        Capability::CAP_SYS_ADMIN,
        "to load eBPF programs and adopt the previous process's maps",
    ),
    (
        Capability::CAP_NET_RAW,
        "to reset connections at a deadline",
    ),
];

pub fn require() -> Result<(), Error> {
    let held = caps::read(None, CapSet::Effective).doing("read this process's capabilities")?;
    let missing: Vec<String> = NEEDED
        .iter()
        .filter(|(capability, _)| !held.contains(capability))
        .map(|(capability, purpose)| format!("{capability} ({purpose})"))
        .collect();
    if missing.is_empty() {
        Ok(())
    } else {
        Err(Error::Capabilities(missing.join(", ")))
    }
}
