//! HTTPS, and proxies.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    sync::{Arc, mpsc},
    thread,
};

use tempfile::TempDir;
use tokio_rustls::rustls::{
    ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

use super::*;

/// `ca.pem` has signed `signed.pem`, and `own.pem` itself. Both are for 127.0.0.1 and a.test.
fn certificates() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let names = "-addext subjectAltName=IP:127.0.0.1,DNS:a.test";
    let by_ca = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
    for (name, more) in [
        ("ca", ""),
        ("own", names),
        ("signed", &format!("{names} {by_ca}")),
    ] {
        let line = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}
             -keyout {name}.key -out {name}.pem {more}"
        );
        let mut openssl = Command::new("openssl");
        exits(
            0,
            openssl.current_dir(&folder).args(line.split_whitespace()),
        );
    }
    folder
}

fn head(stream: impl Read) -> Vec<String> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    lines.take_while(|line| !line.is_empty()).collect()
}

fn https(folder: &TempDir, name: &str) -> SocketAddr {
    let file = |kind| folder.path().join(name).with_extension(kind);
    let chain = vec![CertificateDer::from_pem_file(file("pem")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(file("key")).unwrap();
    let config = ServerConfig::builder_with_provider(outfall::net::tls::provider());
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let config = Arc::new(config.with_single_cert(chain, key).unwrap());
    let (listener, address) = silent();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut tls = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream);
            head(&mut tls);
            let _ = tls.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
        }
    });
    address
}

/// A proxy that wants the user `a` with the password `b`. Every tunnel leads to `server`.
pub fn proxy_to(server: SocketAddr) -> (SocketAddr, mpsc::Receiver<String>) {
    let ((listener, address), (tell, requests)) = (silent(), mpsc::channel());
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head = head(&client);
            let _ = tell.send(head.first().cloned().unwrap_or_default());
            let is_known =
                |line: &String| line.eq_ignore_ascii_case("proxy-authorization: Basic YTpi");
            let status = if head.iter().any(is_known) { 200 } else { 407 };
            let _ = write!(client, "HTTP/1.1 {status} \r\n\r\n");
            if status == 200 && head[0].starts_with("CONNECT") {
                let server = TcpStream::connect(server).unwrap();
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
                    thread::spawn(move || io::copy(&mut from, &mut to));
                }
            }
        }
    });
    (address, requests)
}

#[test]
fn a_certificate_must_be_trusted_and_be_for_the_host_unless_insecure() {
    let folder = certificates();
    let [signed, own] = ["signed", "own"].map(|name| https(&folder, name));
    let wait = |line: String| {
        let mut command = wait(&line);
        command.current_dir(&folder).env("SSL_CERT_FILE", "ca.pem");
        command
    };
    exits(0, &mut wait(format!("https://{signed}")));
    exits(0, &mut wait(format!("https://{signed} --ca-file=ca.pem")));
    exits(0, &mut wait(format!("https://{own} --ca-file=own.pem")));
    let misnamed = format!("https://localhost:{}", own.port());
    exits(0, &mut wait(format!("{misnamed} --insecure")));

    let stranger = https(&certificates(), "own");
    let report = failure(&mut wait(format!(
        "{SHORT} --ca-file=own.pem https://{signed} {misnamed} https://{stranger}"
    )));
    let lines: Vec<_> = report.lines().collect();
    assert_has(lines[1], "UnknownIssuer");
    assert_has(lines[2], r#"not valid for name "localhost""#);
    assert_has(
        lines[3],
        "the TLS handshake failed: invalid peer certificate",
    );
}

#[test]
fn a_proxy_relays_http_and_tunnels_https() {
    let folder = certificates();
    let (proxy, requests) = proxy_to(https(&folder, "signed"));
    let through = |user: &str, flags: &str| {
        let urls = "http://a.test/x?y --then https://a.test";
        let mut command = wait(&format!("--ca-file=ca.pem {urls} {flags}"));
        command
            .current_dir(&folder)
            .env("HTTP_PROXY", format!("a:b@{proxy}"));
        command.env("https_proxy", format!("http://{user}@{proxy}"));
        command
    };
    exits(0, &mut through("a:b", ""));
    let seen: Vec<_> = requests.try_iter().collect();
    assert_eq!(
        seen,
        [
            "GET http://a.test/x?y HTTP/1.1",
            "CONNECT a.test:443 HTTP/1.1"
        ]
    );

    let report = failure(&mut through("a:wrong", SHORT));
    assert_has(&report, &format!("the proxy {proxy}: CONNECT gets 407"));
    assert!(!report.contains("wrong"), "{report}");
}

#[test]
fn control_plane_verifies_only_the_api_server_and_names_what_is_down() {
    let folder = certificates();
    let ((_held, mute), [signed, own]) =
        (silent(), ["signed", "own"].map(|name| https(&folder, name)));
    let write = |name: &str, text: String| fs::write(folder.path().join(name), text).unwrap();
    let manifest = |name: &str, at: SocketAddr| {
        let container = format!(
            "- command: [{name}]\n    args:\n    - --secure-port\n    - '{}'",
            at.port()
        );
        write(
            &format!("{name}.yaml"),
            format!("kind: Pod\nspec:\n  containers:\n  {container}"),
        );
    };
    write(
        "kubelet",
        "kind: KubeletConfiguration\nhealthzPort: 0".into(),
    );
    manifest("kube-apiserver", signed);
    manifest("kube-controller-manager", own);
    manifest("kube-scheduler", own);
    let line = "control-plane --kubelet-config=kubelet --manifests=.";
    let wait = |flags: &str| wait(&format!("{line} {flags}"));
    exits(0, wait("").current_dir(&folder));
    exits(0, wait("--ca-file=ca.pem").current_dir(&folder));

    manifest("kube-scheduler", mute);
    let report = failure(wait(&format!("--ca-file=own.pem {SHORT}")).current_dir(&folder));
    assert_has(
        &report,
        &format!("kube-apiserver at https://{signed}/livez: the TLS handshake"),
    );
    assert_has(
        &report,
        &format!("kube-scheduler at https://{mute}/livez: no answer"),
    );
    assert_eq!(report.lines().count(), 3, "{report}");
}
