//! Debian's kernels for the VM. They are unpacked into a cache, and never installed.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{self, Command},
};

use anyhow::{Context, Result, ensure};

use super::{apt, cluster::static_busybox, system_packages};
use crate::shell::{Run, find};

/// The modules that the guest may load, as beginnings of paths under `kernel/`.
const MODULES: [&str; 14] = [
    "arch/x86/crypto/crc32c",
    "crypto/crc32c",
    "drivers/net/macvlan.",
    "drivers/net/tun.",
    "drivers/net/veth.",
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
pub fn kernel(series: &str) -> Result<PathBuf> {
    ensure!(
        env::consts::ARCH == "x86_64",
        "the VM runs this machine's programs on an x86-64 kernel, so it needs an x86-64 machine"
    );
    system_packages(&[
        ("qemu-system-x86_64", "qemu-system-x86"),
        ("busybox", "busybox-static"),
    ])?;
    static_busybox()?;
    let home = cache()?.join(series);
    if home.is_dir() {
        return Ok(home);
    }
    ensure!(
        find("apt-get").is_some(),
        "Linux {series} is fetched with apt, which is missing; put its vmlinuz and lib/modules in {}",
        home.display()
    );
    // A download that is cut short must not pass for a kernel.
    let draft = home.with_file_name(format!("draft-{}", process::id()));
    fs::create_dir_all(&draft)?;
    let fetched = fetch(series, &draft).and_then(|made| Ok(fs::rename(made, &home)?));
    fs::remove_dir_all(&draft)?;
    fetched.map(|()| home)
}

fn cache() -> Result<PathBuf> {
    let chosen = env::var_os("OUTFALL_KERNELS").map(PathBuf::from);
    let directory = chosen
        .or_else(|| Some(env::home_dir()?.join(".cache/outfall/kernels")))
        .context("there is no home directory; set OUTFALL_KERNELS")?;
    Ok(std::path::absolute(directory)?)
}

fn fetch(series: &str, draft: &Path) -> Result<PathBuf> {
    apt::update()?;
    let listing = Command::new("apt-cache")
        .args(["pkgnames", "linux-image-"])
        .read()?;
    let release = newest(&listing, series).with_context(|| {
        format!("apt offers no linux-image-{series}.*-cloud-amd64-unsigned; Debian 12 has one")
    })?;
    eprintln!("Unpacking Linux {release} into {}.", cache()?.display());
    Command::new("apt-get")
        .args(["-qq", "download"])
        .arg(format!("linux-image-{release}-unsigned"))
        .current_dir(draft)
        .read()?;
    let package = fs::read_dir(draft)?.next().context("apt fetched nothing")?;
    let (all, kept) = (draft.join("all"), draft.join("kept"));
    Command::new("dpkg-deb")
        .arg("--extract")
        .args([&package?.path(), &all])
        .run()?;

    let modules = format!("lib/modules/{release}");
    // From Debian 13 on, packages keep `lib` under `usr`.
    let source = [all.join(&modules), all.join("usr").join(&modules)];
    let source = source.into_iter().find(|place| place.is_dir());
    let source = source.context("the package has no modules")?;
    keep_modules(&source, &kept.join(modules))?;
    fs::copy(
        all.join(format!("boot/vmlinuz-{release}")),
        kept.join("vmlinuz"),
    )?;
    Command::new("busybox")
        .args(["depmod", "-b"])
        .arg(&kept)
        .arg(release)
        .run()?;
    Ok(kept)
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
fn newest<'a>(packages: &'a str, series: &str) -> Option<&'a str> {
    let start = format!("{series}.");
    packages
        .lines()
        .filter_map(|name| name.strip_prefix("linux-image-")?.strip_suffix("-unsigned"))
        .filter(|release| release.starts_with(&start) && release.ends_with("-cloud-amd64"))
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
        assert_eq!(newest(packages, "6.1"), Some("6.1.0-47-cloud-amd64"));
        assert_eq!(newest(packages, "6.12"), Some("6.12.9+deb12-cloud-amd64"));
        assert_eq!(newest(packages, "6.6"), None);
    }
}
