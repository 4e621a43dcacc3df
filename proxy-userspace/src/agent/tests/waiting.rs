use serde_json::json;

use crate::agent::{
    Dirs,
    view::{View, tests::policy},
    waiting::Waiting,
};

fn who(waiting: &Waiting) -> String {
    let names = ["blog", "db", "gold", "shop", "unborn"].into_iter();
    Vec::from_iter(names.filter(|name| waiting.includes(name))).join(" ")
}

#[test]
fn only_namespaces_that_a_policy_or_a_wrapped_service_may_name_wait() {
    let mut view = View::default();
    for name in ["blog", "db", "gold", "shop"] {
        view.put_namespace(name, json!({"tier": name}));
    }
    let waits = |view: &View| who(&Waiting::of(&view.resources, &view.namespaces));
    assert_eq!(waits(&view), "");
    view.put_policy(policy(Some("shop"), 1, json!({"app": "none yet"})));
    assert_eq!(waits(&view), "shop");

    for (allow_from, wrapped, expected) in [
        (json!(null), true, "db shop"),
        (json!([{"podSelector": {}}]), true, "db shop"),
        (
            json!([{"namespace": "blog"}, "10.0.0.0/8"]),
            true,
            "blog shop",
        ),
        (json!(null), false, "shop"),
    ] {
        view.put_service(allow_from, wrapped);
        assert_eq!(waits(&view), expected);
    }
    view.put_policy(policy(None, 2, json!({})));
    assert_eq!(waits(&view), "gold shop unborn");
}

#[test]
fn with_no_list_nothing_waits_and_with_a_damaged_one_everything() {
    let root = tempfile::tempdir().unwrap();
    let dirs = Dirs {
        state_dir: root.path().into(),
        run_dir: root.path().into(),
    };
    assert_eq!(who(&Waiting::load(&dirs)), "");
    Waiting::Only(["shop".into()].into()).store(&dirs).unwrap();
    assert_eq!(who(&Waiting::load(&dirs)), "shop");
    std::fs::write(dirs.waiting(), r#"{"only": ["sh"#).unwrap();
    assert_eq!(who(&Waiting::load(&dirs)), "blog db gold shop unborn");
}
