use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{
    Entry,
    config_dir::{Change, chain, is_chained, unchain},
    conflist::{Unfit, with_entry, without_entry},
    install::{Installation, copy_program},
};
use crate::agent::{Dirs, files, health::Health};

const PLAIN: &str = r#"{"cniVersion":"1.0.0","name":"pods","plugins":[{"type":"ptp"}]}"#;
const INDENTED: &str = r#"{
  "name": "cbr0",
  "cniVersion": "0.3.1",
  "plugins": [
    {
      "type": "flannel",
      "delegate": { "hairpinMode": true, "plugins": [1.50, 1e3] }
    },
    {
      "type": "portmap", "note": "a ] and a \" and ü, {\"type\": \"outfall\"}"
    }
  ],
  "disableCheck": true
}
"#;
const SINGLE: &str = "{\n\t\"cniVersion\": \"0.4.0\", \"name\": \"br\", \"type\": \"bridge\"\n}\n";

fn entry() -> Entry {
    Entry {
        dirs: Dirs {
            state_dir: "/var/lib/outfall".into(),
            run_dir: "/run/outfall".into(),
        },
        wait_seconds: None,
    }
}

fn ours() -> Value {
    json!({"type": "outfall", "stateDir": "/var/lib/outfall", "runDir": "/run/outfall"})
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn appended(text: &str, plugin: Value) -> Value {
    let mut list = parse(text);
    list["plugins"].as_array_mut().unwrap().push(plugin);
    list
}

#[track_caller]
fn assert_round_trip(text: &str) {
    let chained = with_entry(text, &entry()).unwrap();
    assert_eq!(parse(&chained), appended(text, ours()));
    assert_eq!(with_entry(&chained, &entry()).unwrap(), chained);
    assert_eq!(without_entry(&chained).unwrap(), text);
}

#[test]
fn the_entry_goes_in_last_and_comes_out_leaving_the_same_bytes() {
    let twice = r#" {"plugins": [{}], "plug\u0069ns" : [ {"type":"ptp"} ] ,"cniVersion":"1.1.0"}"#;
    let versions = r#"{"cniVersions": ["0.2.0", "1.1.0"], "plugins": [{"type": "ptp"}]}"#;
    let windows = INDENTED.replace('\n', "\r\n").replace("  ", "\t");
    for text in [
        PLAIN,
        INDENTED,
        INDENTED.trim_end(),
        &windows,
        twice,
        versions,
    ] {
        assert_round_trip(text);
    }
}

#[test]
fn an_entry_that_another_has_reformatted_and_followed_stays_and_can_be_taken_out() {
    let chained = with_entry(INDENTED, &entry()).unwrap();
    let mesh = json!({"type": "mesh"});
    let rewritten = format!("{:#}", appended(&chained, mesh.clone()));
    assert_eq!(with_entry(&rewritten, &entry()).unwrap(), rewritten);
    let rest = without_entry(&rewritten).unwrap();
    assert_eq!(rest, format!("{:#}", appended(INDENTED, mesh)));
}

#[test]
fn an_entry_with_other_settings_or_a_second_one_is_replaced() {
    let stale = json!({"type": "outfall", "stateDir": "/old", "runDir": "/old"});
    let list =
        json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [stale, {"type": "ptp"}, ours()]});
    let chained = with_entry(&list.to_string(), &entry()).unwrap();
    assert_eq!(parse(&chained), appended(PLAIN, ours()));
}

#[test]
fn a_list_that_the_plugin_would_break_is_left_alone() {
    let refusal = |text: &str| with_entry(text, &entry()).unwrap_err();
    for text in [
        "",
        &PLAIN[..30],
        "[]",
        &format!("\u{feff}{PLAIN}"),
        &format!("// a\n{PLAIN}"),
    ] {
        assert!(matches!(refusal(text), Unfit::Syntax(_)), "{text}");
    }
    for plugins in [json!([]), json!(null), json!({"a": 1}), json!([ours()])] {
        let list = json!({"cniVersion": "1.0.0", "plugins": plugins});
        assert_eq!(refusal(&list.to_string()), Unfit::Empty);
    }
    for version in ["0.2.0", "1.2.0", ""] {
        assert_eq!(
            refusal(&PLAIN.replace("1.0.0", version)),
            Unfit::Version(version.into())
        );
    }
}

