//! Building, and where the results are.

use std::{env, path::PathBuf, process::Command};

use anyhow::Result;

use crate::shell::{self, Run, workspace};

#[derive(Clone, Copy, clap::Args)]
pub struct Profile {
    /// Use the dev profile, which compiles sooner, in place of release
    #[arg(long)]
    pub dev: bool,
}

pub fn target_directory() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

impl Profile {
    /// A cargo command in this profile.
    pub fn cargo(self, arguments: &str) -> Command {
        let mut command = shell::cargo(arguments);
        command.args((!self.dev).then_some("--release"));
        command
    }

    pub fn build_binaries(self) -> Result<()> {
        self.cargo("build --bins").run()
    }

    pub fn binary(self, name: &str) -> PathBuf {
        target_directory()
            .join(if self.dev { "debug" } else { "release" })
            .join(name)
    }
}
