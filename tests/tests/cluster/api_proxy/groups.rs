//! Groups of type `kube-apiserver`.

use std::{net::SocketAddr, time::Duration};

use outfall_tests::{
    HTTP_PORT,
    api::{Authority, Caller, Credential},
    cluster::{Mode, Operator},
    proxy::binary,
};

use super::*;

pub const GROUP: &str = "ProxyGroup";

pub fn values() -> Value {
    let mut values = Operator::values();
    values["operator"]["apiProxy"] = json!({"allowImpersonation": true});
    values
}

/// Stores a CA as the Secret `clients`, and gives its user alice, an admin of the namespace.
pub fn enrol(cluster: &Cluster) -> Credential {
    let (authority, folder) = (Authority::new("clients"), cluster.directory());
    fs::write(folder.join("ca.crt"), authority.pem()).unwrap();
    cluster.kubectl("create secret generic clients --from-file=ca.crt");
    cluster.kubectl("create rolebinding alice --clusterrole=admin --user=alice");
    let alice = authority.user("alice", &[]);
    alice.store(folder, "alice");
    alice
}

pub fn spec(settings: Value) -> Value {
    json!({"type": "kube-apiserver", "service": {"type": "NodePort"}, "kubeAPIServer": settings})
}

/// kubectl with the kubeconfig that the command prints.
pub fn kubeconfig<'a>(cluster: &'a Cluster, arguments: &str) -> Kubectl<'a> {
    let mut command = cluster.command(binary());
    command.arg("kubeconfig").args(arguments.split(' '));
    Kubectl::new(cluster, &cluster.run(command).success())
}

pub const AS_ALICE: &str = "api --client-certificate=alice.crt --client-key=alice.key";

/// A client that goes by a ready group's status, once that address answers.
pub fn caller(
    cluster: &Cluster,
    group: &str,
    credential: Option<&Credential>,
) -> (Caller, SocketAddr) {
    let operator = Operator::of(cluster);
    operator.await_ready(GROUP, group);
    let status = &operator.get(GROUP, group).unwrap()["status"];
    let [url, ca, name] =
        ["url", "caBundle", "serverName"].map(|key| status[key].as_str().unwrap());
    let address = url.trim_start_matches("https://").parse().unwrap();
    let caller = Caller::new(ca, credential).expecting(name);
    until("it is routed", || {
        caller.try_connect(cluster.switch(), address).is_ok()
    });
    (caller, address)
}

#[test]
fn a_group_serves_kubectl_as_the_user_in_its_certificate() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let operator = Operator::install_with(&cluster, &values());
    let alice = enrol(&cluster);
    operator.apply(GROUP, "api", spec(json!({"clientCASecret": "clients"})));
    caller(&cluster, "api", Some(&alice));

    let kubectl = kubeconfig(&cluster, AS_ALICE);

    assert_eq!(kubectl.whoami()["username"], "alice");
    assert!(kubectl.run("get pods").success().contains("group-api-0"));
    let denied = kubectl.run("get nodes").stderr;
    assert!(denied.contains("\"alice\" cannot list"), "{denied}");
}

