//! The chart renders a value if the gateway takes it, and only then.

use std::process::Command;

use outfall_tests::{Process, proxy::binary};
use serde_json::{Value, json};

use crate::helm::{Rendered, template};

fn gateway_takes(config: &Value) -> bool {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    let mut command = Command::new(binary());
    command.arg("check-config").arg(file.path());
    Process::spawn(command).wait().status.success()
}

/// Puts each value at `pointer`, in a text that serves both as values and as a config.
#[track_caller]
fn assert_agree(pointer: &str, values: Value) {
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    let mut verdicts = Vec::new();
    for value in values.as_array().unwrap() {
        let ports = json!([{"listenPort": 10001, "targetPort": 5432}]);
        let mut text = json!({
            "services": [{"name": "db", "target": "192.0.2.10", "ports": ports}],
            "drain": {"closeIdleAfter": "1m"}, "limits": {}, "timeouts": {},
        });
        text.pointer_mut(parent).unwrap()[key] = value.clone();
        let output = template(&text);
        text["version"] = json!("v1");
        let is_valid = gateway_takes(&text);
        assert_eq!(
            output.status.success(),
            is_valid,
            "{value}: {}",
            output.stderr
        );
        if is_valid {
            Rendered::parse(output).config();
        } else {
            assert!(output.stderr.contains(key), "{value}: {}", output.stderr);
        }
        verdicts.push(is_valid);
    }
    assert!(verdicts.contains(&true) && verdicts.contains(&false));
}

#[test]
fn on_networks() {
    let networks = "10.42.0.0/16 10.42.0.1/16 10.42.0.0/33 10.42.0.1 0.0.0.0/0 10.128.0.0/9 \
        10.128.0.0/8 10.042.0.0/16 10.256.0.0/16 ::/0 fd00::/64 fd00::1/64 fd00::/129 fd00:::/64 \
        fd00::1::2 1:2:3:4:5:6:7:8 1:2:3:4:5:6:7 1:2:3:4:5:6:7:: 1:2:3:4::5:6:7:8 fd000::/16 \
        ::ffff:10.0.0.0/104 ::ffff:10.0.0.1 64:ff9b::192.0.2.0/120 1.2.3.4:: ::1.2.3.4:5 :1::";
    let lists = networks.split(' ').map(|network| json!([network]));
    assert_agree("/services/0/allowFrom", lists.collect());
}

#[test]
fn on_targets() {
    let targets = "192.0.2.300 192.0.02.1 192.0.2 192.0.2.1. 224.0.0.1 240.0.0.1 255.255.255.255 \
        169.254.1.1 0.0.0.0 [2001:db8::1] [2001:db8::1 2001:db8:::1 fe80::1 ff02::1 0::1 ::2 \
        ::ffff:127.0.0.1 ::ffff:192.0.2.1 db..example.com DB.example.com. db.example.com.. \
        db-.example.com db.-example.com _sql.example.com 127.example.com db.1 a.LOCALHOST.";
    let long = [63, 64].map(|length| format!("{}.example.com", "a".repeat(length)));
    let targets = targets.split(' ').chain(long.iter().map(String::as_str));
    assert_agree("/services/0/target", targets.collect());
}

#[test]
fn on_sources_and_interfaces() {
    let sources = json!([
        "192.0.2.5",
        "192.0.2.500",
        "127.0.0.1",
        "2001:db8::5",
        ["192.0.2.5", "2001:db8::5"],
        ["192.0.2.5", "192.0.2.6"],
        ["fe80::1", "192.0.2.5"],
    ]);
    assert_agree("/services/0/sourceAddress", sources);
    assert_agree("/services/0/via", json!(["eth0.1", ".", ".."]));
}

#[test]
fn on_ranges_and_times() {
    let ranges = json!([
        "20000-30000",
        "30000-20000",
        "1-65536",
        "10001-10001",
        "10001-10002"
    ]);
    assert_agree("/limits/sourcePorts", ranges);
    assert_agree("/timeouts/udp", json!(["30d", "30d1s"]));
    assert_agree("/drain/quietPeriod", json!(["0s", "5w"]));
    assert_agree("/services/0/closeIdleAfter", json!(["1s", "never", "31d"]));
}