fn any_json() -> impl Strategy<Value = Value> {
    let text = r#"plugins|type|[\[\]{}",:\\ \né]{0,6}"#;
    let leaves = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i32>().prop_map(Value::from),
        text.prop_map(Value::from),
    ];
    leaves.prop_recursive(3, 16, 3, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((text, inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_list_in_any_layout_comes_back_byte_for_byte(
        settings in prop::collection::vec(any_json(), 1..4),
        (before, after) in (any_json(), any_json()),
        (line_end, indent) in ("[ \t\r\n]{0,3}", "[ \t]{0,2}"),
    ) {
        let plugins = Vec::from_iter(settings.iter().map(|setting| json!({"type": "a", "with": setting})));
        let list = json!({"a": before, "cniVersion": "0.3.1", "plugins": plugins, "z": after});
        let lines = format!("{list:#}\n");
        let lines = lines.lines().map(|line| format!("{indent}{}{line_end}", line.trim_start()));
        assert_round_trip(&String::from_iter(lines));
    }

    #[test]
    fn a_list_that_is_half_written_is_never_edited(length in 0..INDENTED.trim_end().len()) {
        let half = String::from_utf8_lossy(&INDENTED.as_bytes()[..length]);
        prop_assert!(with_entry(&half, &entry()).is_err());
    }
}

fn contents(dir: &Path) -> Vec<(String, String)> {
    let read = |path: &std::path::PathBuf| {
        let name = path.file_name().unwrap().to_str().unwrap();
        (name.into(), fs::read_to_string(path).unwrap_or_default())
    };
    files::list(dir).unwrap().iter().map(read).collect()
}

#[test]
fn only_the_first_config_is_edited_and_it_keeps_its_mode_and_its_link() {
    let root = tempfile::tempdir().unwrap();
    let (dir, real) = (root.path().join("net.d"), root.path().join("real"));
    fs::create_dir_all(dir.join("00-folder.conf")).unwrap();
    fs::write(&real, INDENTED).unwrap();
    fs::set_permissions(&real, Permissions::from_mode(0o640)).unwrap();
    symlink(&real, dir.join("10-Z.conflist")).unwrap();
    for name in ["05-kubeconfig", "05-old.conflist.bak", "10-a.conflist"] {
        fs::write(dir.join(name), PLAIN).unwrap();
    }
    let before = contents(&dir);

    assert_eq!(
        chain(&dir, &entry(), true).unwrap(),
        Some(Change::Chained(dir.join("10-Z.conflist")))
    );
    assert_eq!(chain(&dir, &entry(), true).unwrap(), None);
    assert_eq!(
        parse(&fs::read_to_string(&real).unwrap()),
        appended(INDENTED, ours())
    );
    assert_eq!(fs::metadata(&real).unwrap().mode() & 0o777, 0o640);
    assert_eq!(
        contents(&dir)
            .iter()
            .filter(|file| !before.contains(file))
            .count(),
        1
    );
    assert!(is_chained(&dir).unwrap());

    unchain(&dir).unwrap();
    assert_eq!(contents(&dir), before);
    assert!(dir.join("10-Z.conflist").is_symlink() && !is_chained(&dir).unwrap());
}

#[test]
fn a_copy_sorts_first_follows_its_original_and_goes_with_it() {
    let as_list = json!({"cniVersion": "0.4.0", "name": "br", "plugins": [parse(SINGLE)]});
    for (name, text, list, edits_in_place) in [
        ("10-a.conf", SINGLE, as_list.to_string(), true),
        ("10-a.json", SINGLE, as_list.to_string(), false),
        ("10-a.conflist", PLAIN, PLAIN.into(), false),
    ] {
        let root = tempfile::tempdir().unwrap();
        let (dir, original) = (root.path(), root.path().join(name));
        let chain = || chain(dir, &entry(), edits_in_place);
        fs::write(&original, text).unwrap();
        let copy = dir.join("10-a.by-outfall.conflist");
        assert_eq!(chain().unwrap(), Some(Change::Chained(copy.clone())));
        let files = contents(dir);
        assert_eq!(parse(&files[0].1), appended(&list, ours()));
        assert_eq!(files[1..], [(name.into(), text.into())]);

        // A mesh appends its plugin to the first file, which is now the copy.
        fs::write(
            &copy,
            appended(&files[0].1, json!({"type": "mesh"})).to_string(),
        )
        .unwrap();
        assert_eq!(chain().unwrap(), None);
        fs::write(
            &original,
            text.replace("\"type\"", "\"mtu\": 1400, \"type\""),
        )
        .unwrap();
        assert_eq!(chain().unwrap(), Some(Change::Renewed(copy)));
        assert_eq!(parse(&contents(dir)[0].1)["plugins"][0]["mtu"], 1400);

        unchain(dir).unwrap();
        assert_eq!(files::list(dir).unwrap(), std::slice::from_ref(&original));
        chain().unwrap();
        fs::remove_file(&original).unwrap();
        assert!(
            chain()
                .unwrap_err()
                .to_string()
                .ends_with("has no network config yet")
        );
        assert_eq!(contents(dir), []);
    }
}

#[test]
fn a_copy_outlasts_a_rewrite_and_stays_current_behind_a_new_first_file() {
    let root = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(root.path().join(name), text).unwrap();
    let read = |name: &str| parse(&fs::read_to_string(root.path().join(name)).unwrap());
    let chain = |edits_in_place| chain(root.path(), &entry(), edits_in_place);
    write("10-a.conflist", PLAIN);
    chain(false).unwrap();
    write("10-a.conflist", "");
    chain(false).unwrap_err();
    assert_eq!(parse(&contents(root.path())[0].1), appended(PLAIN, ours()));
    write("10-a.conflist", PLAIN);
    assert_eq!(chain(false).unwrap(), None);

    write("00-meta.conflist", PLAIN);
    write("10-a.conflist", INDENTED);
    let first = root.path().join("00-meta.by-outfall.conflist");
    assert_eq!(chain(false).unwrap(), Some(Change::Chained(first)));
    assert_eq!(read("10-a.by-outfall.conflist"), appended(INDENTED, ours()));

    chain(true).unwrap();
    assert_eq!(read("00-meta.conflist"), appended(PLAIN, ours()));
    assert_eq!(contents(root.path()).len(), 2);
}

#[test]
fn the_program_is_replaced_only_if_it_differs() {
    let root = tempfile::tempdir().unwrap();
    let (from, to) = (root.path().join("from"), root.path().join("to"));
    let copy = |bytes: &[u8]| {
        fs::write(&from, bytes).unwrap();
        copy_program(&from, &to).unwrap();
        assert_eq!(fs::read(&to).unwrap(), bytes);
        let file = fs::metadata(&to).unwrap();
        assert_eq!(file.mode() & 0o777, 0o755);
        file.ino()
    };
    let mut bytes = vec![1; 200_000];
    let first = copy(&bytes);
    fs::set_permissions(&to, Permissions::from_mode(0o644)).unwrap();
    assert_eq!(copy(&bytes), first);
    bytes[199_999] = 2;
    assert_ne!(copy(&bytes), first);
}

#[test]
fn the_entry_comes_back_after_a_rewrite_a_replacement_and_a_new_first_file() {
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    let installation = Installation {
        bin_dir: root.path().into(),
        conf_dir: root.path().into(),
        entry: entry(),
        edits_in_place: true,
    };
    let (health, stop) = (Health::default(), CancellationToken::new());
    let eventually = |holds: &dyn Fn() -> bool| {
        let deadline = Instant::now() + Duration::from_secs(120);
        while !holds() {
            assert!(Instant::now() < deadline, "{:?}", health.readiness());
            thread::sleep(Duration::from_millis(10));
        }
    };
    let awaits_config = || {
        health
            .readiness()
            .unwrap_err()
            .contains("no network config yet")
    };
    let is_repaired = |name: &str, text: &str, repairs: u64| {
        eventually(&|| {
            fs::read_to_string(path(name)).ok() == with_entry(text, &entry()).ok()
                && health.metrics.cni_repairs.get() == repairs
        });
    };
    thread::scope(|scope| {
        let _guard = stop.drop_guard_ref();
        scope.spawn(|| installation.keep(&health, &stop));
        eventually(&awaits_config);
        assert!(installation.program().exists());

        fs::write(path("10-a.conflist"), PLAIN).unwrap();
        is_repaired("10-a.conflist", PLAIN, 0);
        fs::write(path("10-a.conflist"), INDENTED).unwrap();
        is_repaired("10-a.conflist", INDENTED, 1);
        fs::write(path("draft"), PLAIN).unwrap();
        fs::rename(path("draft"), path("10-a.conflist")).unwrap();
        is_repaired("10-a.conflist", PLAIN, 2);
        fs::write(path("05-b.conflist"), INDENTED).unwrap();
        is_repaired("05-b.conflist", INDENTED, 3);
    });
}
