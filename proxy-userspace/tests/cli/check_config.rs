use std::fs;

use tempfile::NamedTempFile;

use crate::{closed_pipe, exits, outfall};

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/config.example.yaml");

fn saved(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}

#[test]
fn the_example_is_valid_and_its_json_has_the_same_hash() {
    let (summary, warnings) = exits(0, &mut outfall(&["check-config", EXAMPLE]));
    assert!(summary.contains("2 Services, 3 ports"), "{summary}");
    assert_eq!(warnings, "");
    let (json, _) = exits(0, &mut outfall(&["check-config", "--json", EXAMPLE]));
    let (again, _) = exits(0, outfall(&["check-config"]).arg(saved(&json).path()));
    assert_eq!(
        again.split_once("hash").unwrap().1,
        summary.split_once("hash").unwrap().1
    );
}

#[test]
fn a_bad_config_exits_2_with_file_line_key_and_cure() {
    let file = saved("version: v1\ndrain:\n  quitePeriod: 1s\n");
    let (stdout, stderr) = exits(2, outfall(&["check-config", "--json"]).arg(file.path()));
    let message = "3: drain.quitePeriod: unknown key; did you mean `quietPeriod`?";
    assert_eq!(
        stderr,
        format!("error: {}:{message}\n", file.path().display())
    );
    assert_eq!(stdout, "");
}

#[test]
fn a_missing_file_a_folder_and_an_endless_file_exit_2() {
    for (path, cause) in [
        ("/no/such.yaml", "No such file"),
        ("/", "directory"),
        ("/dev/zero", "4 MiB"),
    ] {
        let (_, stderr) = exits(2, &mut outfall(&["check-config", path]));
        assert!(stderr.contains(path) && stderr.contains(cause), "{stderr}");
    }
}

#[test]
fn a_service_with_no_health_check_is_valid_with_a_warning() {
    let file = saved("version: v1\nservices: [{name: db, target: db, ports: [{listenPort: 1}]}]");
    let (_, stderr) = exits(0, outfall(&["check-config"]).arg(file.path()));
    assert!(stderr.contains("no healthCheck for db"), "{stderr}");
}

#[test]
fn closed_pipes_leave_the_exit_status_as_it_is() {
    let warned = saved("version: v1\ndrain: {deadline: 1s}");
    for (file, status) in [(warned, 0), (saved("version: v0"), 2)] {
        let mut command = outfall(&["check-config"]);
        exits(
            status,
            command
                .arg(file.path())
                .stdout(closed_pipe())
                .stderr(closed_pipe()),
        );
    }
}

#[test]
fn a_full_disk_is_a_failure() {
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    let (_, stderr) = exits(1, outfall(&["check-config", EXAMPLE]).stdout(full));
    assert!(stderr.contains("No space left"), "{stderr}");
}

#[test]
fn a_key_file_beside_the_config_is_checked_and_an_absent_one_is_a_warning() {
    let folder = tempfile::tempdir().unwrap();
    let (config, key) = (folder.path().join("c.yaml"), folder.path().join("key"));
    let text = "version: v1
floating: {addresses: [192.0.2.50], members: [192.0.2.11, 192.0.2.12], keyFile: key}
services: [{name: db, target: db, allowFrom: [], ports: [{listenPort: 1}]}]";
    fs::write(&config, text).unwrap();
    let check = |status| exits(status, outfall(&["check-config"]).arg(&config)).1;

    let warning = check(0);
    assert!(
        warning.contains("needed to start: floating.keyFile"),
        "{warning}"
    );
    fs::write(&key, "too short\n").unwrap();
    let error = check(2);
    assert!(error.contains("/key: line 1 has 9 bytes"), "{error}");
    fs::write(&key, "k".repeat(32)).unwrap();
    assert_eq!(check(0), "");
}
