//! Removes what does not vanish with the namespaces: the lab's files, and runc's cgroups.

use std::{
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

/// Waits for the end of its input. runc names a cgroup after its container, whose id is in
/// containerd's log. One that still has a dying process cannot be removed, hence the rounds.
const SCRIPT: &str = r#"
    trap '' HUP INT TERM
    read -r _
    for round in $(seq 100); do
        sleep 0.2
        cat "$1"/n*/containerd.log* | grep -oE '[0-9a-f]{64}' | sort -u >"$1/containers"
        left=$(find /sys/fs/cgroup -depth -type d | grep -Ff "$1/containers") || break
        echo "$left" | xargs -d '\n' rmdir
    done
    rm -rf --one-file-system "$1"
"#;

/// A process that outlives this one, so that it also cleans up after a SIGKILL.
pub(super) struct Janitor {
    directory: PathBuf,
    child: Child,
}

impl Janitor {
    /// Makes a directory, and takes charge of it.
    pub fn spawn() -> Self {
        let directory = tempfile::Builder::new()
            .prefix("outfall-cluster-")
            .tempdir()
            .expect("make a temporary directory")
            .keep();
        let child = Command::new("sh")
            .args(["-c", SCRIPT, "janitor"])
            .arg(&directory)
            // Out of reach of a signal to the test's whole group.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .expect("start sh");
        Self { directory, child }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.child.wait();
    }
}
