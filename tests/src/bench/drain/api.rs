//! A simulated API server: a `store`, behind HAProxy for TLS.

use std::{fs, sync::Arc};

use serde_json::Value;
use tempfile::TempDir;

use super::{objects::NAMESPACE, server::Server, store::Store};
use crate::{Host, Launch, Process, eventually};

const TLS_PORT: u16 = 6443;
const PLAIN_PORT: u16 = 8080;

pub struct ApiServer {
    pub store: Arc<Store>,
    address: String,
    _servers: (Process, Server),
    /// A Pod's `/run`, with the service account.
    run: TempDir,
}

impl ApiServer {
    pub fn start(host: &Host, on_slice_created: impl Fn(&Value) + Send + Sync + 'static) -> Self {
        let store = Arc::new(Store::new(Box::new(on_slice_created)));
        let serving = store.clone();
        let plain = Server::start(host, PLAIN_PORT, move |request, to| {
            serving.handle(request, to)
        });

        let run = TempDir::with_prefix("outfall-lab-").expect("make a directory");
        let account = run.path().join("secrets/kubernetes.io/serviceaccount");
        fs::create_dir_all(&account).expect("make a directory");
        let (folder, address) = (account.display(), host.address().to_string());
        host.exec(&format!(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=api
             -addext subjectAltName=IP:{address} -addext basicConstraints=CA:FALSE
             -out {folder}/ca.crt -keyout {folder}/ca.crt.key"
        ));
        let config = format!(
            "global\n maxconn 64\n nbthread 1
             listen api
               timeout connect 30s\n timeout client 10m\n timeout server 10m
               bind {address}:{TLS_PORT} ssl crt {folder}/ca.crt
               server plain 127.0.0.1:{PLAIN_PORT}\n"
        );
        for (name, text) in [
            ("token", "none"),
            ("namespace", NAMESPACE),
            ("haproxy.cfg", &config),
        ] {
            fs::write(account.join(name), text).expect("write a file");
        }
        let mut haproxy = host.command("haproxy");
        haproxy.arg("-f").arg(account.join("haproxy.cfg"));
        let tls = Process::spawn(haproxy);
        eventually("HAProxy listens", || {
            assert!(tls.is_running(), "HAProxy has ended: {}", tls.stderr());
            host.try_connect(host.at(TLS_PORT)).is_ok()
        });
        Self {
            store,
            address,
            _servers: (tls, plain),
            run,
        }
    }

    /// Gives a proxy what a Pod has to find this server.
    pub fn introduce(&self, launch: Launch) -> Launch {
        (launch.with_folder(self.run.path(), "/var/run"))
            .env("KUBERNETES_SERVICE_HOST", &self.address)
            .env("KUBERNETES_SERVICE_PORT", &TLS_PORT.to_string())
    }
}

impl Drop for ApiServer {
    fn drop(&mut self) {
        // Ends the watches' threads.
        self.store.restart();
    }
}
