//! The log on stderr.
//!
//! A server must not stop because nobody reads its log. So a thread does its writing, and when that
//! falls too far behind, the oldest lines are dropped and counted.

use std::{
    backtrace::Backtrace,
    collections::VecDeque,
    io::{self, IsTerminal, Write},
    mem, panic,
    sync::{Condvar, Mutex, MutexGuard, Once, OnceLock, PoisonError},
    thread,
    time::{Duration, SystemTime},
};

use serde_json::json;
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

const QUEUE_BYTES: usize = 1 << 20;
/// How long a line waits to be written while stderr keeps up, so that a crash loses none.
const LINE_TIME: Duration = Duration::from_millis(20);
/// How long the exit waits for stderr to take the last lines.
const LAST_CALL: Duration = Duration::from_millis(500);

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    lines: VecDeque::new(),
    bytes: 0,
    dropped: 0,
    is_behind: false,
});
static CHANGED: Condvar = Condvar::new();
static WRITER: Once = Once::new();
static FORMAT: OnceLock<Format> = OnceLock::new();

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Lines for people to read
    Text,
    /// An object on each line, with timestamp, level, message and the line's own fields
    Json,
}

struct Queue {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    /// Since the last line that was written.
    dropped: u64,
    /// A line is queued or being written.
    is_behind: bool,
}

/// Takes one whole line for each `write`. It blocks only in a command that is no server.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if !WRITER.is_completed() {
            return io::stderr().write(line);
        }
        let mut queue = lock();
        while queue.bytes + line.len() > QUEUE_BYTES
            && let Some(oldest) = queue.lines.pop_front()
        {
            queue.bytes -= oldest.len();
            queue.dropped += 1;
        }
        queue.bytes += line.len();
        queue.lines.push_back(line.into());
        if !mem::replace(&mut queue.is_behind, true) {
            CHANGED.notify_all();
            drop(CHANGED.wait_timeout_while(queue, LINE_TIME, |queue| queue.is_behind));
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn is_json() -> bool {
    FORMAT.get() == Some(&Format::Json)
}

pub fn start(is_server: bool, format: Format) {
    FORMAT.get_or_init(|| format);
    if is_server {
        WRITER.call_once(|| drop(thread::spawn(write_queue)));
        panic::set_hook(Box::new(|panic| {
            error(&format!("{panic}\n{}", Backtrace::capture()));
        }));
    }
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .with_env_var("OUTFALL_LOG")
        .from_env_lossy();
    // kube logs every failed request, where the gateway reports an outage once.
    let asks_for_kube = std::env::var("OUTFALL_LOG").is_ok_and(|filter| filter.contains("kube"));
    let filter = match "kube=off".parse() {
        Ok(quiet) if !asks_for_kube => filter.add_directive(quiet),
        _ => filter,
    };
    let log = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(|| Stderr)
        .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .with_target(false)
        // It would report a closed stderr on stderr, with a panic.
        .log_internal_errors(false);
    match format {
        Format::Text => log.init(),
        Format::Json => log.json().flatten_event(true).init(),
    }
}

/// Says why the program ends.
pub fn error(cause: &str) {
    let line = match is_json() {
        true => json!({"timestamp": now(), "level": "ERROR", "message": cause}).to_string(),
        false => format!("error: {cause}"),
    };
    // With stderr closed too, the status is all that is left to say it.
    let _ = Stderr.write_all((line + "\n").as_bytes());
}

/// Gives stderr a moment to take what is left.
pub fn finish() {
    drop(CHANGED.wait_timeout_while(lock(), LAST_CALL, |queue| queue.is_behind));
}

fn write_queue() {
    loop {
        let (line, dropped) = next_line();
        if dropped > 0 {
            let _ = io::stderr().write_all((gap(dropped) + "\n").as_bytes());
        }
        let _ = io::stderr().write_all(&line);
    }
}

fn gap(lost: u64) -> String {
    let (time, message) = (now(), "stderr was not read, so the log has a gap");
    match is_json() {
        true => json!({"timestamp": time, "level": "WARN", "message": message, "lost": lost})
            .to_string(),
        false => format!("{time}  WARN {message} lost={lost}"),
    }
}

fn now() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}

/// Waits for a line, and says how many were dropped before it.
fn next_line() -> (Vec<u8>, u64) {
    let mut queue = lock();
    loop {
        if let Some(line) = queue.lines.pop_front() {
            queue.bytes -= line.len();
            return (line, mem::take(&mut queue.dropped));
        }
        queue.is_behind = false;
        CHANGED.notify_all();
        queue = CHANGED.wait(queue).unwrap_or_else(PoisonError::into_inner);
    }
}

fn lock() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
