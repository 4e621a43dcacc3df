//! The lab itself.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use outfall_tests::{
    Conversation, Process, Signal, TARGET_PORT,
    cluster::{BOX_IMAGE, Cluster, Layout, Partner, Plugin, TOOLS_IMAGE, until_some},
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

#[test]
#[ignore = "starts a cluster of its own"]
fn full_with_no_policy_the_partner_sees_a_pods_node_in_both_families() {
    let cluster = Cluster::laid_out(Layout {
        dual_stack: true,
        plugin: Plugin::Bridge,
        ip_masq: true,
        overlay: true,
        furnished: true,
        ..Layout::default()
    });
    let partner = Partner::start(&cluster);
    let _database = partner.serve_postgres();
    let overrides = r#"{"spec":{"nodeName":"n1"}}"#;
    cluster.kubectl(&format!(
        "run tools --image={TOOLS_IMAGE} --overrides={overrides}"
    ));
    let pod = cluster.pod("tools");
    let script = format!(
        "echo '{}' >/tmp/ca
         for family in 4 6; do curl -sS$family --cacert /tmp/ca https://alias.partner.example; done
         psql 'host=db.partner.example user=postgres sslmode=verify-full sslrootcert=/tmp/ca' -Atc 'select 1'
         ping -c1 spare.partner.example >/dev/null",
        partner.ca()
    );
    let said = cluster.feed("kubectl", "exec --stdin tools -- sh -e", &script);

    let node = cluster.node(0).addresses();
    assert_eq!(said, format!("{}\n{}\n1\n", node[0], node[1]));
    assert_eq!(Vec::from_iter(partner.sources_at("edge.cdn")), node);
    assert_eq!(partner.sources_at("spare.partner").len(), 1);
    assert!(partner.sources_at("api.partner").is_empty());
    let _neighbour = cluster.client(1).echo(TARGET_PORT);
    for address in cluster.client(1).addresses() {
        let stream = pod.connect((address, TARGET_PORT).into());
        stream.echo(1, 1 << 20).unwrap();
    }
    assert!(pod.ip("link show eth0").contains("mtu 1450"));

    let _node = cluster.restart_node(0);
    let again = "kubectl exec tools -- curl -sSk4 -m 5 https://api.partner.example";
    let said = until_some("the Pod runs after its node's restart", || {
        Some(cluster.sh(again).stdout).filter(|said| !said.is_empty())
    });
    assert_eq!(said.trim(), node[0].to_string());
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
