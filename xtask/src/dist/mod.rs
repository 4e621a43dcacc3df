//! What a release consists of: static binaries, an image and the chart.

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
    arch::Arch,
    build::{Profile, target_directory},
    setup,
    shell::{Run, find, workspace},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

#[derive(clap::Args)]
pub struct Options {
    /// The processors to build for [default: both, or with --dev this machine's]
    #[arg(long, value_delimiter = ',')]
    arch: Vec<Arch>,
    #[command(flatten)]
    profile: Profile,
}

impl Options {
    fn includes(&self, arch: Arch) -> bool {
        if !self.arch.is_empty() {
            return self.arch.contains(&arch);
        }
        if arch == Arch::HOST || self.profile.dev {
            return arch == Arch::HOST;
        }
        let compiler = cross_compiler(arch);
        let is_available = find(&compiler).or_else(|| find("apt-get")).is_some();
        if !is_available {
            eprintln!("Leaving out {}, for want of {compiler}.", arch.name());
        }
        is_available
    }
}

pub fn run(options: &Options) -> Result<()> {
    setup::compilers()?;
    let arches = Arch::ALL.into_iter().filter(|arch| options.includes(*arch));
    make(options.profile, &Vec::from_iter(arches))
}

/// Fills `target/dist`.
pub fn make(profile: Profile, arches: &[Arch]) -> Result<()> {
    write(&format!("outfall-{VERSION}.tgz"), &chart(&chart_source()?)?)?;
    let mut binaries = Vec::new();
    for &arch in arches {
        let path = if arch == Arch::HOST {
            native(profile)?
        } else {
            cross(profile, arch)?
        };
        let binary = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let name = format!("outfall-{VERSION}-linux-{}.tar.gz", arch.name());
        write(&name, &tarball(&binary)?)?;
        binaries.push((arch, binary));
    }
    write("outfall-image.tar", &image::build(&binaries, VERSION)?)
}

fn write(name: &str, bytes: &[u8]) -> Result<()> {
    let directory = target_directory().join("dist");
    fs::create_dir_all(&directory)?;
    let path = directory.join(name);
    fs::write(&path, bytes).with_context(|| format!("cannot write {}", path.display()))?;
    let megabytes = bytes.len() as f64 / 1e6;
    eprintln!("Wrote {} ({megabytes:.2} MB)", path.display());
    Ok(())
}

fn tarball(binary: &[u8]) -> Result<Vec<u8>> {
    let mut tarball = Archive::default();
    tarball.program("outfall", binary)?;
    for name in LICENCES {
        tarball.file(name, &fs::read(workspace().join(name))?)?;
    }
    archive::gzip(&tarball.finish()?)
}

/// The packaged chart.
pub fn chart(source: &Path) -> Result<Vec<u8>> {
    let mut chart = Archive::default();
    chart.tree(Path::new("outfall"), source)?;
    archive::gzip(&chart.finish()?)
}

/// An image for this machine's processor.
pub fn host_image(binary: Vec<u8>, tag: &str) -> Result<Vec<u8>> {
    image::build(&[(Arch::HOST, binary)], tag)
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

fn cross_compiler(arch: Arch) -> String {
    format!("{}-linux-gnu-gcc", arch.machine())
}

fn cross(profile: Profile, arch: Arch) -> Result<PathBuf> {
    let triple = format!("{}-unknown-linux-gnu", arch.machine());
    let compiler = cross_compiler(arch);
    let package = format!("crossbuild-essential-{}", arch.name());
    setup::system_packages(&[(&compiler, &package)])?;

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
