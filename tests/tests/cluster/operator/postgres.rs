//! A real PostgreSQL outside the cluster, and its clients.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use outfall_tests::{
    Netns, Process, Signal,
    cluster::{CLUSTER_PATIENCE, Outside, serve_postgres},
};

pub const PORT: u16 = 5432;

pub fn serve(host: &Outside) -> Process {
    serve_postgres(host, None)
}

fn start_pgbench(client: &Netns, at: SocketAddr, arguments: &str) -> Process {
    let mut command = client.command("pgbench");
    command.args([
        format!("--host={}", at.ip()),
        format!("--port={}", at.port()),
    ]);
    command
        .arg("--username=postgres")
        .args(arguments.split(' '));
    command.arg("postgres");
    Process::spawn(command)
}

fn pgbench(client: &Netns, at: SocketAddr, arguments: &str) -> String {
    start_pgbench(client, at, arguments)
        .wait_for(CLUSTER_PATIENCE)
        .success()
}

pub fn make_pgbench_tables(client: &Netns, at: SocketAddr) {
    pgbench(client, at, "--initialize --quiet");
}

/// One run of pgbench, which keeps its connections until it is told to finish.
pub struct LastingBench(Process);

impl LastingBench {
    pub const CONNECTIONS: usize = 2;

    /// Its transactions share no row, so a client that waits holds up no other.
    pub fn start(client: &Netns, at: SocketAddr) -> Self {
        let clients = Self::CONNECTIONS;
        let mode =
            format!("--no-vacuum --builtin=simple-update --client={clients} --rate=10 --time=7200");
        Self(start_pgbench(client, at, &mode))
    }

    #[track_caller]
    pub fn assert_no_error(&self) {
        let errors = self.0.stderr();
        assert!(self.0.is_running() && !errors.contains("error"), "{errors}");
    }

    /// Gives the number of its transactions.
    #[track_caller]
    pub fn finish(self) -> u64 {
        // This is how pgbench tells itself that its time is up.
        self.0.signal(Signal::SIGALRM);
        processed(&self.0.wait_for(CLUSTER_PATIENCE).success())
    }
}

/// A session that speaks the simple query protocol, so that a scenario sets the pace of a
/// transaction.
pub struct Session(TcpStream);

impl Session {
    #[track_caller]
    pub fn open(client: &Netns, at: SocketAddr) -> Self {
        let session = Self(client.connect(at));
        let patience = Some(Duration::from_secs(60));
        session.0.set_read_timeout(patience).unwrap();
        // Version 3.0 of the protocol, and the user.
        let start = session.exchange(b"", b"\0\x03\0\0user\0postgres\0\0");
        start.expect("PostgreSQL admits the session");
        session
    }

    /// The first column of each row, as text.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<String> {
        match self.exchange(b"Q", format!("{sql}\0").as_bytes()) {
            Ok(rows) => rows,
            Err(error) => panic!("{sql}, from {:?}: {error}", self.0.local_addr()),
        }
    }

    /// Sends one message, and reads until the server is ready for the next.
    fn exchange(&self, kind: &[u8], body: &[u8]) -> io::Result<Vec<String>> {
        let (mut stream, length) = (&self.0, body.len() as u32 + 4);
        stream.write_all(&[kind, &length.to_be_bytes(), body].concat())?;
        let number = |bytes: &[u8]| u32::from_be_bytes(bytes.try_into().unwrap()) as usize;
        let mut rows = Vec::new();
        loop {
            let mut header = [0; 5];
            stream.read_exact(&mut header)?;
            let mut body = vec![0; number(&header[1..]) - 4];
            stream.read_exact(&mut body)?;
            match header[0] {
                b'D' => {
                    rows.push(String::from_utf8_lossy(&body[6..][..number(&body[2..6])]).into())
                }
                b'E' => return Err(io::Error::other(String::from_utf8_lossy(&body))),
                b'Z' => return Ok(rows),
                _ => {}
            }
        }
    }
}

/// Runs pgbench again and again, with lasting sessions and with a connection for each transaction.
/// pgbench fails if any connection or statement does.
pub struct Bench {
    stop: Arc<AtomicBool>,
    runs: Vec<JoinHandle<u64>>,
}

impl Bench {
    pub fn start(client: &Netns, at: SocketAddr) -> Self {
        make_pgbench_tables(client, at);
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
