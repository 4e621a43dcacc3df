//! etcd, the API server, the controllers and cluster DNS, all on the switch.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, SocketAddrV4},
    path::{Path, PathBuf},
    sync::Mutex,
};

use serde_json::{Value, json};

use super::{
    Layout,
    janitor::Janitor,
    partner,
    switch::{ADDRESS, SERVICE_RANGES, Switch},
    tools::{self, Daemon},
    until,
};
use crate::{Netns, http::Call};

/// Where `kubectl proxy` offers the API as plain HTTP, on the switch's loopback.
const PLAIN_API: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 18001));
/// The API server signs its own certificate, and writes it here.
const CERTIFICATE: &str = "pki/apiserver.crt";
/// It guards nothing: only the lab's namespaces can reach the API server.
const TOKEN: &str = "lab-admin";
/// The ClusterIP of `kube-dns`, in a cluster that has that Service.
pub(super) const DNS_SERVICE: Ipv4Addr = Ipv4Addr::new(10, 90, 0, 10);

/// The ways to the API server, from the switch.
pub struct ApiAccess {
    pub address: SocketAddr,
    /// `kubectl proxy`, which adds the token.
    pub plain: SocketAddr,
    /// As PEM.
    pub ca: String,
    /// That of `admin`, in `system:masters`.
    pub token: &'static str,
}

/// etcd, the API server and `kubectl proxy`, with no node to disturb a measurement.
pub struct ApiServer {
    plane: ControlPlane,
    _janitor: Janitor,
}

impl ApiServer {
    pub fn start() -> Self {
        let _janitor = Janitor::spawn();
        let mut plane = ControlPlane::start(&Switch::new(Layout::default()), _janitor.directory());
        plane.open();
        Self { plane, _janitor }
    }

    pub fn netns(&self) -> &Netns {
        &self.plane.switch
    }

    pub fn access(&self) -> ApiAccess {
        self.plane.access()
    }
}

pub(super) struct ControlPlane {
    switch: Netns,
    layout: Layout,
    directory: PathBuf,
    daemons: Vec<Daemon>,
    /// `None` during an outage.
    api_server: Mutex<Option<Daemon>>,
}

impl ControlPlane {
    /// Starts the API server, and does not wait for it.
    pub fn start(switch: &Switch, directory: &Path) -> Self {
        let (layout, switch) = (switch.layout, &switch.netns);
        let mut plane = Self {
            switch: switch.clone(),
            layout,
            directory: directory.to_owned(),
            daemons: Vec::new(),
            api_server: Mutex::default(),
        };
        plane.launch("etcd", "--data-dir=etcd --unsafe-no-fsync");
        let mut openssl = tools::command(switch, directory, "openssl");
        openssl.args("ecparam -name prime256v1 -genkey -noout -out accounts.key".split(' '));
        tools::succeed(openssl, "");
        let users = format!("{TOKEN},admin,admin,system:masters\n");
        tools::write(&directory.join("users.csv"), users);
        plane.write_kubeconfig(&directory.join("kubeconfig"), "default");
        plane.start_api_server();
        plane
    }

    pub fn start_api_server(&self) {
        let services = self.layout.in_use(SERVICE_RANGES).join(",");
        let daemon = self.spawn(
            "kube-apiserver",
            &format!(
                "--etcd-servers=http://127.0.0.1:2379 --cert-dir=pki --advertise-address={ADDRESS}
                 --service-cluster-ip-range={services} --allow-privileged
                 --token-auth-file=users.csv --authorization-mode=RBAC
                 --service-account-issuer=https://kubernetes.default.svc
                 --service-account-key-file=accounts.key
                 --service-account-signing-key-file=accounts.key
                 --kubelet-preferred-address-types=InternalIP"
            ),
        );
        *self.api_server.lock().unwrap() = Some(daemon);
    }

    /// Kills it, and waits until it is gone.
    pub fn stop_api_server(&self) {
        drop(self.api_server.lock().unwrap().take());
        let log = self.directory.join("kube-apiserver.log");
        fs::rename(&log, log.with_extension("old")).expect("set the API server's log aside");
    }

    pub fn await_api_server(&self) {
        until("the API server is ready", || {
            self.assert_running();
            let call = self.switch.call("GET", PLAIN_API, "/readyz");
            call.and_then(Call::try_response)
                .is_ok_and(|response| response.status == 200)
        });
    }

    /// Waits for the API server, and starts `kubectl proxy`.
    pub fn open(&mut self) {
        until("the API server listens", || {
            self.assert_running();
            self.switch.try_connect((ADDRESS, 6443).into()).is_ok()
        });
        self.launch("kubectl", &format!("proxy --port={}", PLAIN_API.port()));
        self.await_api_server();
    }

    /// The same, and starts all that depends on it.
    pub fn complete(&mut self) {
        self.open();
        let common = "--kubeconfig=kubeconfig --leader-elect=false";
        self.launch(
            "kube-controller-manager",
            &format!(
                "{common} --root-ca-file={CERTIFICATE} --flex-volume-plugin-dir=volume-plugins
                 --service-account-private-key-file=accounts.key --kube-api-qps=200"
            ),
        );
        self.launch("kube-scheduler", common);
        let mut zones =
            "cluster.local {\n kubernetes {\n  kubeconfig kubeconfig lab\n }\n}\n".to_owned();
        if self.layout.furnished {
            let zone = partner::zone(self.layout.dual_stack);
            tools::write(&self.directory.join("example.zone"), zone);
            zones += "example {\n file example.zone\n}\n";
        }
        tools::write(&self.directory.join("Corefile"), zones);
        self.launch("coredns", "-conf Corefile");
    }

    fn launch(&mut self, program: &str, arguments: &str) {
        self.daemons.push(self.spawn(program, arguments));
    }

    fn spawn(&self, program: &str, arguments: &str) -> Daemon {
        let mut command = tools::command(&self.switch, &self.directory, program);
        command.args(arguments.split_whitespace());
        let log = self.directory.join(format!("{program}.log"));
        Daemon::start(command, log)
    }

    #[track_caller]
    pub fn assert_running(&self) {
        let api_server = self.api_server.lock().unwrap();
        self.daemons
            .iter()
            .chain(&*api_server)
            .for_each(Daemon::assert_running);
    }

    pub fn access(&self) -> ApiAccess {
        ApiAccess {
            address: (ADDRESS, 6443).into(),
            plain: PLAIN_API,
            ca: fs::read_to_string(self.directory.join(CERTIFICATE)).expect("its certificate"),
            token: TOKEN,
        }
    }

    pub fn write_kubeconfig(&self, path: &Path, namespace: &str) {
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "lab", "cluster": {
                "server": format!("https://{ADDRESS}:6443"),
                "certificate-authority": self.directory.join(CERTIFICATE),
            }}],
            "users": [{"name": "admin", "user": {"token": TOKEN}}],
            "contexts": [{"name": "lab", "context": {
                "cluster": "lab", "user": "admin", "namespace": namespace,
            }}],
            "current-context": "lab",
        });
        tools::write(path, config);
    }

    /// `None` if there is no such object.
    #[track_caller]
    pub fn get(&self, path: &str) -> Option<Value> {
        let response = self.switch.http("GET", PLAIN_API, path);
        match response.status {
            200 => Some(response.json()),
            404 => None,
            _ => panic!("GET {path}: {response:?}"),
        }
    }
}
