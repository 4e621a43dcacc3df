use std::{fs, net::IpAddr};

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use tokio::{io::AsyncReadExt, net::TcpListener, runtime::Handle, time::timeout};

use super::{health::Health, *};
use crate::net::{dialer::Dialer, tls::Trust};

/// The scheduler's or API server's URL, given its containers. The other manifests have no flags.
fn url_of(component: &str, containers: Value) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, _) in control_plane::COMPONENTS {
        let plain = json!([{"command": [name]}]);
        let containers = if name == component {
            &containers
        } else {
            &plain
        };
        let pod = json!({"kind": "Pod", "spec": {"containers": containers}});
        fs::write(folder.path().join(format!("{name}.json")), pod.to_string()).unwrap();
    }
    let checks = control_plane::checks(folder.path(), None, None).map_err(|error| error.0)?;
    let mut subjects = checks.iter().map(|check| check.subject());
    Ok(subjects
        .find(|subject| subject.component == component)
        .unwrap()
        .url)
}

fn with_flags(component: &str, flags: &str) -> Result<String, String> {
    let flags: Vec<_> = flags.split_whitespace().collect();
    url_of(component, json!([{"command": [component], "args": flags}]))
}

fn kubelet_url(settings: &str) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, settings).unwrap();
    let check = node::kubelet(Some(file.path())).map_err(|error| error.0)?;
    assert_eq!(check.is_skipped(), check.subject().url.is_empty());
    Ok(check.subject().url)
}

#[test]
fn absent_flags_have_their_defaults() {
    let urls = control_plane::COMPONENTS.map(|(name, _)| with_flags(name, "").unwrap());
    let usual = ["6443/livez", "10257/healthz", "10259/livez"];
    assert_eq!(urls, usual.map(|rest| format!("https://127.0.0.1:{rest}")));
}

#[test]
fn the_api_server_is_asked_where_it_listens() {
    for (flags, address) in [
        ("--advertise-address=10.0.0.1", "127.0.0.1:6443"),
        (
            "--advertise-address fd00::1 --bind-address ::",
            "[::1]:6443",
        ),
        (
            "--advertise-address=10.0.0.1 --bind-address=10.0.0.2",
            "10.0.0.2:6443",
        ),
        ("--advertise-address=$(POD_IP)", "127.0.0.1:6443"),
        (
            "--advertise-address= --bind-address=0.0.0.0",
            "127.0.0.1:6443",
        ),
        ("--bind-address=::", "[::1]:6443"),
        (
            "--secure-port=1 --secure_port 2 --secure-port-x=3",
            "127.0.0.1:2",
        ),
    ] {
        let expected = format!("https://{address}/livez");
        assert_eq!(with_flags("kube-apiserver", flags), Ok(expected));
    }
}

#[test]
fn flags_are_found_behind_a_shell_a_variable_or_a_sidecar() {
    let other = json!({"name": "audit", "args": ["--secure-port=1"]});
    for container in [
        json!({"command": ["sh", "-c", "exec /bin/kube-scheduler --secure-port '7' >log"]}),
        json!({"command": ["sh", "-ec"], "args": ["# it's set\nexec kube-scheduler \\\n  --secure-port=7;\n# was --secure-port=6"]}),
        json!({"command": ["kube-scheduler", "--secure-port=7", "--note=not --secure-port=6"]}),
        json!({"name": "kube-scheduler", "command": null, "args": ["--secure-port=7"]}),
        json!({"command": ["kube-scheduler", "--secure-port=$(P)"], "env": [{"name": "P", "value": "7"}]}),
    ] {
        let url = url_of("kube-scheduler", json!([other, container]));
        assert_eq!(url.unwrap(), "https://127.0.0.1:7/livez");
    }
    let error = url_of("kube-scheduler", json!([other, other])).unwrap_err();
    assert!(error.contains("no container is named"), "{error}");
}

