//! What a release consists of: a static binary, an image and the chart.

mod archive;
mod image;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use archive::Archive;

use crate::{
    build::{Profile, target_directory},
    setup,
    shell::{Run, workspace},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") {
        Self::Arm64
    } else {
        Self::Amd64
    };

    /// Its names in images and in target triples.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Amd64 => ("amd64", "x86_64"),
            Self::Arm64 => ("arm64", "aarch64"),
        }
    }
}

#[derive(clap::Args)]
pub struct Options {
    /// The processor to build for [default: this machine's]
    #[arg(long)]
    arch: Option<Arch>,
    #[command(flatten)]
    profile: Profile,
}

pub fn run(options: &Options) -> Result<()> {
    setup::compilers()?;
    make(options.profile, options.arch.unwrap_or(Arch::HOST))
}

/// Fills `target/dist`.
pub fn make(profile: Profile, arch: Arch) -> Result<()> {
    let binary = if arch == Arch::HOST {
        native(profile)?
    } else {
        cross(profile, arch)?
    };
    let binary = fs::read(&binary).with_context(|| format!("cannot read {}", binary.display()))?;
    let (arch, _) = arch.names();

    let mut tarball = Archive::default();
    tarball.program("outfall", &binary)?;
    for name in LICENCES {
        tarball.file(name, &fs::read(workspace().join(name))?)?;
    }

    let directory = target_directory().join("dist");
    fs::create_dir_all(&directory)?;
    for (name, bytes) in [
        (
            format!("outfall-{VERSION}-linux-{arch}.tar.gz"),
            archive::gzip(&tarball.finish()?)?,
        ),
        (format!("outfall-{VERSION}.tgz"), chart(&chart_source()?)?),
        (
            "outfall-image.tar".to_owned(),
            image::build(&binary, arch, VERSION)?,
        ),
    ] {
        let path = directory.join(name);
        fs::write(&path, &bytes).with_context(|| format!("cannot write {}", path.display()))?;
        eprintln!(
            "Wrote {} ({:.2} MB)",
            path.display(),
            bytes.len() as f64 / 1e6
        );
    }
    Ok(())
}

/// The packaged chart.
pub fn chart(source: &Path) -> Result<Vec<u8>> {
    let mut chart = Archive::default();
    chart.tree(Path::new("outfall"), source)?;
    archive::gzip(&chart.finish()?)
}

/// An image for this machine's processor.
pub fn host_image(binary: &[u8], tag: &str) -> Result<Vec<u8>> {
    image::build(binary, Arch::HOST.names().0, tag)
}

fn chart_source() -> Result<PathBuf> {
    let source = workspace().join("deploy/chart");
    let manifest =
        fs::read_to_string(source.join("Chart.yaml")).context("cannot read the chart")?;
    for key in ["version:", "appVersion:"] {
        let value = manifest.lines().find_map(|line| line.strip_prefix(key));
        ensure!(
            value.is_some_and(|value| value.trim().trim_matches('"') == VERSION),
            "set `{key} {VERSION}` in deploy/chart/Chart.yaml, or the chart would name another image"
        );
    }
    Ok(source)
}

/// Only the last link differs from an ordinary build, so the dependencies are shared with it.
pub fn link_statically(mut cargo: Command) -> Result<()> {
    cargo
        .args(["--", "-Ctarget-feature=+crt-static", "-Cstrip=symbols"])
        .run()
}

const BUILD: &str = "rustc --locked --package outfall --bin outfall";

fn native(profile: Profile) -> Result<PathBuf> {
    link_statically(profile.cargo(BUILD))?;
    Ok(profile.binary("outfall"))
}

fn cross(profile: Profile, arch: Arch) -> Result<PathBuf> {
    let (debian, machine) = arch.names();
    let (triple, compiler) = (
        format!("{machine}-unknown-linux-gnu"),
        format!("{machine}-linux-gnu-gcc"),
    );
    setup::system_packages(&[(&compiler, &format!("crossbuild-essential-{debian}"))])?;

    let mut cargo = profile.cargo(BUILD);
    cargo
        .args(["--target", &triple, "--config"])
        .arg(format!("target.{triple}.linker='{compiler}'"));
    if Command::new("rustup")
        .args(["target", "add", &triple])
        .read()
        .is_err()
    {
        eprintln!("rustup has no standard library for {triple}; compiling one.");
        cargo.env("RUSTC_BOOTSTRAP", "1").arg("-Zbuild-std");
    }
    // A standard library that is compiled here must know how it will be linked.
    let flags = format!("target.{triple}.rustflags=['-Ctarget-feature=+crt-static']");
    cargo.args(["--config", &flags]);
    link_statically(cargo)?;
    let native = profile.binary("outfall");
    Ok(target_directory()
        .join(triple)
        .join(native.strip_prefix(target_directory())?))
}
