//! Builds the last release from the repository's history, for the tests of upgrades: the binary
//! `outfall-released`, and in `target/released/dist` its image, its chart and its manual.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    build::{Profile, target_directory},
    dist,
    shell::{Run, workspace},
};

const VERSION: &str = "0.1.0";
const COMMIT: &str = "fccc6009e572e0f3e40e586d6554ce05023be7f9";

/// A file, some text in it, and what takes its place. With a version and a name of its own, cargo
/// keeps this build apart from the current one.
const EDITS: [(&str, &str, &str); 3] = [
    // Its image has a tag of its own, too.
    (
        "deploy/chart/Chart.yaml",
        "appVersion: \"",
        "appVersion: \"released-",
    ),
    ("Cargo.toml", "\"\nedition", "+released\"\nedition"),
    (
        "proxy-userspace/Cargo.toml",
        "[lints]",
        "[[bin]]\nname = \"outfall-released\"\npath = \"src/main.rs\"\n[lints]",
    ),
];

/// It goes beside `outfall`, and shares the compiled dependencies that the two have in common.
pub fn build(profile: Profile) -> Result<()> {
    let source = target_directory().join("released").join(COMMIT);
    if !source.exists() {
        unpack(&source)?;
    }
    let mut cargo = profile.cargo("rustc --package outfall --bin outfall-released");
    cargo.arg("--target-dir").arg(target_directory());
    cargo.current_dir(&source);
    dist::link_statically(cargo)?;

    let directory = source.with_file_name("dist");
    fs::create_dir_all(&directory)?;
    let binary = fs::read(profile.binary("outfall-released"))?;
    let image = dist::host_image(binary, &format!("released-{VERSION}"))?;
    fs::write(directory.join("outfall-image.tar"), image)?;
    let chart = dist::chart(&source.join("deploy/chart"))?;
    fs::write(directory.join(format!("outfall-{VERSION}.tgz")), chart)?;
    for page in fs::read_dir(source.join("docs"))? {
        let page = page?;
        fs::copy(page.path(), directory.join(page.file_name()))?;
    }
    Ok(())
}

/// `source` appears only once it is complete.
fn unpack(source: &Path) -> Result<()> {
    let (draft, archive) = (source.with_extension("new"), source.with_extension("tar"));
    fs::create_dir_all(&draft)?;
    Command::new("git")
        .current_dir(workspace())
        .args(["archive", COMMIT, "--output"])
        .arg(&archive)
        .read()
        .context("the tests of upgrades need a clone with the last release's commit")?;
    let mut tar = Command::new("tar");
    tar.arg("-xf").arg(&archive).current_dir(&draft).run()?;
    fs::remove_file(archive)?;
    for (file, old, new) in EDITS {
        let text = fs::read_to_string(draft.join(file))?;
        ensure!(text.contains(old), "the release's {file} lacks `{old}`");
        fs::write(draft.join(file), text.replacen(old, new, 1))?;
    }
    Ok(fs::rename(draft, source)?)
}
