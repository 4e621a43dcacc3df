//! `outfall capture`, which is the agent without Kubernetes. The namespace lab drives it.

use std::{
    io,
    path::PathBuf,
    process::ExitCode,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};

use super::output::print;
use crate::{datapath::Capture, model::capture::Plan};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// Where learnt names are kept
    #[arg(long, value_name = "DIR")]
    state_dir: PathBuf,
    /// A Pod whose programs are adopted at the start; without any, those of the first plan are
    #[arg(long, value_name = "NETNS:INTERFACE", value_parser = known)]
    known: Vec<(PathBuf, String)>,
}

/// An interface's name has no colon.
fn known(text: &str) -> Result<(PathBuf, String), &'static str> {
    let (netns, interface) = text.rsplit_once(':').ok_or("it has no colon")?;
    Ok((netns.into(), interface.into()))
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (sender, lines) = mpsc::sync_channel(0);
    thread::spawn(move || (io::stdin().lines()).try_for_each(|line| sender.send(line)));
    let mut capture = None;
    if !args.known.is_empty() {
        capture = Some(Capture::open(&args.state_dir, &args.known)?);
    }
    let mut next_upkeep = Instant::now() + UPKEEP_INTERVAL;
    loop {
        match lines.recv_timeout(next_upkeep.saturating_duration_since(Instant::now())) {
            Ok(line) => {
                let line = line.context("cannot read standard input")?;
                print(&match apply(&args, &mut capture, &line) {
                    Ok(()) => "applied".to_owned(),
                    Err(error) => format!("error: {error:#}").replace('\n', " "),
                })?;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(ExitCode::SUCCESS),
        }
        if Instant::now() >= next_upkeep {
            if let Some(Err(error)) = capture.as_mut().map(Capture::maintain) {
                tracing::warn!("{error}");
            }
            next_upkeep = Instant::now() + UPKEEP_INTERVAL;
        }
    }
}

fn apply(args: &Args, capture: &mut Option<Capture>, line: &str) -> anyhow::Result<()> {
    let plan: Plan = serde_json::from_str(line).context("cannot read the plan")?;
    let capture = match capture {
        Some(capture) => capture,
        None => {
            let pods = plan.pods.values();
            let known: Vec<_> =
                (pods.map(|pod| (pod.netns.clone(), pod.interface.clone()))).collect();
            capture.insert(Capture::open(&args.state_dir, &known)?)
        }
    };
    let failures: Vec<String> = (capture.apply(&plan)?.iter())
        .map(|(uid, error)| format!("{uid}: {error}"))
        .collect();
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}
