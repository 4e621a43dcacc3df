//! The witnesses, their marker Service, and what the proxies get for them.

use serde_json::{Value, json};

use crate::helm::{CHART, Rendered, entry, helm, render, template};

fn witness(rendered: &Rendered) -> &Value {
    &rendered.named("DaemonSet", "outfall-witness")["spec"]["template"]
}

fn variable<'a>(rendered: &'a Rendered, name: &str) -> Option<&'a str> {
    let mut variables = rendered.proxy()["env"].as_array().unwrap().iter();
    variables.find(|variable| variable["name"] == name)?["value"].as_str()
}

fn selects(selector: &Value, pod: &Value) -> bool {
    let mut wanted = selector.as_object().unwrap().iter();
    wanted.all(|(key, value)| &pod["metadata"]["labels"][key] == value)
}

#[test]
fn a_witness_runs_on_any_linux_node_with_no_privilege_and_no_token() {
    let rendered = render(json!({"privileged": true, "nodeSelector": {"pool": "egress"}}));
    let spec = &witness(&rendered)["spec"];
    assert_eq!(spec["tolerations"], json!([{"operator": "Exists"}]));
    assert_eq!(spec["nodeSelector"], json!({"kubernetes.io/os": "linux"}));
    assert_eq!(spec["automountServiceAccountToken"], false);
    assert_eq!([spec.get("hostNetwork"), spec.get("volumes")], [None, None]);
    let context = &spec["containers"][0]["securityContext"];
    assert_eq!(context["capabilities"], json!({"drop": ["ALL"]}));
    assert_eq!(context["runAsNonRoot"], true);
    assert_eq!(context.get("privileged"), None);
}

#[test]
fn no_label_makes_a_witness_pass_for_a_proxy() {
    let labels = json!({"app.kubernetes.io/component": "proxy", "team": "net"});
    let rendered = render(json!({
        "services": [entry("db", 1)], "commonLabels": labels, "witness": {"podLabels": labels},
    }));
    let of = |object: &Value| object["spec"]["selector"]["matchLabels"].clone();
    let pods = [rendered.pod(), witness(&rendered)];
    for selector in [
        rendered.service("db")["spec"]["selector"].clone(),
        of(rendered.only("PodDisruptionBudget")),
        of(rendered.named("Deployment", "outfall")),
    ] {
        assert_eq!(pods.map(|pod| selects(&selector, pod)), [true, false]);
    }
    let selector = of(rendered.named("DaemonSet", "outfall-witness"));
    assert_eq!(pods.map(|pod| selects(&selector, pod)), [false, true]);
}

#[test]
fn proxies_and_witnesses_agree_on_a_valid_marker_name_whatever_the_release() {
    for release in ["outfall", "7.up", &"a".repeat(53)] {
        let values = json!({"clusterDomain": "lab.test."});
        let rendered = Rendered::parse(helm(&["template", release, CHART, "-n", "e"], &values));
        let marker = variable(&rendered, "OUTFALL_MARKER_SERVICE").unwrap();
        let witnesses = variable(&rendered, "OUTFALL_WITNESS_DAEMON_SET").unwrap();
        assert!(marker.len() <= 63 && witnesses.len() <= 63, "{release}");
        assert!(marker.starts_with(char::is_alphabetic) && !marker.contains('.'));
        let port = &rendered.service(marker)["spec"]["ports"][0]["port"];
        let pod = &rendered.named("DaemonSet", witnesses)["spec"]["template"];
        let flag = json!(format!("--marker=http://{marker}.e.svc.lab.test:{port}"));
        let flags = pod["spec"]["containers"][0]["args"].as_array().unwrap();
        assert!(flags.contains(&flag), "{flags:?}");
    }
}

#[test]
fn the_marker_service_takes_none_of_the_other_services_options() {
    let options = json!({"internalTrafficPolicy": "Local", "ipFamilyPolicy": "SingleStack"});
    let rendered = render(json!({"service": options}));
    let ports = json!([{"name": "marker", "protocol": "TCP", "port": 9003}]);
    assert_eq!(
        rendered.service("outfall-marker")["spec"],
        json!({"type": "ClusterIP", "ipFamilyPolicy": "PreferDualStack", "ports": ports})
    );
}

#[test]
fn a_change_to_services_rolls_no_witness() {
    let (none, one) = (json!({}), json!({"services": [entry("db", 1)]}));
    assert_eq!(witness(&render(none)), witness(&render(one)));
}

#[test]
fn turning_them_off_takes_away_their_objects_variables_and_rights() {
    let (on, off) = (
        render(json!({})),
        render(json!({"witness": {"enabled": false}})),
    );
    assert_eq!(on.0.len() - off.0.len(), 4);
    assert!(!json!(off.0).to_string().to_lowercase().contains("witness"));
    assert_eq!(variable(&off, "OUTFALL_MARKER_SERVICE"), None);
    let [with, without] =
        [&on, &off].map(|rendered| rendered.only("Role")["rules"].as_array().unwrap());
    assert_eq!(
        json!(with[without.len()..]),
        json!([
            {"apiGroups": [""], "resources": ["services"], "verbs": ["list", "watch"]},
            {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch", "create", "delete"]},
            {"apiGroups": ["apps"], "resources": ["daemonsets"], "resourceNames": ["outfall-witness"], "verbs": ["list", "watch"]},
        ])
    );
}

#[test]
fn mistakes_are_refused_by_name() {
    for (values, cause) in [
        (
            json!({"services": [entry("outfall-marker", 1)]}),
            "marker Service",
        ),
        (json!({"witness": {"port": 80}}), "port"),
        (
            json!({"witness": {"kubeProxy": "https://node"}}),
            "kubeProxy",
        ),
        (json!({"witness": {"tolerations": []}}), "tolerations"),
    ] {
        let end = template(&values);
        assert!(
            !end.status.success() && end.stderr.contains(cause),
            "{end:?}"
        );
    }
}
