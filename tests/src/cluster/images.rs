//! The lab's own images.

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
/// The same, with the machine's own `curl`, `psql`, `ping` and `socat`.
pub const TOOLS_IMAGE: &str = "localhost/tools:1";

/// Copies the programs, and each library to the path at which they look for it. Debian's `psql` on
/// `PATH` is only a script that picks a version.
const ADD_TOOLS: &str = r#"
    PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -1):$PATH
    for name in curl psql ping socat; do
        program=$(command -v $name) || { echo "$name is not installed" >&2; exit 1; }
        cp --remove-destination "$program" root/bin/$name
        ldd "$program" | grep -o '/[^ ]*' | xargs cp --dereference --parents --target-directory=root
    done
"#;

pub(super) fn build_box(site: &Path) -> PathBuf {
    build(&site.join("box"), BOX_IMAGE, "")
}

pub(super) fn build_tools(site: &Path) -> PathBuf {
    build(&site.join("tools"), TOOLS_IMAGE, ADD_TOOLS)
}

/// Builds an image of busybox and what a script adds to `root`, in the format of `docker save`.
fn build(directory: &Path, tag: &str, script: &str) -> PathBuf {
    for part in ["root/bin", "root/tmp"] {
        fs::create_dir_all(directory.join(part)).expect("make the image's directories");
    }
    let feed = |program: &str, arguments: &str, input: &str| {
        let mut command = Command::new(tools::find(program));
        command.current_dir(directory).args(arguments.split(' '));
        tools::succeed(command, input)
    };
    let run = |program: &str, arguments: &str| feed(program, arguments, "");
    let bin = directory.join("root/bin");
    fs::copy(tools::find("busybox"), bin.join("busybox")).expect("copy busybox");
    for name in run("busybox", "--list").lines() {
        if name != "busybox" {
            symlink("busybox", bin.join(name)).expect("link a command");
        }
    }
    feed("sh", "-e", script);
    run("tar", "--create --file=layer.tar --directory=root .");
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
    let entry = json!({"RepoTags": [tag], "Config": "config.json", "Layers": ["layer.tar"]});
    tools::write(&directory.join("manifest.json"), json!([entry]));
    run(
        "tar",
        "--create --file=image.tar manifest.json config.json layer.tar",
    );
    directory.join("image.tar")
}
