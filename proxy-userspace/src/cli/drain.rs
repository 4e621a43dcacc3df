//! `outfall drain`, which with `--hook` is the `exec` preStop hook.

use std::{
    convert::Infallible,
    io::{self, IsTerminal, Write},
    process::ExitCode,
    time::{Duration, Instant},
};

use hyper::Method;

use super::{
    client::{Gateway, block_on},
    output::{count, print_as, seconds},
};
use crate::model::{
    drain::{NodeSummary, Outcome, Progress, Report, Wait},
    handover::ExitReport,
    status::DrainStatus,
};

const REFRESH: Duration = Duration::from_millis(250);
/// How often a log repeats a wait that has not changed.
const REPEAT: Duration = Duration::from_secs(10);
const WAITS_SHOWN: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    gateway: Gateway,
    /// Wait and report as a drain would, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Undo a drain, and go back to serving
    #[arg(long, conflicts_with = "dry_run")]
    cancel: bool,
    /// Act as the preStop hook: skip the drain if the next container or Pod takes forwarding over
    #[arg(long, conflicts_with_all = ["dry_run", "cancel"])]
    hook: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.cancel {
        let status: DrainStatus = block_on(args.gateway.call(Method::DELETE, "/drain"))?;
        print_as(args.json, &status, |_| {
            "cancelled: the gateway is serving again".to_owned()
        })?;
        return Ok(ExitCode::SUCCESS);
    }
    let (method, path) = match args.dry_run {
        true => (Method::GET, "/preshutdown?observe"),
        false if args.hook => (Method::POST, "/drain?hook"),
        false => (Method::POST, "/drain?wait"),
    };
    let exit_report: ExitReport = block_on(async {
        tokio::select! {
            exit_report = args.gateway.hold(method, path) => exit_report,
            never = show_progress(&args.gateway) => match never {},
        }
    })?;
    print_as(args.json, &exit_report, |exit_report| match exit_report {
        ExitReport::Drained(report) => report_text(report),
        ExitReport::HandedOver(handover) => handover.to_string(),
    })?;
    let failed = matches!(exit_report, ExitReport::Drained(report) if !report.outcome.is_drained());
    Ok(ExitCode::from(u8::from(failed)))
}

/// A poll that fails is passed over: only the held request decides.
async fn show_progress(gateway: &Gateway) -> Infallible {
    let mut display = Display::default();
    loop {
        tokio::time::sleep(REFRESH).await;
        let status = gateway.call::<DrainStatus>(Method::GET, "/drain").await;
        if let Some(progress) = status
            .ok()
            .and_then(|status| status.progress.or(status.dry_run))
        {
            display.show(progress);
        }
    }
}

/// Progress on stderr: redrawn in place on a terminal, and otherwise logged when it changes.
#[derive(Default)]
struct Display {
    lines_drawn: usize,
    logged: Option<(Instant, Vec<Wait>)>,
}

impl Display {
    fn show(&mut self, progress: Progress) {
        let text = progress_text(&progress);
        if io::stderr().is_terminal() {
            return self.draw(&text);
        }
        // Details hold counts and times, which change at every poll.
        let mut waits = progress.waiting;
        waits.iter_mut().for_each(|wait| wait.detail.clear());
        let is_news = |(at, last): &(Instant, _)| *last != waits || at.elapsed() >= REPEAT;
        if self.logged.as_ref().is_none_or(is_news) {
            let _ = writeln!(io::stderr(), "{text}");
            self.logged = Some((Instant::now(), waits));
        }
    }

    /// Erases the last drawing. Wrapping is off meanwhile, so that a line is one row.
    fn draw(&mut self, text: &str) {
        let up = "\x1b[A".repeat(self.lines_drawn);
        let lines: String = text.lines().flat_map(|line| [line, "\n"]).collect();
        let _ = io::stderr().write_all(format!("\r{up}\x1b[J\x1b[?7l{lines}\x1b[?7h").as_bytes());
        self.lines_drawn = text.lines().count();
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        if self.lines_drawn > 0 {
            self.draw("");
        }
    }
}

pub fn progress_text(progress: &Progress) -> String {
    format!(
        "waiting for {}, with {} to the deadline{}{}",
        seconds(progress.elapsed_seconds),
        seconds(progress.remaining_seconds),
        indented(&progress.waiting, 0),
        nodes_line(&progress.nodes),
    )
}

pub fn report_text(report: &Report) -> String {
    let meaning = match report.outcome {
        Outcome::Safe if report.moved_flows.is_some() => "no flow depends on this member",
        Outcome::Safe if report.unchecked.is_empty() => "not routed, quiet and empty",
        Outcome::Safe => "quiet and empty",
        Outcome::Idle => "empty and unused, but not proven to be out of the routes",
        Outcome::Deadline => "the time ran out",
        Outcome::Cancelled => "the gateway is serving again",
    };
    let mut text = format!(
        "{} after {}{}: {meaning}{}",
        report.outcome,
        seconds(report.duration_seconds),
        if report.dry_run { " (dry run)" } else { "" },
        indented(&report.open, report.omitted),
    );
    text += &nodes_line(&report.nodes);
    let untested = |name| format!("{name}: routing was not tested, for lack of a healthCheck");
    text += &indented(
        &report.unchecked.iter().map(untested).collect::<Vec<_>>(),
        0,
    );
    if let Some(moved @ 1..) = report.moved_flows {
        let flows = count(moved as usize, "flow");
        text += &format!("\n  moved {flows} with the floating addresses");
    }
    if report.closed_idle > 0 {
        text += &format!(
            "\n  closed {}",
            count(report.closed_idle as usize, "idle flow")
        );
    }
    text
}

fn nodes_line(nodes: &NodeSummary) -> String {
    match nodes.to_string() {
        text if text.is_empty() => text,
        text => format!("\n  {text}"),
    }
}

/// A line for each of the first entries, and a count of the rest.
fn indented(entries: &[impl std::fmt::Display], omitted: usize) -> String {
    let more = omitted + entries.len().saturating_sub(WAITS_SHOWN);
    let lines = entries
        .iter()
        .take(WAITS_SHOWN)
        .map(|entry| format!("\n  {entry}"));
    lines
        .chain((more > 0).then(|| format!("\n  and {more} more")))
        .collect()
}
