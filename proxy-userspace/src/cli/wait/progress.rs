//! What is pending, on stderr: redrawn in place on a terminal, and otherwise logged as it changes.

use std::{
    collections::HashMap,
    convert::Infallible,
    io::{self, Write},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::wait::{Line, Run, State};

const REFRESH: Duration = Duration::from_millis(200);
/// How often a log may repeat a check whose error keeps changing, as one with a time in it does.
const LOG_PAUSE: Duration = Duration::from_secs(1);
const LINES_DRAWN: usize = 12;

pub async fn show(run: &Run) -> Infallible {
    let style = ProgressStyle::with_template("{spinner} waiting for {elapsed}{msg}");
    let spinner = ProgressBar::new_spinner()
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
        .with_finish(ProgressFinish::AndClear);
    let mut log = Log::default();
    loop {
        tokio::time::sleep(REFRESH).await;
        let lines = run.lines();
        if spinner.is_hidden() {
            lines.iter().for_each(|line| log.note(line));
        } else {
            spinner.set_message(pending(&lines));
            spinner.tick();
        }
    }
}

fn pending(lines: &[Line]) -> String {
    let mut pending = lines.iter().filter(|line| line.state == State::Pending);
    let mut text = String::new();
    for line in pending.by_ref().take(LINES_DRAWN) {
        text += &format!("\n  {line}");
    }
    match pending.count() {
        0 => text,
        more => format!("{text}\n  and {more} more"),
    }
}

/// What was last said of each check, and when.
#[derive(Default)]
struct Log(HashMap<(usize, String, String), (Option<String>, Instant)>);

impl Log {
    fn note(&mut self, line: &Line) {
        let subject = &line.subject;
        let key = (line.stage, subject.component.clone(), subject.url.clone());
        let last = self.0.get(&key);
        let is_news =
            |(error, at): &(_, Instant)| *error != line.error && at.elapsed() >= LOG_PAUSE;
        let prefix = match line.state {
            State::Pending if last.is_none_or(is_news) => "waiting for ",
            State::Passed if last.is_some_and(|(error, _)| error.is_some()) => "",
            _ => return,
        };
        let _ = writeln!(io::stderr(), "{prefix}{line}");
        self.0.insert(key, (line.error.clone(), Instant::now()));
    }
}
