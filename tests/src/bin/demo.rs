//! Rolls two proxies under load: once with a drain, once with a fixed sleep. Then shows a
//! connection that outlives its proxy.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};
use outfall_tests::{
    Signal, Stats,
    floating::{Crowd, End, Group, Roles},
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
    let results = [compare_rolls(), outlive_a_proxy()];
    ExitCode::from(u8::from(results.contains(&false)))
}

/// True if the drain lost nothing, and the sleep did.
fn compare_rolls() -> bool {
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
        return true;
    }
    false
}

/// True if one connection went through a drain and a crash, from one address.
fn outlive_a_proxy() -> bool {
    println!("\nThree proxies share a floating address, and a client keeps one connection open:");
    let start = Instant::now();
    let say = |line: String| println!("{:>6.1}s  {line}", start.elapsed().as_secs_f64());
    let mut group = Group::new(3);
    group.interval = Group::DEFAULT_INTERVAL;
    let Roles { owner, .. } = group.start_all(group.config());
    let (front, name) = (group.front(), |member: usize| group.members[member].name());
    let connection = Crowd {
        busy: 1,
        idle: 0,
        udp: 0,
        pause: Duration::ZERO,
        ..Crowd::to([front])
    };
    let connection = connection.start(&group.lab.client);
    say(format!(
        "the connection to {front} goes through {}",
        name(owner)
    ));

    group.members[owner].signal(Signal::SIGTERM);
    group.members[owner].wait_for_exit();
    group.lab.cut(&group.members[owner]);
    say(format!("{} has drained, and is gone", name(owner)));
    let Roles { owner, .. } = group.replicated();
    connection.await_answers();
    say(format!("the connection goes through {}", name(owner)));

    group.lab.cut(&group.members[owner]);
    group.members[owner].kill();
    say(format!("{} loses power", name(owner)));
    let owner = group.successor_of(owner);
    connection.await_answers();
    say(format!("the connection goes through {}", name(owner)));

    let (fate, sources) = (&connection.stop().0[0], group.server.sources());
    if fate.end != End::Completed || sources != [front.ip()].into() {
        println!(
            "\nFAILED: it ended as {:?}, and the target saw {sources:?}.",
            fate.end
        );
        return false;
    }
    println!(
        "\nThe connection outlived two proxies. All {} answers were right, the slowest took {:.0?},\n\
         and the target saw only {}.",
        fate.exchanges,
        fate.longest_stall,
        front.ip()
    );
    true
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
