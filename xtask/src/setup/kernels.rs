//! Debian's kernels and programs for the VM. They are unpacked into a cache, and never installed.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::{
    cache,
    cluster::static_busybox,
    debs::{Debs, unpack_once},
    system_packages,
};
use crate::{arch::Arch, shell::Run};

/// The modules that the guest may load, as beginnings of paths under `kernel/`.
const MODULES: [&str; 15] = [
    "arch/x86/crypto/crc32c",
    "crypto/crc32c",
    "drivers/net/macvlan.",
    "drivers/net/tun.",
    "drivers/net/veth.",
    "drivers/net/vxlan/",
    "lib/",
    "net/802/",
    "net/bridge/",
    "net/ipv4/",
    "net/ipv6/",
    "net/llc/",
    "net/netfilter/",
    "net/sched/",
    "net/xfrm/",
];

/// The directory that holds this series' `vmlinuz` and `lib/modules`. Also brings qemu.
pub fn kernel(series: &str, arch: Arch) -> Result<PathBuf> {
    let qemu = match arch {
        Arch::Amd64 => ("qemu-system-x86_64", "qemu-system-x86"),
        Arch::Arm64 => ("qemu-system-aarch64", "qemu-system-arm"),
    };
    system_packages(&[qemu, ("busybox", "busybox-static")])?;
    static_busybox()?;
    let home = directory()?.join(format!("{series}-{}", arch.name()));
    unpack_once(&home, arch, |debs, kept| fetch(debs, series, arch, kept))?;
    Ok(home)
}

/// A root file system with these packages, for a guest that cannot run this machine's programs.
pub fn foreign_programs(packages: &[&str], arch: Arch) -> Result<PathBuf> {
    let home = directory()?.join(format!("{}-{}", packages.join("-"), arch.name()));
    unpack_once(&home, arch, |debs, kept| {
        eprintln!("Unpacking programs into {}.", home.display());
        Ok(fs::rename(debs.unpack_with_dependencies(packages)?, kept)?)
    })?;
    Ok(home)
}

fn directory() -> Result<PathBuf> {
    match env::var_os("OUTFALL_KERNELS") {
        Some(chosen) => Ok(std::path::absolute(chosen)?),
        None => Ok(cache()?.join("kernels")),
    }
}

fn fetch(debs: &Debs, series: &str, arch: Arch, kept: &Path) -> Result<()> {
    let listing = debs.names("linux-image-")?;
    let flavour = format!("-cloud-{}", arch.name());
    let release = newest(&listing, series, &flavour).with_context(|| {
        format!("apt offers no linux-image-{series}.*{flavour}-unsigned; Debian 12 has one")
    })?;
    eprintln!("Unpacking Linux {release} into {}.", directory()?.display());
    let all = debs.unpack_alone(&format!("linux-image-{release}-unsigned"))?;

    let modules = format!("lib/modules/{release}");
    keep_modules(&all.join(&modules), &kept.join(modules))?;
    fs::copy(
        all.join(format!("boot/vmlinuz-{release}")),
        kept.join("vmlinuz"),
    )?;
    Command::new("busybox")
        .args(["depmod", "-b"])
        .arg(kept)
        .arg(release)
        .run()
}

/// Stores them uncompressed, which spares an emulated CPU the work.
fn keep_modules(from: &Path, to: &Path) -> Result<()> {
    let listing = Command::new("find")
        .arg(from.join("kernel"))
        .args(["-type", "f", "-printf", "%P\n"])
        .read()?;
    let is_wanted = |name: &&str| MODULES.iter().any(|start| name.starts_with(start));
    for name in listing.lines().filter(is_wanted) {
        let place = to.join("kernel").join(name);
        fs::create_dir_all(place.parent().unwrap_or(to))?;
        fs::rename(from.join("kernel").join(name), &place)?;
        if name.ends_with(".xz") {
            Command::new("busybox").arg("unxz").arg(place).run()?;
        }
    }
    Ok(())
}

/// The latest release of a series among these package names.
fn newest<'a>(packages: &'a str, series: &str, flavour: &str) -> Option<&'a str> {
    let start = format!("{series}.");
    packages
        .lines()
        .filter_map(|name| name.strip_prefix("linux-image-")?.strip_suffix("-unsigned"))
        .filter(|release| release.starts_with(&start) && release.ends_with(flavour))
        .max_by_key(|release| {
            let numbers = release.split(|c: char| !c.is_ascii_digit());
            numbers.flat_map(str::parse).collect::<Vec<u32>>()
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_release_is_chosen_by_number_and_only_from_its_series() {
        let packages = "linux-image-6.1.0-9-cloud-amd64-unsigned\n\
                        linux-image-6.1.0-47-cloud-amd64-unsigned\n\
                        linux-image-6.1.0-50-rt-amd64-unsigned\n\
                        linux-image-6.12.9+deb12-cloud-amd64-unsigned";
        let newest = |series| newest(packages, series, "-cloud-amd64");
        assert_eq!(newest("6.1"), Some("6.1.0-47-cloud-amd64"));
        assert_eq!(newest("6.12"), Some("6.12.9+deb12-cloud-amd64"));
        assert_eq!(newest("6.6"), None);
    }
}
