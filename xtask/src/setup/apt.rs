//! Installing Debian packages, without the services that they would start.

use std::{
    path::Path,
    process::Command,
    sync::{Mutex, PoisonError},
};

use anyhow::Result;

use crate::shell::{Run, as_root};

/// Packages that come with a service of their name. The labs start their own instances.
const WITH_SERVICE: &[&str] = &[
    "conntrackd",
    "containerd",
    "haproxy",
    "keepalived",
    "postgresql",
    "prometheus",
];

/// Runs its arguments. A package asks `policy-rc.d` before it starts a service, and status 101
/// forbids it. This policy binds only this script's children, and never replaces the machine's.
const WITHOUT_SERVICES: &str = r#"
    policy=/usr/sbin/policy-rc.d
    if [ ! -e $policy ] && [ ! -L $policy ]; then
        trap 'rm -f $policy' EXIT
        trap 'exit 1' HUP INT TERM
        printf '#!/bin/sh\n[ -z "$OUTFALL_SETUP" ] || exit 101\n' >$policy
        chmod +x $policy
    fi
    OUTFALL_SETUP=1 DEBIAN_FRONTEND=noninteractive "$@"
"#;

pub fn install(packages: &[&str]) -> Result<()> {
    // The first of two runs to end would take the policy from under the other.
    static INSTALLING: Mutex<()> = Mutex::new(());
    let _one_at_a_time = INSTALLING.lock().unwrap_or_else(PoisonError::into_inner);
    eprintln!("Installing {} with apt.", packages.join(", "));
    let new_services: Vec<_> = WITH_SERVICE
        .iter()
        .filter(|name| packages.contains(name) && !is_installed(name))
        .collect();
    update()?;
    apt(&[&["install", "--yes", "--no-install-recommends"], packages].concat())?.run()?;

    // They would still start at the next boot, or now if the machine's own policy allowed it.
    if !new_services.is_empty() && Path::new("/run/systemd/system").is_dir() {
        as_root("systemctl", "to disable the services that apt added")?
            .args(["disable", "--now"])
            .args(new_services)
            .run()?;
    }
    Ok(())
}

fn apt(arguments: &[&str]) -> Result<Command> {
    let mut command = as_root("sh", "to fetch packages with apt")?;
    command
        .args(["-c", WITHOUT_SERVICES, "sh"])
        .args(["apt-get", "-qq", "-oDPkg::Lock::Timeout=120"])
        .args(arguments);
    Ok(command)
}

fn update() -> Result<()> {
    // One broken source fails the update, though the others may have what is needed.
    if let Err(error) = apt(&["update"])?.run() {
        eprintln!("{error}; trying the package lists as they are.");
    }
    Ok(())
}

fn is_installed(package: &str) -> bool {
    let mut query = Command::new("dpkg-query");
    query.args(["--show", "--showformat=${db:Status-Status}", package]);
    query.read().is_ok_and(|status| status == "installed")
}
