//! Builds `outfall-next`: this source with another map layout, for the tests of upgrade and rollback.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};

use crate::{
    build::{Profile, target_directory},
    shell::{Run, workspace},
};

const SOURCES: [&str; 7] = [
    "Cargo.toml",
    "Cargo.lock",
    "proxy-common",
    "proxy-ebpf",
    "proxy-userspace",
    "tests",
    "xtask",
];

/// A file, some text in it, and what takes its place. Flows and counters each get a new field ahead
/// of others, so that their sizes and most offsets change.
const EDITS: [(&str, &str, &str); 8] = [
    // A version of its own keeps cargo from taking one build for the other.
    ("Cargo.toml", "\"\nedition", "+next\"\nedition"),
    (
        "proxy-userspace/Cargo.toml",
        "[lints]",
        "[[bin]]\nname = \"outfall-next\"\npath = \"src/main.rs\"\n[lints]",
    ),
    (
        "proxy-common/src/lib.rs",
        "LAYOUT_VERSION: u32 = ",
        "LAYOUT_VERSION: u32 = 1 + ",
    ),
    (
        "proxy-common/src/flow/mod.rs",
        "pub struct Flow {",
        "pub struct Flow { pub added: [u64; 8],",
    ),
    (
        "proxy-common/src/flow/slot.rs",
        "size_of::<Slot>() == ",
        "size_of::<Slot>() == 64 + ",
    ),
    (
        "proxy-common/src/maps/counters.rs",
        "pub struct Counters {",
        "pub struct Counters { pub added: u64,",
    ),
    (
        LAYOUT,
        "record!(Slot {",
        "record!(Slot { \"added\" => flow.added,",
    ),
    (
        LAYOUT,
        "record!(Counters {",
        "record!(Counters { \"added\" => added,",
    ),
];
const LAYOUT: &str = "proxy-userspace/src/datapath/hot_restart/layout/mod.rs";

/// It goes beside `outfall`, and shares its compiled dependencies.
pub fn build(profile: Profile) -> Result<()> {
    let copy = target_directory().join("next-version");
    for source in SOURCES {
        mirror(Path::new(source), &copy)?;
    }
    let mut cargo = profile.cargo("build --offline --bin outfall-next");
    cargo.arg("--target-dir").arg(target_directory());
    cargo.current_dir(&copy).run()
}

/// Writes only what differs, so that a second build has nothing to do.
fn mirror(path: &Path, copy: &Path) -> Result<()> {
    let (from, to) = (workspace().join(path), copy.join(path));
    if from.is_dir() {
        for entry in fs::read_dir(&from)? {
            mirror(&path.join(entry?.file_name()), copy)?;
        }
        // A module that has become a folder would be found twice.
        for entry in fs::read_dir(&to).into_iter().flatten() {
            let entry = entry?;
            if entry.file_type()?.is_file() && !from.join(entry.file_name()).exists() {
                fs::remove_file(entry.path())?;
            }
        }
        return Ok(());
    }
    let mut bytes = fs::read(&from).with_context(|| format!("cannot read {}", from.display()))?;
    for (_, old, new) in EDITS.iter().filter(|(file, ..)| path == *file) {
        let text = String::from_utf8(bytes)?;
        ensure!(
            text.contains(old),
            "{} no longer has `{old}`; adjust the edits in {}",
            path.display(),
            file!()
        );
        bytes = text.replacen(old, new, 1).into_bytes();
    }
    if fs::read(&to).ok().as_ref() != Some(&bytes) {
        fs::create_dir_all(to.parent().unwrap_or(copy))?;
        fs::write(&to, bytes).with_context(|| format!("cannot write {}", to.display()))?;
    }
    Ok(())
}
