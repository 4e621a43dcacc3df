//! What a user does with kubectl.

use std::{fs, path::PathBuf};

use outfall_tests::{
    Conversation, Finished, Process, TARGET_PORT,
    cluster::{BOX_IMAGE, CLUSTER_PATIENCE, Cluster, until, until_some},
    traffic::seeded_bytes,
};
use serde_json::{Value, json};

/// kubectl with a kubeconfig of its own, in the scenario's namespace.
pub struct Kubectl<'a> {
    cluster: &'a Cluster,
    config: PathBuf,
}

impl<'a> Kubectl<'a> {
    pub fn new(cluster: &'a Cluster, config: &str) -> Self {
        let path = cluster
            .directory()
            .join(format!("{}.yaml", fastrand::u64(..)));
        fs::write(&path, config).unwrap();
        Self {
            cluster,
            config: path,
        }
    }

    /// Arguments are split at spaces, but for what follows `sh -c`. Sessions use WebSocket unless
    /// the line begins with `spdy`.
    pub fn spawn(&self, line: &str, input: &str) -> Process {
        let mut command = self.cluster.command("kubectl");
        for kind in ["REMOTE_COMMAND", "PORT_FORWARD"] {
            let uses = !line.starts_with("spdy ");
            command.env(format!("KUBECTL_{kind}_WEBSOCKETS"), uses.to_string());
        }
        let mut parts = line.trim_start_matches("spdy ").split_inclusive("sh -c ");
        command
            .env("KUBECONFIG", &self.config)
            .args(["--namespace", self.cluster.namespace()]);
        command
            .args(parts.next().unwrap().split_whitespace())
            .args(parts);
        Process::spawn_with_input(command, input)
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Finished {
        self.spawn(line, "").wait_for(CLUSTER_PATIENCE)
    }

    #[track_caller]
    pub fn whoami(&self) -> Value {
        self.run("auth whoami --output=json").json()["status"]["userInfo"].take()
    }

    /// Makes a Pod that counts aloud.
    #[track_caller]
    pub fn make_pod(&self, name: &str) {
        let count = "n=0; while sleep 0.2; do echo tick $((n += 1)); done";
        let container = json!({"name": "box", "image": BOX_IMAGE, "command": ["sh", "-c", count]});
        let spec = json!({"terminationGracePeriodSeconds": 0, "containers": [container]});
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        self.spawn("apply --filename=-", &pod.to_string())
            .wait_for(CLUSTER_PATIENCE)
            .success();
    }

    /// All that `user`, an admin of the namespace and no more, should and should not be able to do.
    pub fn exercise(&self, user: &str) {
        assert_eq!(self.whoami()["username"], user);
        let denied = self.run("get nodes").stderr;
        assert!(
            denied.contains(&format!("User \"{user}\" cannot list")),
            "{denied}"
        );

        let name = format!("box-{}", fastrand::u32(..));
        let watch = self.spawn("get pods --watch", "");
        self.make_pod(&name);
        let runs = |text: String| {
            text.lines()
                .any(|line| line.starts_with(&name) && line.contains("Running"))
        };
        until("the watch sees it run", || runs(watch.stdout()));
        assert!(runs(self.run("get pods").success()));
        assert_streams(&self.spawn(&format!("logs --follow {name}"), ""));
        let _server = self.cluster.pod(&name).echo(TARGET_PORT);
        for (way, word) in [("", "websocket"), ("spdy ", "X-Stream-Protocol-Version")] {
            self.sessions(way, &name, word);
        }
        assert!(watch.is_running());
    }

    /// `word` is in kubectl's log if it spoke that `way`.
    fn sessions(&self, way: &str, pod: &str, word: &str) {
        let assert_spoken = |log: String| {
            let is_so =
                log.to_lowercase().contains(&word.to_lowercase()) && !log.contains("fallback");
            assert!(is_so, "{way}: {log}");
        };
        let exec = self.spawn(
            &format!("{way}-v=7 exec -i {pod} -- sh -c tr a-z A-Z; exit 7"),
            "hello",
        );
        let exec = exec.wait_for(CLUSTER_PATIENCE);
        assert_eq!(
            (exec.status.code(), &*exec.stdout),
            (Some(7), "HELLO"),
            "{exec:?}"
        );
        assert_spoken(exec.stderr);
        assert_streams(&self.spawn(&format!("{way}attach {pod}"), ""));

        let (folder, bytes) = (
            self.cluster.directory(),
            seeded_bytes(way.len() as u64, 2 << 20),
        );
        fs::write(folder.join("there"), &bytes).unwrap();
        self.run(&format!("{way}cp there {pod}:/tmp/copy"))
            .success();
        self.run(&format!("{way}cp {pod}:/tmp/copy back")).success();
        assert!(fs::read(folder.join("back")).unwrap() == bytes);

        let forward = self.spawn(&format!("{way}-v=7 port-forward {pod} :{TARGET_PORT}"), "");
        let address = until_some("it forwards", || {
            forward.stdout().split(' ').nth(2)?.parse().ok()
        });
        self.cluster
            .switch()
            .connect(address)
            .echo(1, 200_000)
            .unwrap();
        assert_spoken(forward.stderr());
    }
}

/// Lines keep coming, which they would not from a buffer.
#[track_caller]
fn assert_streams(process: &Process) {
    for _ in 0..3 {
        let before = process.stdout().len();
        until("another line comes", || {
            assert!(process.is_running(), "{}", process.stderr());
            process.stdout().len() > before
        });
    }
}
