//! `outfall wait`. The flags become a plan in `urls` or `targets`, and `progress` shows it run.

mod progress;
mod targets;
mod urls;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    client::block_on,
    output::{count, print_as, seconds},
};
use crate::{
    net::tls::Trust,
    wait::{self, BadInput, Line, Pace, Run, State},
};

fn usage() -> String {
    let wait = format!("{} wait [OPTIONS]", super::program());
    format!("{wait} <[NAME=]URL>... [--then <[NAME=]URL>...]...\n       {wait} <COMMAND>")
}

#[derive(clap::Args)]
#[command(subcommand_negates_reqs = true, disable_help_subcommand = true)]
#[command(override_usage = usage())]
pub struct Args {
    #[command(subcommand)]
    target: Option<targets::Target>,
    #[command(flatten)]
    urls: urls::Stages,
    /// How long the whole wait may take
    #[arg(long, global = true, default_value = "4m", value_name = "DURATION", value_parser = duration)]
    timeout: Duration,
    /// How long each request may take
    #[arg(long, global = true, default_value = "5s", value_name = "DURATION", value_parser = duration)]
    request_timeout: Duration,
    /// The pause between a check's attempts
    #[arg(long, global = true, default_value = "500ms", value_name = "DURATION", value_parser = duration)]
    interval: Duration,
    #[command(flatten)]
    tls: Tls,
    /// Print the plan, and dial nothing
    #[arg(long, global = true)]
    dry_run: bool,
    /// Print the result or the plan as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Args)]
struct Tls {
    /// Trust these PEM certificates, in place of the system's
    #[arg(long, global = true, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Accept any certificate
    #[arg(long, global = true, conflicts_with = "ca_file")]
    insecure: bool,
}

impl Tls {
    /// What the flags ask for, if anything.
    fn chosen(&self) -> Result<Option<Trust>, BadInput> {
        let trust = match &self.ca_file {
            Some(path) => {
                Trust::only(&wait::read(path)?).map_err(|cause| BadInput::in_file(path, cause))
            }
            None if self.insecure => Trust::anyone().map_err(BadInput::of),
            None => return Ok(None),
        };
        trust.map(Some)
    }

    /// The system's certificates are read only for an `https` URL, since an image may have none.
    fn for_urls<'a>(
        &self,
        mut urls: impl Iterator<Item = &'a hyper::Uri>,
    ) -> Result<Option<Trust>, BadInput> {
        match self.chosen()? {
            None if urls.any(|url| url.scheme_str() == Some("https")) => Trust::system()
                .map(Some)
                .map_err(|cause| BadInput(format!("{cause}; give --ca-file or --insecure"))),
            chosen => Ok(chosen),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Outcome {
    Planned,
    Ready,
    TimedOut,
    Interrupted,
    Failed,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
    outcome: Outcome,
    duration_seconds: f64,
    checks: Vec<Line>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let report = block_on(carry_out(&args))?;
    let is_good = matches!(report.outcome, Outcome::Planned | Outcome::Ready);
    if is_good || args.json {
        print_as(args.json, &report, Report::text)?;
    }
    if !is_good {
        let _ = writeln!(io::stderr(), "{}", report.text());
    }
    Ok(ExitCode::from(u8::from(!is_good)))
}

async fn carry_out(args: &Args) -> anyhow::Result<Report> {
    let run = Run::new(match &args.target {
        Some(_) if !args.urls.is_empty() => Err(BadInput::of("give URLs or a command, not both"))?,
        Some(target) => target.plan(&args.tls).await?,
        None => args.urls.plan(&args.tls)?,
    });
    let start = Instant::now();
    let outcome = match args.dry_run {
        true => Outcome::Planned,
        false => outcome(&run, args).await?,
    };
    let mut checks = run.lines();
    for line in checks
        .iter_mut()
        .filter(|line| line.state == State::Pending)
    {
        line.state = State::Failed;
    }
    Ok(Report {
        outcome,
        duration_seconds: start.elapsed().as_secs_f64(),
        checks,
    })
}

async fn outcome(run: &Run, args: &Args) -> io::Result<Outcome> {
    // As a container's process 1 it would otherwise ignore both.
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let pace = Pace {
        request: args.request_timeout,
        interval: args.interval,
    };
    Ok(tokio::select! {
        biased;
        result = run.finish(pace) => result.map_or(Outcome::Failed, |()| Outcome::Ready),
        () = tokio::time::sleep(args.timeout) => Outcome::TimedOut,
        _ = terminate.recv() => Outcome::Interrupted,
        _ = interrupt.recv() => Outcome::Interrupted,
        never = progress::show(run) => match never {},
    })
}

impl Report {
    fn text(&self) -> String {
        let ending = match self.outcome {
            Outcome::Planned => return self.plan(),
            Outcome::Ready => "ready",
            Outcome::TimedOut => "error: timed out",
            Outcome::Interrupted => "error: interrupted",
            Outcome::Failed => "error: gave up",
        };
        let mut text = format!("{ending} after {}", seconds(self.duration_seconds));
        let is_shown = |line: &&Line| self.outcome == Outcome::Ready || line.state == State::Failed;
        for line in self.checks.iter().filter(is_shown) {
            text += &format!("\n  {line}");
        }
        let later = self
            .checks
            .iter()
            .filter(|line| line.state == State::NotStarted);
        let later: Vec<_> = later.map(|line| &*line.subject.component).collect();
        if !later.is_empty() {
            let number = count(later.len(), "check");
            text += &format!("\n{number} not started: {}", later.join(", "));
        }
        text
    }

    fn plan(&self) -> String {
        let mut lines = Vec::new();
        for stage in self.checks.chunk_by(|a, b| a.stage == b.stage) {
            lines.push(format!("stage {}", stage[0].stage));
            lines.extend(stage.iter().map(|line| format!("  {line}")));
        }
        lines.join("\n")
    }
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = humantime::parse_duration(text).ok();
    (duration.filter(|duration| !duration.is_zero()))
        .ok_or("write a time above zero, as in 500ms, 30s or 5m")
}
