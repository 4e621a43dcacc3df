//! A real PostgreSQL outside the cluster.

use super::until;
use crate::{Netns, Process, api::Credential};

/// Its files, processes and shared memory are in namespaces that end with it.
const SERVE: &str = r#"
    set -e
    mount -t tmpfs tmpfs /tmp
    mount -t tmpfs tmpfs /dev/shm
    cd /tmp
    PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -1):$PATH
    as_nobody="setpriv --reuid=65534 --regid=65534 --clear-groups"
    $as_nobody initdb --no-sync --no-locale --auth=trust --username=postgres data
    echo "host all all all trust" >>data/pg_hba.conf
    if [ -n "$CREDENTIAL" ]; then
        echo "$CREDENTIAL" | install -m 600 -o 65534 /dev/stdin data/server.pem
        tls="-l --ssl_cert_file=server.pem --ssl_key_file=server.pem"
    fi
    $as_nobody postgres -D data -h 0.0.0.0,:: -k /tmp -F $tls
"#;

/// Serves port 5432 in both families, with TLS if it has a credential.
pub fn serve_postgres(host: &Netns, credential: Option<&Credential>) -> Process {
    let pem = credential.map(|credential| credential.certificate.clone() + &credential.key);
    let mut command = host.command("unshare");
    command.args(["--pid", "--ipc", "--mount-proc", "--kill-child"]);
    command.args(["sh", "-c", SERVE]);
    command.env("CREDENTIAL", pem.unwrap_or_default());
    let server = Process::spawn(command);
    until("PostgreSQL listens", || {
        assert!(server.is_running(), "{}", server.stderr());
        server.stderr().contains("ready to accept connections")
    });
    server
}
