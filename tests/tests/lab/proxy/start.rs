//! How a proxy starts, or refuses to.

use std::{fs, net::Ipv4Addr};

use outfall_tests::proxy::binary;
use tempfile::TempDir;

use super::*;

#[track_caller]
fn assert_refused(proxy: &mut Proxy, launch: Launch, code: i32, cause: &str) {
    proxy.launch(launch);
    assert_eq!(proxy.wait_for_exit().code(), Some(code), "{cause}");
    assert!(proxy.log().contains(cause), "{cause}");
}

#[test]
fn a_bad_config_is_reported_before_missing_privilege_and_that_before_a_taken_port() {
    let lab = Lab::new();
    let mut proxy = lab.add_proxy();
    let _taken = proxy.listen(HTTP_PORT);
    let with = |key, value: Value| Launch::new(lab.config().set(key, value)).unprivileged();
    for (launch, code, cause) in [
        (with("drain.dedline", "1m".into()), 2, "config.yaml:"),
        (
            with("services.0.ports.0.listenPort", HTTP_PORT.into()),
            2,
            "HTTP port",
        ),
        (Launch::new(lab.config()).env("POD_IPS", "x"), 2, "POD_IPS"),
        (Launch::new(lab.config()).unprivileged(), 1, "CAP_"),
        (Launch::new(lab.config()), 1, "--listen"),
    ] {
        assert_refused(&mut proxy, launch, code, cause);
    }
    assert!(lab.client.try_connect(proxy.at(LISTEN_PORT)).is_err());
}

#[test]
fn it_starts_with_ipv6_switched_off_and_takes_its_address_from_the_environment() {
    let lab = Lab::new();
    let mut proxy = lab.add_proxy();
    proxy.set_sysctl("ipv6/conf/all/disable_ipv6", "1");
    proxy.start(Launch::new(lab.config()).env("POD_IPS", "192.0.2.5"));
    let answer = lab.client.http("GET", proxy.http_address(), "/healthz");
    assert_eq!(answer.header("Pod-IPv4"), Some("192.0.2.5"));
    assert_eq!(answer.header("Pod-IPv6"), None);
}

#[test]
fn it_is_ready_once_its_via_interface_has_come_up_and_stays_so() {
    let lab = Lab::new();
    let mut proxy = lab.add_proxy();
    proxy.launch(lab.config().set("services.0.via", "tunnel0"));
    eventually("it lives", || proxy.try_get("/livez").is_some());
    let both = || ["/readyz", "/servingz"].map(|path| proxy.get(path).status);
    assert_eq!(both(), [503, 503]);
    assert!(proxy.get("/readyz").body.contains("tunnel0"));

    proxy.veth("tunnel0", &lab.target, "tunnel0");
    eventually_eq("it is ready", [200, 200], both);
    proxy.ip("link delete tunnel0");
    throughout(LONG_ENOUGH, "it stays ready", || both() == [200, 200]);
}

#[test]
fn a_name_that_does_not_resolve_troubles_only_its_service_and_is_tried_again() {
    let lab = Lab::new();
    let _target = lab.target.echo(TARGET_PORT);
    let (pod, files) = (lab.add_proxy(), TempDir::new().unwrap());
    let write = |name: &str, text: String| fs::write(files.path().join(name), text).unwrap();
    let hosts = |names| write("hosts", format!("{} {names}\n", lab.target.address()));
    let late = Service::new("late", "late.test").tcp(11_000, TARGET_PORT);
    let config = lab.config().set("services.0.target", "early.test");
    write("config", config.service(late).to_string());
    write("nsswitch.conf", "hosts: files\n".into());
    hosts("early.test");

    // In a mount namespace of its own, where that hosts file is the only source of names.
    let script = "mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf \
                  && exec \"$0\" run --config config";
    let mut command = pod.command("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(binary());
    command.current_dir(&files);
    let process = Process::spawn(command);
    eventually("it is ready", || {
        assert!(process.is_running(), "{}", process.stderr());
        process.stderr().contains("ready")
    });
    let loopback = (Ipv4Addr::LOCALHOST, HTTP_PORT).into();
    let status = pod.http("GET", loopback, "/status").json();
    assert_eq!(status["services"][1]["state"], "down", "{status}");
    let forwards = |port| lab.client.try_connect(pod.at(port)).is_ok();
    assert_eq!([LISTEN_PORT, 11_000].map(forwards), [true, false]);

    hosts("early.test late.test");
    eventually("the late name forwards", || forwards(11_000));
}
