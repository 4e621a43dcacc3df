//! The lab itself.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use outfall_tests::{
    Conversation, Process, Signal, TARGET_PORT,
    cluster::{BOX_IMAGE, Cluster, until_some},
    eventually, eventually_eq,
};

#[test]
fn pods_reach_each_other_dns_and_the_target_and_nothing_leads_out() {
    let cluster = Cluster::shared();
    let server = cluster.target.echo(TARGET_PORT);
    for node in 0..2 {
        let stream = cluster.client(node).connect(cluster.target.at(TARGET_PORT));
        stream.echo(1, 100_000).unwrap();
    }
    let sources = server.peers().into_iter().map(|peer| peer.ip().to_string());
    assert_eq!(sources.collect::<Vec<_>>(), ["10.88.0.11", "10.88.0.12"]);

    let _neighbour = cluster.client(1).echo(TARGET_PORT);
    assert!(cluster.client(0).reaches(cluster.client(1).at(TARGET_PORT)));
    let lookup = "exec --namespace=default client-n2 -- nslookup -type=a kubernetes.default.svc.cluster.local";
    assert!(cluster.kubectl(lookup).contains("10.90.0.1"));
    assert_eq!(cluster.switch().ip("route show default"), "");
}

#[test]
fn a_pods_exit_code_message_and_log_outlive_it() {
    let cluster = Cluster::shared();
    let script = "trap 'echo leaving; printf bye >/dev/termination-log; exit 7' TERM; \
                  trap 'echo poked' USR1; echo here; sleep 600 & wait; wait";
    let mut run = cluster.command("kubectl");
    run.args([
        "run", "brief", "--image", BOX_IMAGE, "--", "sh", "-c", script,
    ]);
    cluster.run(run).success();
    let pod = cluster.pod("brief");
    eventually("the trap is set", || cluster.log(&pod, "brief") == "here\n");

    cluster.signal(&pod, "brief", Signal::SIGUSR1);
    eventually("the signal arrives", || {
        cluster.log(&pod, "brief") == "here\npoked\n"
    });

    cluster.kubectl("delete pod brief");

    let exit = cluster.await_exit(&pod, "brief");
    assert_eq!((exit.code, exit.message.as_str()), (7, "bye"));
    assert_eq!(cluster.log(&pod, "brief"), "here\npoked\nleaving\n");
}

fn entries(directory: impl AsRef<Path>) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).collect()
}

/// The `/proc` directories of processes whose home is under `root`, and of their children.
fn processes_of(root: &Path) -> Vec<PathBuf> {
    let home = format!("HOME={}", root.display());
    let mut found = entries("/proc");
    found.retain(|process| {
        let variables = fs::read(process.join("environ")).unwrap_or_default();
        String::from_utf8_lossy(&variables).contains(&home)
    });
    let children = |process: &PathBuf| {
        let threads = entries(process.join("task")).into_iter();
        let ids: String = threads
            .filter_map(|thread| fs::read_to_string(thread.join("children")).ok())
            .collect();
        let paths = ids.split_whitespace().map(|id| Path::new("/proc").join(id));
        paths.collect::<Vec<_>>()
    };
    let descendants: Vec<_> = found.iter().flat_map(children).collect();
    [found, descendants].concat()
}

/// The cgroups that runc made for these processes. It names them by a container's id.
fn container_cgroups(processes: &[PathBuf]) -> Vec<PathBuf> {
    let tables: String = processes
        .iter()
        .filter_map(|process| fs::read_to_string(process.join("cgroup")).ok())
        .collect();
    let paths = tables.lines().filter_map(|line| line.split_once(":/"));
    let mut roots = entries("/sys/fs/cgroup");
    roots.push("/sys/fs/cgroup".into());
    paths
        .filter(|(_, path)| path.rsplit('/').next().is_some_and(|name| name.len() == 64))
        .flat_map(|(_, path)| roots.iter().map(move |root| root.join(path)))
        .filter(|cgroup| cgroup.is_dir())
        .collect()
}

#[test]
#[ignore = "starts a cluster of its own"]
fn full_a_killed_test_leaves_no_process_cgroup_or_file() {
    let scratch = tempfile::tempdir().unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg("a_short_roll").env("TMPDIR", scratch.path());
    let test = Process::spawn(command);
    let mut traces = until_some("containers run", || {
        assert!(test.is_running(), "{}", test.stdout());
        let processes = processes_of(scratch.path());
        let cgroups = container_cgroups(&processes);
        (!cgroups.is_empty()).then(|| [processes, cgroups].concat())
    });
    traces.extend(entries(scratch.path()));

    test.signal(Signal::SIGKILL);

    eventually_eq("what is left", Vec::<PathBuf>::new(), || {
        traces.retain(|trace| trace.exists());
        traces.clone()
    });
}
