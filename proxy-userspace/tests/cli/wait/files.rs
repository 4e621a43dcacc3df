//! Manifests and kubeconfigs that kubelet and kubectl read, against a server that wants credentials.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    sync::Arc,
    thread,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use outfall::net::{pem, tls::provider};
use tempfile::TempDir;
use tokio_rustls::rustls::{
    self, DigitallySignedStruct, DistinguishedName, ServerConfig, ServerConnection,
    SignatureScheme, StreamOwned,
    client::danger::HandshakeSignatureValid,
    pki_types::{CertificateDer, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};

use super::*;
use crate::closed_port;

const SECRET: &str = "s3cr3t-t0ken";
const DONE: &str = r#"{"metadata": {"annotations": {"kubernetes.io/config.hash": "new"}}}"#;

/// `ca` has signed all but `own`. `shared` is for 127.0.0.3 only, `old` is of X.509 version 1, and
/// `wide` is on P-521.
const CERTIFICATES: &str = r#"set -e
    echo '[req]' > plain.cnf
    key() { echo "-newkey ec -pkeyopt ec_paramgen_curve:${2:-P-256} -nodes -subj /CN=$1 -keyout $1.key"; }
    by_ca='-CA ca.crt -CAkey ca.key'
    leaf="$by_ca -addext basicConstraints=CA:FALSE -addext"
    openssl req -x509 $(key ca) -out ca.crt
    openssl req -x509 $(key own) -out own.crt -addext subjectAltName=IP:127.0.0.1
    openssl req -x509 $(key leaf) -out leaf.crt $leaf subjectAltName=IP:127.0.0.1,DNS:a.test
    openssl req -x509 $(key shared) -out shared.crt $leaf subjectAltName=IP:127.0.0.3
    openssl req -x509 $(key wide P-521) -out wide.crt $leaf extendedKeyUsage=clientAuth
    openssl req -config plain.cnf $(key old) -out old.csr
    v1=$(openssl req -help 2>&1 | grep -o -e -x509v1 || echo -x509)
    openssl req -config plain.cnf $v1 -in old.csr $by_ca -out old.crt
    openssl x509 -in old.crt -noout -text | grep -q 'Version: 1'"#;

struct Node(TempDir);

impl Node {
    fn new() -> Self {
        let node = Self(tempfile::tempdir().unwrap());
        exits(
            0,
            Command::new("sh")
                .args(["-c", CERTIFICATES])
                .current_dir(&node.0),
        );
        node.write("kubelet", "kind: KubeletConfiguration\nhealthzPort: 0");
        for name in [
            "kube-apiserver",
            "kube-controller-manager",
            "kube-scheduler",
        ] {
            node.manifest(name, "--secure-port=0");
        }
        node
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn manifest(&self, name: &str, flags: &str) {
        let container = json!({"command": [name], "args": Vec::from_iter(flags.split(' '))});
        let pod = json!({"kind": "Pod", "spec": {"containers": [container]}});
        self.write(&format!("{name}.yaml"), pod.to_string());
    }

    fn kubeconfig(&self, cluster: Value, user: Value) {
        let config = json!({
            "clusters": [{"name": "a", "cluster": cluster}],
            "users": [{"name": "a", "user": user}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "current-context": "a",
        });
        self.write("kube", config.to_string());
    }

    fn wait(&self, flags: &str) -> Command {
        let line = "control-plane --kubelet-config=kubelet --manifests=. --timeout=3s";
        let mut command = wait(&format!("{line} {flags}"));
        command.current_dir(&self.0);
        command
    }

    /// A wait that passes with one answer from the server of `$KUBECONFIG`.
    fn ask(&self) -> Command {
        let mut command = self.wait("--changed-from=etcd=old --node-name=n");
        command.env("KUBECONFIG", "kube");
        command
    }

    /// An API server with this certificate, which takes [`SECRET`] or any client certificate.
    fn serve(&self, name: &str) -> SocketAddr {
        self.serve_at("127.0.0.1:0", name, false)
    }

    fn serve_at(&self, address: &str, name: &str, takes_anyone: bool) -> SocketAddr {
        let chain = pem::certificates(&self.read(&format!("{name}.crt"))).unwrap();
        let key = pem::key(&self.read(&format!("{name}.key"))).unwrap();
        let config = ServerConfig::builder_with_provider(provider());
        let config = config.with_safe_default_protocol_versions().unwrap();
        let config = config.with_client_cert_verifier(Arc::new(AnyClient));
        let config = Arc::new(config.with_single_cert(chain, key).unwrap());
        let listener = TcpListener::bind(address).unwrap();
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let mut tls =
                    StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream);
                let lines = BufReader::new(&mut tls).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                let is_known = takes_anyone
                    || tls.conn.peer_certificates().is_some()
                    || head.contains(&format!("authorization: Bearer {SECRET}"));
                let (status, length) = (if is_known { 200 } else { 401 }, DONE.len());
                let head =
                    format!("HTTP/1.1 {status} \r\nConnection: close\r\nContent-Length: {length}");
                let _ = write!(tls, "{head}\r\n\r\n{DONE}");
            }
        });
        address
    }
}

