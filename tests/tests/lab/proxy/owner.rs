//! One process owns a network namespace, and the next is told which.

use outfall_tests::proxy::binary;

use super::*;

#[track_caller]
fn assert_names(end: &Finished, owner: &str) {
    assert_eq!(end.status.code(), Some(1), "{end:?}");
    assert!(end.stderr.contains(owner), "no {owner:?} in {end:?}");
}

#[test]
fn a_second_process_names_the_owner_and_disturbs_nothing() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let proxy = lab.start_proxy(Launch::new(lab.config()).env("POD_NAME", "outfall-x7"));
    let stream = hold(&lab, &proxy);
    let (pid, config) = (proxy.process().id(), proxy.config_path());
    let run = ["run", "--config", config.to_str().unwrap()];
    let card = format!("in Pod outfall-x7, version {}", env!("CARGO_PKG_VERSION"));

    let other_port = [&run[..], &["--listen", "[::]:9100"]].concat();
    for arguments in [&run[..], &other_port, &["cleanup"]] {
        let owner = format!("(process {pid} {card}, since 2");
        assert_names(&proxy.cli(arguments), &owner);
    }

    let mut contained = proxy.command("unshare");
    contained
        .args(["--pid", "--kill-child"])
        .arg(binary())
        .args(run);
    let owner = format!("(process {pid} of another container {card}");
    assert_names(&Process::spawn(contained).wait(), &owner);

    proxy.signal(Signal::SIGSTOP);
    assert_names(&proxy.cli(&run), &format!("(process {pid}"));
    proxy.signal(Signal::SIGCONT);

    stream.echo(2, 100).expect("an echo");
    assert_eq!(proxy.active("echo"), 1);
}

#[test]
fn of_proxies_that_start_together_one_stays_and_the_others_name_it() {
    let lab = Lab::new();
    let proxy = lab.start_proxy(lab.config());
    proxy.kill();
    let config = proxy.config_path();
    let rivals = [(); 4].map(|()| proxy.spawn_cli(&["run", "--config", config.to_str().unwrap()]));

    let running = || rivals.iter().filter(|rival| rival.is_running());
    eventually_eq("one is left", 1, || running().count());
    let owner = format!("(process {}, version", running().next().unwrap().id());
    for loser in rivals.iter().filter(|rival| !rival.is_running()) {
        assert_names(&loser.wait(), &owner);
    }
    eventually("it is ready", || {
        proxy
            .try_get("/readyz")
            .is_some_and(|answer| answer.status == 200)
    });
}
