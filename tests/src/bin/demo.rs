//! Rolls two proxies under load: once with a drain, once with a fixed sleep.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use outfall_tests::{
    Stats,
    roll::{Event, Hook, Roll, Rolled, Wait},
};

const SLEEP: Duration = Duration::from_secs(5);

const ROLL: Roll = Roll {
    hook: Hook::Drain,
    // The sleep outlasts the first delay and not the second.
    lags: [Duration::from_secs(3), Duration::from_secs(7)],
    connections: 10_000,
    per_second: 600,
    long_for: Duration::from_secs(6),
};

fn main() -> ExitCode {
    println!(
        "Two proxies are replaced, one at a time, behind a balancer that updates late.\n\
         Clients open up to {} short connections a second, beside long ones of up to {:?}.",
        ROLL.per_second, ROLL.long_for
    );
    let sleep = format!("sleep {SLEEP:?}");
    let drained = show("outfall drain", ROLL);
    let slept = show(
        &sleep,
        Roll {
            hook: Hook::Sleep(SLEEP),
            ..ROLL
        },
    );

    let rows = [("outfall drain", &drained.stats), (&sleep, &slept.stats)];
    println!(
        "\n{:<16}{:>9}{:>8}{:>11}{:>7}",
        "preStop hook", "opened", "(long)", "completed", "lost"
    );
    for (
        hook,
        Stats {
            opened,
            long,
            completed,
            lost,
            ..
        },
    ) in rows
    {
        println!("{hook:<16}{opened:>9}{long:>8}{completed:>11}{lost:>7}");
    }
    println!();
    for (hook, stats) in rows {
        for (cause, count) in &stats.causes {
            println!("Lost with {hook}: {count} {cause}");
        }
    }

    if drained.stats.lost > 0 || drained.outcomes != ["safe"; 2] {
        println!("FAILED: the drains must end safe and lose nothing.");
    } else if slept.stats.lost == 0 {
        println!("FAILED: the sleep lost nothing either, so this run shows nothing.");
    } else {
        println!("The drain lost no connection.");
        return ExitCode::SUCCESS;
    }
    ExitCode::FAILURE
}

/// Runs a roll. Steps and changes of what a drain waits for are lines that stay; on a terminal
/// the present state is redrawn below them.
fn show(hook: &str, roll: Roll) -> Rolled {
    println!("\nWith `{hook}` as the preStop hook:");
    let style = ProgressStyle::with_template("  {spinner} {prefix}\n    {wide_msg}");
    let live = ProgressBar::new_spinner().with_style(style.expect("a valid template"));
    let start = Instant::now();
    let say =
        |line: &str| live.suspend(|| println!("{:>6.1}s  {line}", start.elapsed().as_secs_f64()));
    let mut last_reasons = Vec::new();
    let rolled = roll.run(|event| match event {
        Event::Step(step) => say(&step),
        Event::Progress { stats, waiting } => {
            let Stats {
                opened,
                completed,
                lost,
                ..
            } = stats;
            live.set_prefix(format!(
                "{opened} opened, {completed} completed, {lost} lost"
            ));
            live.set_message(describe(waiting));
            live.tick();
            let reasons: Vec<_> = waiting.iter().map(|wait| wait.reason.clone()).collect();
            if reasons != last_reasons && !reasons.is_empty() {
                say(&format!("  waits for {}", describe(waiting)));
            }
            last_reasons = reasons;
        }
    });
    live.finish_and_clear();
    rolled
}

fn describe(waiting: &[Wait]) -> String {
    let parts = waiting
        .iter()
        .map(|Wait { reason, detail }| format!("{reason} ({detail})"));
    parts.collect::<Vec<_>>().join(", ")
}