#[test]
fn a_bad_flag_is_named_with_its_file_and_port_0_is_skipped() {
    for (flags, cause) in [
        (
            "--secure-port=70000",
            r#"--secure-port "70000" is not a port"#,
        ),
        (
            "--bind-address=$(IP)",
            r#"--bind-address "$(IP)" is not an IP address"#,
        ),
    ] {
        let error = with_flags("kube-scheduler", flags).unwrap_err();
        assert!(
            error.ends_with(&format!("kube-scheduler.json: {cause}")),
            "{error}"
        );
    }
    assert_eq!(with_flags("kube-scheduler", "--secure-port=0").unwrap(), "");
}

#[test]
fn kubelet_is_asked_where_its_config_says() {
    let read = |settings| kubelet_url(&format!("kind: KubeletConfiguration\n{settings}"));
    for (settings, url) in [
        ("port: 1", "http://127.0.0.1:10248/healthz"),
        (
            "healthzBindAddress: 0.0.0.0\nhealthzPort: 7",
            "http://127.0.0.1:7/healthz",
        ),
        ("healthzBindAddress: '::'", "http://[::1]:10248/healthz"),
        (
            "healthzBindAddress: fd00::1",
            "http://[fd00::1]:10248/healthz",
        ),
        ("healthzPort: 0", ""),
    ] {
        assert_eq!(read(settings).as_deref(), Ok(url));
    }
    for (error, cause) in [
        (read("healthzPort: -1"), "healthzPort -1 is not a port"),
        (read("healthzPort: soon"), "line 2"),
        (read("healthzBindAddress: me"), "is not an IP address"),
        (kubelet_url("kind: Config"), "is not KubeletConfiguration"),
    ] {
        assert!(error.as_ref().unwrap_err().contains(cause), "{error:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_spelling_of_the_flags_gives_the_same_url(
        ip in any::<IpAddr>().prop_filter("a wildcard", |ip| !ip.is_unspecified()),
        port in 1..=u16::MAX,
        joined: [bool; 2],
        in_command in 0..6usize,
    ) {
        let mut items = vec!["kube-scheduler".to_owned(), "--leader-elect".into()];
        let flags = [("--bind-address", ip.to_string()), ("--secure-port", port.to_string())];
        for ((name, value), joined) in flags.into_iter().zip(joined) {
            match joined {
                true => items.push(format!("{name}={value}")),
                false => items.extend([name.into(), value]),
            }
        }
        let (command, args) = items.split_at(in_command.min(items.len()));
        let url = url_of("kube-scheduler", json!([{"command": command, "args": args}]));
        let address = std::net::SocketAddr::new(ip, port);
        prop_assert_eq!(url, Ok(format!("https://{address}/livez")));
    }

    #[test]
    fn a_servers_words_become_one_short_line(text in "(\\PC|[\x00-\x1f]){0,400}") {
        let line = one_line(&text);
        prop_assert!(!line.contains(char::is_control) && line.chars().count() <= ERROR_CHARS + 3);
    }
}

#[tokio::test]
async fn a_wait_that_is_dropped_leaves_no_task_and_no_connection() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let check = |scheme| -> Box<dyn Check> {
        let url = format!("{scheme}://{}/", silent.local_addr().unwrap());
        let dialer = Dialer {
            trust: Some(Trust::anyone().unwrap()),
            ..Dialer::default()
        };
        Box::new(Health::new(scheme, url.parse().unwrap(), dialer))
    };
    let run = Run::new(vec![vec![check("http"), check("https")]]);
    let (request, interval) = (Duration::MAX, Duration::MAX);
    let accepted = tokio::select! {
        _ = run.finish(Pace { request, interval }) => panic!("a silent server passed"),
        both = async { [silent.accept().await, silent.accept().await] } => both,
    };
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
    for (mut stream, _) in accepted.map(Result::unwrap) {
        let mut sent = Vec::new();
        let end = timeout(Duration::from_secs(30), stream.read_to_end(&mut sent));
        assert!(end.await.is_ok(), "the connection is still open");
    }
}
