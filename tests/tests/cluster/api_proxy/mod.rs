//! The API proxy, between the real kubectl and the real API server.

mod groups;
mod kubectl;
mod rolls;

use std::fs;

use kubectl::Kubectl;
use outfall_tests::{
    api::ApiProxy,
    bench,
    cluster::{Cluster, until},
};
use serde_json::{Value, json};

/// A proxy on the switch, and kubectl with this `user` of a kubeconfig.
fn alone(
    cluster: &Cluster,
    settings: Value,
    user: impl Fn(&ApiProxy) -> Value,
) -> (ApiProxy, Kubectl<'_>) {
    let api = cluster.api_access();
    let proxy = ApiProxy::start(
        cluster.switch(),
        (api.address, &api.ca),
        api.token,
        settings,
    );
    let server = json!({
        "server": format!("https://{}", proxy.address),
        "certificate-authority": proxy.folder().join("front.crt"),
    });
    fs::write(proxy.folder().join("front.crt"), proxy.authority.pem()).unwrap();
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "a", "cluster": server}],
        "users": [{"name": "a", "user": user(&proxy)}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "current-context": "a",
    });
    (proxy, Kubectl::new(cluster, &config.to_string()))
}

/// Makes the account `robot` an admin of the scenario's namespace, and gives its name and token.
fn robot(cluster: &Cluster) -> (String, String) {
    let account = format!("{}:robot", cluster.namespace());
    cluster.kubectl("create serviceaccount robot");
    cluster.kubectl(&format!(
        "create rolebinding robot --clusterrole=admin --serviceaccount={account}"
    ));
    let token = cluster.kubectl("create token robot");
    (
        format!("system:serviceaccount:{account}"),
        token.trim().into(),
    )
}

/// Whom the API server takes a caller with no token for.
#[track_caller]
fn assert_anonymous(mut wire: outfall_tests::api::Wire) {
    let answer = wire.call("GET /api/v1/pods", &[]);
    assert!(
        answer.status == 403 && answer.body.contains("system:anonymous"),
        "{answer:?}"
    );
}

#[test]
fn kubectl_works_as_the_user_in_its_certificate() {
    let cluster = Cluster::shared();
    cluster.kubectl("create rolebinding keepers --clusterrole=admin --group=keepers");
    let grants = json!({"grants": [{"groups": ["dev"], "addGroups": ["keepers"]}]});
    let (proxy, kubectl) = alone(&cluster, grants, |proxy| {
        let folder = proxy.folder();
        proxy
            .authority
            .user("alice", &["dev"])
            .store(folder, "alice");
        json!({"client-certificate": folder.join("alice.crt"), "client-key": folder.join("alice.key")})
    });
    assert_eq!(
        kubectl.whoami()["groups"],
        json!(["dev", "keepers", "system:authenticated"])
    );
    kubectl.exercise("alice");
    let refused = kubectl.run("get pods --as=admin").stderr;
    assert!(refused.contains("leave out --as"), "{refused}");
    for verb in ["get", "list", "watch", "create", "connect"] {
        until(verb, || {
            proxy
                .audit()
                .iter()
                .any(|line| line["verb"] == verb && line["user"] == "alice")
        });
    }
}

#[test]
fn in_noauth_kubectl_works_as_its_token_and_a_caller_with_none_is_anonymous() {
    let cluster = Cluster::shared();
    let (name, token) = robot(&cluster);
    let (proxy, kubectl) = alone(
        &cluster,
        json!({"mode": "noauth"}),
        |_| json!({"token": token}),
    );
    kubectl.exercise(&name);
    assert_anonymous(proxy.connect(None));
    assert!(!proxy.process.stdout().contains(&token));
}

#[test]
#[ignore = "a long run"]
fn full_a_tiny_benchmark_gives_every_figure() {
    let figures = bench::api::measure(10);
    assert!(
        figures
            .iter()
            .all(|figure| figure.microseconds.median > 0.0)
    );
    assert!(bench::api::markdown(&figures).contains("| Outfall, auth |"));
}