#[derive(Debug)]
struct AnyClient;

impl ClientCertVerifier for AnyClient {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::Error::General("TLS 1.3 is expected".into()))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = pem::parse(signer)
            .unwrap()
            .tbs_certificate
            .subject_pki
            .raw
            .into();
        let algorithms = provider().signature_verification_algorithms;
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider()
            .signature_verification_algorithms
            .supported_schemes()
    }
}

fn trusting(server: SocketAddr, file: &str) -> Value {
    json!({"server": format!("https://{server}"), "certificate-authority": file})
}

#[test]
fn an_advertised_address_that_another_server_holds_does_not_pass_for_this_node() {
    let node = Node::new();
    let (_held, closed) = closed_port();
    let port = closed.port();
    node.serve_at(&format!("127.0.0.2:{port}"), "leaf", true);
    node.manifest(
        "kube-apiserver",
        &format!("--advertise-address=127.0.0.2 --secure-port={port}"),
    );
    let report = failure(&mut node.wait(""));
    assert_has(
        &report,
        &format!("https://127.0.0.1:{port}/livez: cannot connect"),
    );
}

#[test]
fn a_flag_in_a_scripts_comment_does_not_count() {
    let node = Node::new();
    let script = "exec kube-apiserver --secure-port=7443\n# was --secure-port=6443";
    let pod = json!({"kind": "Pod", "spec": {"containers": [{"command": ["sh", "-c", script]}]}});
    node.write("kube-apiserver.yaml", pod.to_string());
    assert_has(&exits(0, &mut node.wait("--dry-run")).0, ":7443/livez");
}

