//! Every command and flag, from what `--help` shows.

use clap::{Arg, Command, CommandFactory};

use super::{code, codes, prose, sentence, table};
use crate::cli::Cli;

const INTRODUCTION: &str = "# Commands

This page lists what `outfall COMMAND --help` shows. The exit status is 0 when a command is done, 1 when it
has failed or timed out, and 2 for bad usage or a bad config. [The proxy process](proxy.md) says how the
commands find a running proxy, and [Waiting](wait.md) what each wait checks.
";

pub fn page() -> String {
    let mut root = Cli::command();
    root.build();
    let everywhere = Vec::from_iter(root.get_arguments().filter(|flag| flag.is_global_set()));
    let summary = |command: &Command| {
        let name = command.get_name();
        [format!("[`{name}`](#outfall-{name})"), about(command)]
    };
    let mut page = INTRODUCTION.to_owned();
    page += &table(
        ["command", "what it does"],
        &Vec::from_iter(subcommands(&root).map(summary)),
    );
    if !everywhere.is_empty() {
        page += "\nEvery command takes these flags.\n";
        page += &flags(everywhere.iter().copied());
    }
    for command in subcommands(&root) {
        page += &section(command, "outfall", &everywhere);
    }
    page
}

fn subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    let all = command.get_subcommands();
    all.filter(|command| !command.is_hide_set() && command.get_name() != "help")
}

fn about(command: &Command) -> String {
    sentence(&command.get_about().unwrap_or_default().to_string())
}

/// A command and those under it. It leaves out the flags that it inherits.
fn section(command: &Command, parent: &str, inherited: &[&Arg]) -> String {
    let name = format!("{parent} {}", command.get_name());
    let usage = command.clone().render_usage().to_string();
    let usage = usage.trim_start_matches("Usage:").lines().map(str::trim);
    let usage = Vec::from_iter(usage).join("\n");
    let mut text = format!(
        "\n## {name}\n\n{}\n\n```text\n{usage}\n```\n",
        about(command)
    );
    let is_own = |flag: &&Arg| {
        inherited
            .iter()
            .all(|other| other.get_id() != flag.get_id())
    };
    text += &flags(command.get_arguments().filter(is_own));
    let global = Vec::from_iter(command.get_arguments().filter(|flag| flag.is_global_set()));
    for inner in subcommands(command) {
        text += &section(inner, &name, &global);
    }
    text
}

fn flags<'a>(all: impl Iterator<Item = &'a Arg>) -> String {
    let shown = all.filter(|flag| !flag.is_hide_set() && flag.get_id() != "help");
    table(
        ["flag", "variable", "default", "meaning"],
        &Vec::from_iter(shown.map(row)),
    )
}

fn row(flag: &Arg) -> [String; 4] {
    let help = flag.get_help().unwrap_or_default().to_string();
    // A default that clap does not know ends the help text.
    let (help, described) = help.split_once("[default: ").unwrap_or((&help, ""));
    let mut default = prose(described.strip_suffix(']').unwrap_or(described));
    let mut meaning = sentence(help);
    if flag.get_action().takes_values() {
        let values = flag.get_default_values().iter();
        default += &codes(values.map(|value| value.to_string_lossy()));
        let choices = flag.get_possible_values();
        if !choices.is_empty() {
            let names = choices.iter().map(|choice| choice.get_name());
            meaning += &format!(" It is one of {}.", codes(names));
        }
    }
    let short = flag.get_short().map(|letter| format!("-{letter}"));
    let variable = flag.get_env().unwrap_or_default().to_string_lossy();
    [
        codes(short.into_iter().chain([flag.to_string()])),
        code(&variable),
        default,
        meaning,
    ]
}
