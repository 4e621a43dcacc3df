//! Debian's packages for any processor, unpacked and never installed.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{self, Command},
};

use anyhow::{Result, ensure};

use crate::{
    arch::Arch,
    shell::{Run, find},
};

/// The machine's apt sources, with lists of its own. So it needs no root, and the machine gains no
/// foreign architecture.
pub struct Debs {
    arch: Arch,
    state: PathBuf,
}

/// Has `fill` make the directory `home`, unless it is there.
pub fn unpack_once(
    home: &Path,
    arch: Arch,
    fill: impl FnOnce(&Debs, &Path) -> Result<()>,
) -> Result<()> {
    if home.is_dir() {
        return Ok(());
    }
    ensure!(
        find("apt-get").is_some(),
        "{} is made with apt, which is missing; copy it from a Debian machine",
        home.display()
    );
    let state = home.with_file_name(format!("draft-{}", process::id()));
    // A download that is cut short must not pass for the whole.
    let draft = state.join("draft");
    let debs = Debs { arch, state };
    for directory in ["draft", "lists/partial", "archives/partial"] {
        fs::create_dir_all(debs.state.join(directory))?;
    }
    fs::write(debs.state.join("status"), "")?;
    // One broken source fails the update, though the others may have what is needed.
    if let Err(error) = debs.apt("apt-get").args(["-qq", "update"]).read() {
        eprintln!("{error}; trying the package lists that came.");
    }
    let made = fill(&debs, &draft).and_then(|()| Ok(fs::rename(&draft, home)?));
    fs::remove_dir_all(&debs.state)?;
    made
}

impl Debs {
    /// The names that begin so, one on each line.
    pub fn names(&self, start: &str) -> Result<String> {
        self.apt("apt-cache").args(["pkgnames", start]).read()
    }

    /// Unpacks a package without what it depends on, and returns where its files are.
    pub fn unpack_alone(&self, package: &str) -> Result<PathBuf> {
        self.unpack(&["download", package])
    }

    /// Unpacks packages with all that they depend on, and returns where their files are.
    pub fn unpack_with_dependencies(&self, packages: &[&str]) -> Result<PathBuf> {
        let install = ["install", "--download-only", "--no-install-recommends"];
        self.unpack(&[&install, packages].concat())
    }

    fn unpack(&self, request: &[&str]) -> Result<PathBuf> {
        let (archives, root) = (self.state.join("archives"), self.state.join("root"));
        let mut download = self.apt("apt-get");
        download.arg("-qq").args(request);
        download.current_dir(&archives).read()?;
        // Packages have these under `usr` from Debian 13 on.
        for directory in ["bin", "lib", "sbin"] {
            let place = Path::new("usr").join(directory);
            fs::create_dir_all(root.join(&place))?;
            symlink(place, root.join(directory))?;
        }
        let extract = r#"for package in *.deb; do
            dpkg-deb --fsys-tarfile "$package" >data.tar
            tar -xf data.tar -C ../root --keep-directory-symlink --exclude=./usr/share
        done"#;
        let mut shell = Command::new("sh");
        shell.args(["-ec", extract]).current_dir(archives).read()?;
        Ok(root)
    }

    fn apt(&self, program: &str) -> Command {
        let (arch, state) = (self.arch.name(), self.state.display());
        let mut command = Command::new(program);
        command.args([
            format!("-oAPT::Architecture={arch}"),
            format!("-oAPT::Architectures={arch}"),
            format!("-oDir::State={state}"),
            format!("-oDir::State::status={state}/status"),
            format!("-oDir::Cache={state}"),
        ]);
        command
    }
}
