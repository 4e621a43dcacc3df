//! A client for conda-forge: the machine's own, or else a micromamba in the cache.

use std::{
    fs,
    path::Path,
    process::Command,
    sync::{Mutex, PoisonError},
};

use anyhow::{Context, Result};

use super::{apt, cache};
use crate::shell::{Run, find};

/// The conda project's library comes compiled from PyPI, where its crates would take minutes.
const RATTLER: &str = "py-rattler==0.28.0";

const INSTALL_MICROMAMBA: &str = r#"
import asyncio, sys
from rattler import VirtualPackage, install, solve

async def main():
    packages = await solve(["conda-forge"], ["micromamba"], virtual_packages=VirtualPackage.detect())
    await install(packages, sys.argv[1], show_progress=False)

asyncio.run(main())
"#;

/// A command that puts the packages that are added as its arguments into the environment `prefix`.
pub fn install_into(prefix: &Path) -> Result<Command> {
    let mut command = match ["micromamba", "mamba", "conda"].into_iter().find_map(find) {
        Some(client) => Command::new(client),
        None => own_micromamba()?,
    };
    let exists = is_environment(prefix);
    command
        .arg(if exists { "install" } else { "create" })
        .args("--yes --quiet --override-channels --channel conda-forge --prefix".split(' '))
        .arg(prefix);
    Ok(command)
}

pub fn is_environment(prefix: &Path) -> bool {
    prefix.join("conda-meta").is_dir()
}

fn own_micromamba() -> Result<Command> {
    // The compilers and the labs are set up side by side, and both may come here.
    static FETCHING: Mutex<()> = Mutex::new(());
    let _one_at_a_time = FETCHING.lock().unwrap_or_else(PoisonError::into_inner);
    let prefix = cache()?.join("micromamba");
    let program = prefix.join("bin/micromamba");
    if !program.is_file() {
        fetch_micromamba(&prefix).context(
            "cannot install micromamba, which takes Python 3.10 or later with pip; \
             put micromamba, mamba or conda on PATH instead",
        )?;
    }
    let mut command = Command::new(program);
    command.env("MAMBA_ROOT_PREFIX", prefix);
    Ok(command)
}

fn fetch_micromamba(prefix: &Path) -> Result<()> {
    let pip = || {
        let mut command = Command::new("python3");
        command.args(["-m", "pip"]);
        command
    };
    if pip().arg("--version").read().is_err() && find("apt-get").is_some() {
        apt::install(&["python3-pip"])?;
    }
    eprintln!(
        "Installing micromamba from conda-forge in {}, with {RATTLER} from PyPI.",
        prefix.display()
    );
    let scratch = prefix.with_extension("scratch");
    pip()
        .args("install --no-cache-dir --no-deps --only-binary :all: --upgrade --target".split(' '))
        .arg(&scratch)
        .arg(RATTLER)
        .read()?;
    Command::new("python3")
        .args(["-c", INSTALL_MICROMAMBA])
        .arg(prefix)
        .env("PYTHONPATH", &scratch)
        .env("XDG_CACHE_HOME", &scratch)
        .read()?;
    Ok(fs::remove_dir_all(scratch)?)
}
