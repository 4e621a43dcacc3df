//! The audit log: JSON lines on stdout, with no header and no query, and so with no token.
//!
//! A request gets its line when its answer begins, and a SIGKILL before then would leave no trace
//! of it. So a request that can change something gets a first line before it is passed on.

use std::{
    io::{self, Write},
    net::SocketAddr,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant, SystemTime},
};

use serde::Serialize;
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::state::lock;

/// How many lines may be due before requests are refused.
const BACKLOG: usize = 16_384;
/// A reader that takes no line for this long is stuck, and not just slow.
const STUCK_AFTER: Duration = Duration::from_secs(5);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Line<'a> {
    /// Pairs the two lines of a request that has two.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<&'a str>,
    pub client: SocketAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub groups: Option<&'a [String]>,
    pub method: &'a str,
    pub verb: &'a str,
    pub path: &'a str,
    #[serde(flatten)]
    pub stage: Stage<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Stage<'a> {
    Pending {
        stage: &'static str,
    },
    Answered {
        code: u16,
        /// Until the answer's head.
        seconds: f64,
        /// Why the proxy answered by itself.
        #[serde(skip_serializing_if = "Option::is_none")]
        refused: Option<&'a str>,
    },
}

impl Stage<'_> {
    /// Named as in the API server's own audit log.
    pub const RECEIVED: Self = Self::Pending {
        stage: "RequestReceived",
    };
}

#[derive(Serialize)]
struct Timed<'a> {
    time: String,
    #[serde(flatten)]
    line: Line<'a>,
}

enum Command {
    Write(Vec<u8>),
    Confirm(oneshot::Sender<()>),
}

pub struct Audit {
    commands: mpsc::Sender<Command>,
    backlog: Arc<Mutex<Backlog>>,
}

#[derive(Default)]
struct Backlog {
    lines: u32,
    /// Slots that have not been filled.
    reserved: u32,
    writing_since: Option<Instant>,
}

/// Room for one line. A request gets it before anything is sent on, and must fill it.
pub struct Slot {
    permit: mpsc::OwnedPermit<Command>,
    backlog: Arc<Mutex<Backlog>>,
}

impl Audit {
    /// A thread does the writing, so that a slow reader stalls no session and no health check.
    pub fn to_stdout() -> Self {
        let (sender, mut commands) = mpsc::channel(BACKLOG);
        let audit = Self {
            commands: sender,
            backlog: Arc::default(),
        };
        let backlog = audit.backlog.clone();
        thread::spawn(move || {
            while let Some(command) = commands.blocking_recv() {
                match command {
                    Command::Confirm(done) => drop(done.send(())),
                    Command::Write(line) => {
                        lock(&backlog).writing_since = Some(Instant::now());
                        if let Err(cause) = io::stdout().write_all(&line) {
                            return tracing::error!("cannot write the audit log: {cause}");
                        }
                        let mut backlog = lock(&backlog);
                        (backlog.lines, backlog.writing_since) = (backlog.lines - 1, None);
                    }
                }
            }
        });
        audit
    }

    /// `None` while the log is too far behind, and for good once a write has failed.
    pub fn reserve(&self) -> Option<Slot> {
        let permit = self.commands.clone().try_reserve_owned().ok()?;
        lock(&self.backlog).reserved += 1;
        Some(Slot {
            permit,
            backlog: self.backlog.clone(),
        })
    }

    pub fn has_failed(&self) -> bool {
        self.commands.is_closed()
    }

    pub fn is_stuck(&self) -> bool {
        let since = lock(&self.backlog).writing_since;
        since.is_some_and(|since| since.elapsed() >= STUCK_AFTER)
    }

    /// The lines that stdout has not taken.
    pub fn unwritten(&self) -> u32 {
        lock(&self.backlog).lines
    }

    /// The requests that have no line yet.
    pub fn pending(&self) -> u32 {
        lock(&self.backlog).reserved
    }

    /// Waits until every line so far is written. False if stdout has failed or is stuck.
    pub async fn flush(&self) -> bool {
        let (done, confirmed) = oneshot::channel();
        let written = async {
            self.commands.send(Command::Confirm(done)).await.is_ok() && confirmed.await.is_ok()
        };
        timeout(STUCK_AFTER, written).await.unwrap_or(false)
    }
}

impl Slot {
    pub fn fill(self, line: Line<'_>) {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let mut text = serde_json::to_vec(&Timed { time, line }).unwrap_or_default();
        text.push(b'\n');
        let mut backlog = lock(&self.backlog);
        (backlog.lines, backlog.reserved) = (backlog.lines + 1, backlog.reserved - 1);
        self.permit.send(Command::Write(text));
    }
}
