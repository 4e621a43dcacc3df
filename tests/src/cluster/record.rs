//! What Pods leave behind. Kubernetes forgets it with the Pod, so it is recorded as it happens.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use serde_json::Value;

use super::{pod::container_statuses, tools};
use crate::{Netns, Process, process::contents};

/// The end of one run of a container.
#[derive(Clone, Debug)]
pub struct Exit {
    pub pod: String,
    pub node: String,
    pub container: String,
    /// 137 if it was killed.
    pub code: i64,
    /// Its termination message.
    pub message: String,
    namespace: String,
    id: String,
}

impl Exit {
    /// The drain's report, which a proxy leaves as its termination message.
    #[track_caller]
    pub fn report(&self) -> Value {
        serde_json::from_str(&self.message)
            .unwrap_or_else(|error| panic!("no drain report ({error}): {self:?}"))
    }

    /// The drain's outcome, from a proxy that must have exited with status 0.
    #[track_caller]
    pub fn outcome(&self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        let report = self.report();
        report["outcome"].as_str().expect("an outcome").to_owned()
    }

    /// Those that a Pod's status tells of.
    fn all_in(pod: &Value) -> Vec<Self> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        container_statuses(pod)
            .flat_map(|status| {
                ["lastState", "state"].map(|key| (status, &status[key]["terminated"]))
            })
            // kubelet makes up an end, with no id, for a container that it has lost sight of.
            .filter(|(_, end)| end["containerID"].is_string())
            .map(|(status, end)| Self {
                pod: text(&pod["metadata"]["name"]),
                node: text(&pod["spec"]["nodeName"]),
                container: text(&status["name"]),
                code: end["exitCode"].as_i64().expect("an exit code"),
                message: text(&end["message"]),
                namespace: text(&pod["metadata"]["namespace"]),
                id: text(&end["containerID"]),
            })
            .collect()
    }
}

/// Open log files, by `NAMESPACE_POD_UID/CONTAINER/RUN.log`. They stay readable when kubelet
/// deletes them.
type Logs = Mutex<BTreeMap<String, File>>;

pub(super) struct Record {
    watch: Mutex<Watch>,
    exits: Mutex<Vec<Exit>>,
    logs: Arc<Logs>,
}

struct Watch {
    /// Prints each change of any Pod, as a line of JSON.
    process: Process,
    /// How much of that has been read.
    read: usize,
}

impl Watch {
    fn start(switch: &Netns, directory: &Path) -> Self {
        let mut watch = tools::command(switch, directory, "kubectl");
        // With no version, the watch ends in an error if the API server's cache is behind etcd.
        watch.args([
            "get",
            "--raw=/api/v1/pods?watch=1&resourceVersion=0&timeoutSeconds=86400",
        ]);
        Self {
            process: Process::spawn(watch),
            read: 0,
        }
    }
}

impl Record {
    pub fn start(switch: &Netns, directory: &Path, log_directories: Vec<PathBuf>) -> Self {
        let logs = Arc::<Logs>::default();
        let wanted = Arc::downgrade(&logs);
        thread::spawn(move || {
            while let Some(logs) = wanted.upgrade() {
                for root in &log_directories {
                    open_new_logs(root, &logs);
                }
                thread::sleep(Duration::from_millis(200));
            }
        });
        Self {
            watch: Mutex::new(Watch::start(switch, directory)),
            exits: Mutex::default(),
            logs,
        }
    }

    /// Watches anew, after a restart of the API server.
    pub fn resume(&self, switch: &Netns, directory: &Path) {
        self.catch_up();
        *self.watch.lock().unwrap() = Watch::start(switch, directory);
    }

    pub fn exits(&self, namespace: &str) -> Vec<Exit> {
        // Not under the lock, which the evidence of a failure needs.
        let end = {
            let watch = &self.watch.lock().unwrap().process;
            let last_output = || format!("{:?} {}", watch.stdout().lines().last(), watch.stderr());
            (!watch.is_running()).then(last_output)
        };
        assert_eq!(end, None, "the watch ended");
        self.exits_so_far(namespace)
    }

    fn exits_so_far(&self, namespace: &str) -> Vec<Exit> {
        self.catch_up();
        let mut exits = self.exits.lock().unwrap().clone();
        exits.retain(|exit| exit.namespace == namespace);
        exits
    }

    fn catch_up(&self) {
        let Watch { process, read } = &mut *self.watch.lock().unwrap();
        let (output, mut exits) = (process.stdout(), self.exits.lock().unwrap());
        let lines = output[*read..].split_inclusive('\n');
        for line in lines.take_while(|line| line.ends_with('\n')) {
            *read += line.len();
            let change: Value = serde_json::from_str(line).expect("a watch event");
            for exit in Exit::all_in(&change["object"]) {
                if exits.iter().all(|known| known.id != exit.id) {
                    exits.push(exit);
                }
            }
        }
    }

    pub fn log(&self, namespace: &str, pod: &str, container: &str) -> String {
        let logs = self.logs_under(&format!("{namespace}_{pod}_"));
        logs.into_iter()
            .filter(|(name, _)| name.split('/').nth(1) == Some(container))
            .map(|(_, text)| text)
            .collect()
    }

    fn logs_under(&self, prefix: &str) -> Vec<(String, String)> {
        let logs = self.logs.lock().unwrap();
        logs.iter()
            .filter(|(name, _)| name.starts_with(prefix))
            .map(|(name, file)| (name.clone(), without_framing(&contents(file))))
            .collect()
    }

    pub fn print(&self, namespace: &str) {
        for (name, text) in self.logs_under(&format!("{namespace}_")) {
            tools::print_tail(&name, &text, 60);
        }
        for exit in self.exits_so_far(namespace) {
            eprintln!("---- {exit:?}");
        }
    }
}

fn open_new_logs(root: &Path, logs: &Logs) {
    let children = |directory: PathBuf| {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        entries.map(|entry| entry.path())
    };
    for path in children(root.into()).flat_map(children).flat_map(children) {
        if let (Ok(name), Ok(file)) = (path.strip_prefix(root), File::open(&path)) {
            let name = name.display().to_string();
            logs.lock().unwrap().entry(name).or_insert(file);
        }
    }
}

/// The runtime writes `TIME STREAM TAG TEXT`, where the tag `P` marks part of a line.
fn without_framing(log: &str) -> String {
    let mut text = String::new();
    for line in log.lines() {
        if let [_, _, tag, part] = line.splitn(4, ' ').collect::<Vec<_>>()[..] {
            text += part;
            text += if tag == "P" { "" } else { "\n" };
        }
    }
    text
}