#[test]
#[ignore = "a long run"]
fn full_groups_serve_kubectl_in_both_modes_and_only_auth_may_impersonate() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let operator = Operator::install(&cluster);
    let auth = json!({"clientCASecret": "clients"});
    operator.apply(GROUP, "api", spec(auth.clone()));
    operator.apply(GROUP, "open", spec(json!({"mode": "noauth"})));
    let why = operator.await_reason(GROUP, "api", "NoImpersonation");
    assert!(
        why.contains("operator.apiProxy.allowImpersonation"),
        "{why}"
    );
    assert!(
        cluster
            .get("serviceaccounts/outfall-impersonator")
            .is_none()
    );

    let (name, token) = robot(&cluster);
    fs::write(cluster.directory().join("token"), token).unwrap();
    let (anonymous, address) = caller(&cluster, "open", None);
    assert_anonymous(anonymous.connect(cluster.switch(), address));
    kubeconfig(&cluster, "open --token-file=token").exercise(&name);

    cluster.upgrade(&values());
    operator.await_reason(GROUP, "api", "SecretNotFound");
    let alice = enrol(&cluster);
    caller(&cluster, "api", Some(&alice));
    let kubectl = kubeconfig(&cluster, AS_ALICE);
    kubectl.exercise("alice");
    let may_impersonate = |group| {
        let pod = &operator.proxies(group)[0];
        let status =
            fs::read_to_string(format!("/proc/{}/status", pod.process("outfall"))).unwrap();
        assert!(status.contains("Uid:\t65532") && status.contains("CapEff:\t0000000000000000"));
        let account = pod.object["spec"]["serviceAccountName"].as_str().unwrap();
        let question = format!(
            "kubectl auth can-i impersonate users --as=system:serviceaccount:egress:{account}"
        );
        cluster.sh(&question).status.success()
    };
    assert_eq!(["api", "open"].map(may_impersonate), [true, false]);

    // An edit reaches the running Pods, and a bad one does not.
    let pods = || {
        Vec::from_iter(
            operator
                .proxies("api")
                .into_iter()
                .map(|pod| pod.object["metadata"]["uid"].clone()),
        )
    };
    let (before, mut edit) = (pods(), auth);
    edit["grants"] = json!([{"users": ["alice"], "addGroups": ["granted"]}]);
    operator.apply(GROUP, "api", spec(edit.clone()));
    let mut wait = cluster.command(binary());
    wait.args(["wait", "group", "api"]);
    cluster.run(wait).success();
    edit["grants"][0]["addGroups"][0] = "system:masters".into();
    operator.apply(GROUP, "api", spec(edit));
    let why = operator.await_reason(GROUP, "api", "Invalid");
    assert!(
        why.starts_with("kubeAPIServer.grants[0].addGroups[0]"),
        "{why}"
    );
    assert_eq!(
        (&kubectl.whoami()["groups"][0], pods()),
        (&json!("granted"), before)
    );

    until("the status has caught up", || {
        let (pod, group) = (
            &operator.proxies("api")[0],
            operator.get(GROUP, "api").unwrap(),
        );
        let applied = pod.http("GET", pod.at(HTTP_PORT), "/status").json();
        let status = &group["status"];
        status["configHash"] == applied["config"]["hash"] && status["configuredReplicas"] == 2
    });
    operator.assert_at_rest(Duration::from_secs(10));

    cluster.upgrade(&Operator::values());
    until("the right is taken back", || !may_impersonate("api"));
    cluster.kubectl("delete proxygroups --all");
    until("nothing is left", || {
        let left = cluster.kubectl(
            "get pods,services,secrets,configmaps --selector=outfall.dev/group --output=name",
        );
        left.is_empty()
    });
}

#[test]
#[ignore = "a long run"]
fn full_a_group_serves_with_a_given_certificate_and_follows_its_rotation() {
    let cluster = Cluster::exclusive(Mode::Nftables);
    let operator = Operator::install(&cluster);
    let give = |authority: &Authority| {
        let pair = authority.server();
        let data =
            json!({"tls.crt": pair.certificate, "tls.key": pair.key, "ca.crt": authority.pem()});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "own"}, "stringData": data});
        cluster.apply(&secret.to_string());
    };
    let [first, second] = ["first", "second"].map(Authority::new);
    give(&first);
    let settings = json!({"mode": "noauth", "tlsSecret": "own"});
    operator.apply(
        GROUP,
        "api",
        json!({"type": "kube-apiserver", "replicas": 1, "kubeAPIServer": settings}),
    );
    operator.await_ready(GROUP, "api");
    let status = || operator.get(GROUP, "api").unwrap()["status"].take();
    assert_eq!(status()["url"], "https://group-api-api.egress.svc");
    assert!(cluster.get("secrets/group-api-tls").is_none());

    let pod = &operator.proxies("api")[0];
    for authority in [first, second] {
        give(&authority);
        // Any change of a Pod has kubelet refresh its volumes, which else takes a minute.
        cluster.kubectl(&format!(
            "annotate pod {} --overwrite nudge={}",
            pod.name,
            fastrand::u32(..)
        ));
        let caller = Caller::new(&authority.pem(), None);
        until("it serves with that certificate", || {
            let is_told = status()["caBundle"] == authority.pem();
            is_told
                && caller
                    .try_connect(pod, ([127, 0, 0, 1], 8443).into())
                    .is_ok()
        });
    }
    assert_eq!(
        operator.proxies("api")[0].object["status"]["containerStatuses"][0]["restartCount"],
        0
    );
}
