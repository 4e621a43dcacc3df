//! The lab's own image.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::json;

use super::tools;

/// busybox with all its commands, on both nodes. By default it sleeps until SIGTERM.
pub const BOX_IMAGE: &str = "localhost/box:1";

/// Builds [`BOX_IMAGE`], in the format of `docker save`.
pub(super) fn build_box(site: &Path) -> PathBuf {
    let directory = site.join("box");
    for part in ["root/bin", "root/tmp"] {
        fs::create_dir_all(directory.join(part)).expect("make the image's directories");
    }
    let run = |program: &str, arguments: &str| {
        let mut command = Command::new(tools::find(program));
        command.current_dir(&directory).args(arguments.split(' '));
        tools::succeed(command, "")
    };
    let bin = directory.join("root/bin");
    fs::copy(tools::find("busybox"), bin.join("busybox")).expect("copy busybox");
    for name in run("busybox", "--list").lines() {
        if name != "busybox" {
            symlink("busybox", bin.join(name)).expect("link a command");
        }
    }
    run("tar", "--create --file=layer.tar --directory=root bin tmp");
    let digest = format!("sha256:{}", &run("sha256sum", "layer.tar")[..64]);
    let config = json!({
        "os": "linux",
        "architecture": if env::consts::ARCH == "aarch64" { "arm64" } else { "amd64" },
        "config": {
            "Env": ["PATH=/bin"],
            "Cmd": ["sh", "-c", "trap 'exit 0' TERM; sleep 86400 & wait"],
        },
        "rootfs": {"type": "layers", "diff_ids": [digest]},
    });
    tools::write(&directory.join("config.json"), config);
    let entry = json!({"RepoTags": [BOX_IMAGE], "Config": "config.json", "Layers": ["layer.tar"]});
    tools::write(&directory.join("manifest.json"), json!([entry]));
    run(
        "tar",
        "--create --file=image.tar manifest.json config.json layer.tar",
    );
    directory.join("image.tar")
}
