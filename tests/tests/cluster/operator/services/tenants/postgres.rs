//! A real PostgreSQL outside the cluster, and pgbench as its client.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
};

use outfall_tests::{
    Netns, Process,
    cluster::{CLUSTER_PATIENCE, Outside, until},
};

pub const PORT: u16 = 5432;

/// Its files, processes and shared memory are in namespaces that end with it.
const SERVE: &str = r#"
    set -e
    mount -t tmpfs tmpfs /tmp
    mount -t tmpfs tmpfs /dev/shm
    cd /tmp
    PATH=$(ls -d /usr/lib/postgresql/*/bin | tail -1):$PATH
    as_nobody="setpriv --reuid=65534 --regid=65534 --clear-groups"
    $as_nobody initdb --no-sync --no-locale --auth=trust --username=postgres data
    echo "host all all 0.0.0.0/0 trust" >>data/pg_hba.conf
    $as_nobody postgres -D data -h 0.0.0.0 -k /tmp -F
"#;

pub fn serve(host: &Outside) -> Process {
    let mut command = host.command("unshare");
    command.args(["--pid", "--ipc", "--mount-proc", "--kill-child"]);
    command.args(["sh", "-c", SERVE]);
    let server = Process::spawn(command);
    until("PostgreSQL listens", || {
        assert!(server.is_running(), "{}", server.stderr());
        server.stderr().contains("ready to accept connections")
    });
    server
}

fn pgbench(client: &Netns, at: SocketAddr, arguments: &str) -> String {
    let mut command = client.command("pgbench");
    command.args([
        format!("--host={}", at.ip()),
        format!("--port={}", at.port()),
    ]);
    command
        .arg("--username=postgres")
        .args(arguments.split(' '));
    command.arg("postgres");
    Process::spawn(command).wait_for(CLUSTER_PATIENCE).success()
}

/// Runs pgbench again and again, with lasting sessions and with a connection for each transaction.
/// pgbench fails if any connection or statement does.
pub struct Bench {
    stop: Arc<AtomicBool>,
    runs: Vec<JoinHandle<u64>>,
}

impl Bench {
    pub fn start(client: &Netns, at: SocketAddr) -> Self {
        pgbench(client, at, "--initialize --quiet");
        let stop = Arc::new(AtomicBool::new(false));
        let runs = [
            "--client=4 --time=8 --rate=20",
            "--connect --time=3 --rate=5",
        ]
        .map(|mode| {
            let (client, stop) = (client.clone(), stop.clone());
            thread::spawn(move || {
                let mut transactions = 0;
                while !stop.load(Ordering::Relaxed) {
                    transactions +=
                        processed(&pgbench(&client, at, &format!("--no-vacuum {mode}")));
                }
                transactions
            })
        });
        Self {
            stop,
            runs: runs.into(),
        }
    }

    #[track_caller]
    pub fn assert_no_error(mut self) {
        self.stop.store(true, Ordering::Relaxed);
        for run in self.runs.drain(..) {
            let transactions = run.join().expect("pgbench saw no error");
            println!("pgbench made {transactions} transactions");
            assert!(transactions > 0);
        }
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

fn processed(report: &str) -> u64 {
    let (_, rest) = report.split_once("actually processed: ").expect("a count");
    rest.lines().next().unwrap().parse().unwrap()
}