#[test]
fn yaml_is_read_as_kubelet_reads_it() {
    let node = Node::new();
    let plain = "kind: KubeletConfiguration\nhealthzPort: 7\n";
    let marked = format!("\u{feff}{plain}");
    for content in [
        format!("---\n{plain}---\n").into_bytes(),
        format!("{plain}---\nkind: Other\n").into_bytes(),
        format!("port: 1\nport: 2\nhealthzPort: 6\n{plain}").into_bytes(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ] {
        node.write("kubelet", content);
        assert_has(&exits(0, &mut node.wait("--dry-run")).0, ":7/healthz");
    }
    node.write(
        "kube-scheduler.yaml",
        "kind: Pod\nspec:\n  containers:\n  - name:\n",
    );
    let (_, error) = exits(2, &mut node.wait("--dry-run"));
    assert!(
        error.contains("line 4") && !error.contains("Option"),
        "{error}"
    );
}

#[test]
fn an_api_server_that_takes_no_anonymous_request_is_asked_with_the_kubeconfig() {
    let node = Node::new();
    let port = node.serve("shared").port();
    node.manifest(
        "kube-apiserver",
        &format!("--advertise-address=127.0.0.3 --secure-port={port}"),
    );
    let endpoint = "127.0.0.3:6443".parse().unwrap();
    node.kubeconfig(trusting(endpoint, "ca.crt"), json!({"token": SECRET}));
    exits(0, &mut node.wait("--kubeconfig=kube --ca-file=ca.crt"));
    exits(0, &mut node.wait("--kubeconfig=kube"));
    assert_has(&failure(&mut node.wait("")), "give --kubeconfig");

    // Its token goes only to a server that it trusts.
    node.kubeconfig(trusting(endpoint, "own.crt"), json!({"token": SECRET}));
    assert_has(
        &failure(&mut node.wait("--kubeconfig=kube")),
        "invalid peer certificate",
    );
}

#[test]
fn kubeconfigs_are_read_as_kubectl_reads_them() {
    let node = Node::new();
    let (server, token) = (node.serve("leaf"), json!({"token": SECRET}));
    let usual = trusting(server, "ca.crt");
    let wrapped = |name| {
        let text = BASE64_STANDARD.encode(node.read(name));
        format!("{}\n{}\r\n", &text[..64], &text[64..])
    };
    node.write("token", format!("{SECRET}\n"));
    let pem = |name| String::from_utf8(node.read(name)).unwrap();
    let plugin = |status: Value| {
        let credential = json!({"kind": "ExecCredential", "status": status}).to_string();
        json!({"exec": {"command": "/usr/bin/printf", "args": ["%s", credential]}})
    };
    let mut failures = Vec::new();
    for (cluster, user) in [
        (
            json!({"server": usual["server"], "certificate-authority-data": wrapped("ca.crt")}),
            json!({"client-certificate-data": wrapped("leaf.crt"), "client-key-data": wrapped("leaf.key")}),
        ),
        (usual.clone(), json!({"tokenFile": "token"})),
        (
            usual.clone(),
            json!({"token": format!("{SECRET}\n"), "client-certificate": ""}),
        ),
        (
            usual.clone(),
            json!({"client-certificate": "old.crt", "client-key": "old.key"}),
        ),
        (usual.clone(), plugin(token.clone())),
        (
            usual.clone(),
            plugin(
                json!({"clientCertificateData": pem("leaf.crt"), "clientKeyData": pem("leaf.key")}),
            ),
        ),
        (
            json!({"server": server, "certificate-authority": "ca.crt"}),
            token.clone(),
        ),
        (trusting(server, "leaf.crt"), token.clone()),
        (trusting(node.serve("own"), "own.crt"), token.clone()),
    ] {
        node.kubeconfig(cluster, user);
        let end = node.ask().output().unwrap();
        if !end.status.success() {
            failures.push(String::from_utf8(end.stderr).unwrap());
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn a_list_of_kubeconfigs_may_name_a_file_that_is_missing() {
    let node = Node::new();
    node.kubeconfig(
        trusting(node.serve("leaf"), "ca.crt"),
        json!({"token": SECRET}),
    );
    node.write(
        "empty",
        "current-context: ''\nkind: Config\nkind: Config\n---\n",
    );
    exits(0, node.ask().env("KUBECONFIG", "missing::empty:kube"));
    assert_has(
        &exits(2, node.ask().arg("--kubeconfig=missing")).1,
        "missing: No such file",
    );
}

#[test]
fn the_api_server_is_reached_through_a_proxy() {
    let node = Node::new();
    let (proxy, _) = secure::proxy_to(node.serve("leaf"));
    let mut cluster = json!({"server": "https://a.test", "certificate-authority": "ca.crt"});
    node.kubeconfig(cluster.clone(), json!({"token": SECRET}));
    exits(0, node.ask().env("HTTPS_PROXY", format!("a:b@{proxy}")));
    cluster["proxy-url"] = format!("http://a:b@{proxy}").into();
    node.kubeconfig(cluster, json!({"token": SECRET}));
    exits(0, &mut node.ask());
}

#[test]
fn a_kubeconfig_that_cannot_be_used_is_explained_and_its_secrets_are_not_shown() {
    let node = Node::new();
    let usual = trusting(node.serve("leaf"), "ca.crt");
    let assert_says = |cause: &str| {
        let end = node.ask().output().unwrap();
        let text = String::from_utf8([end.stdout, end.stderr].concat()).unwrap();
        assert!(!end.status.success() && !text.contains(SECRET), "{text}");
        assert_has(&text, cause);
    };
    let plugin = |script: String| json!({"exec": {"command": "/bin/sh", "args": ["-c", script]}});
    for (user, cause) in [
        (
            plugin(format!("echo {SECRET}; echo log in >&2; exit 3")),
            "log in",
        ),
        (
            plugin(format!("echo 'status: {SECRET}'")),
            "no ExecCredential",
        ),
        (
            json!({"client-certificate": "wide.crt", "client-key": "wide.key"}),
            "P-521",
        ),
        (
            json!({"client-certificate": "old.crt", "client-key": "own.key"}),
            "not the certificate's",
        ),
        (
            json!({"client-certificate": "old.crt", "client-key": SECRET}),
            "client-key: cannot read",
        ),
        (json!({"token": format!("{SECRET}\nmore")}), "line break"),
        (json!({"token": SECRET, "as-groups": SECRET}), "line 1"),
    ] {
        node.kubeconfig(usual.clone(), user);
        assert_says(cause);
    }
    node.kubeconfig(
        json!({"server": format!("https://me:{SECRET}@127.0.0.1:99999")}),
        json!({}),
    );
    assert_says("its server is not of the form");
}
