//! Generates the pages of `docs/reference` that follow from the code, and fails when one is stale.
//! `cargo xtask reference` writes them.

mod alerts;
mod commands;
mod metrics;
mod resources;
mod values;

use std::{env, fs, path::PathBuf};

use serde_json::Value;

const NOTICE: &str = "<!-- Written by `cargo xtask reference`. Edit the source, not this file. -->";

fn path(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "..", name].iter().collect()
}

fn read(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap_or_else(|error| panic!("cannot read {name}: {error}"))
}

/// Text on one line, with `<` escaped wherever Markdown would take it for a tag.
fn prose(text: &str) -> String {
    let line = Vec::from_iter(text.split_whitespace()).join(" ");
    let escape = |(index, part): (usize, &str)| match index % 2 {
        0 => part.replace('<', "&lt;").replace('*', "\\*"),
        _ => part.to_owned(),
    };
    Vec::from_iter(line.split('`').enumerate().map(escape)).join("`")
}

/// Help texts have no full stop.
fn sentence(text: &str) -> String {
    let text = prose(text);
    let is_complete = text.is_empty() || text.ends_with('.');
    if is_complete { text } else { text + "." }
}

fn code(text: &str) -> String {
    if text.is_empty() {
        String::new()
    } else {
        format!("`{text}`")
    }
}

fn codes<T: AsRef<str>>(texts: impl IntoIterator<Item = T>) -> String {
    Vec::from_iter(texts.into_iter().map(|text| code(text.as_ref()))).join(", ")
}

/// A value as one would write it in YAML.
fn literal(value: &Value) -> String {
    match value {
        Value::String(text) if !text.is_empty() => text.clone(),
        other => other.to_string(),
    }
}

/// What a JSON schema accepts, in a few words.
fn type_of(schema: &Value) -> String {
    if let Some(choices) = schema["enum"].as_array() {
        let choices = choices.iter().filter(|choice| !choice.is_null());
        return codes(choices.map(literal));
    }
    match (&schema["type"], &schema["minimum"], &schema["maximum"]) {
        (Value::Array(types), ..) => Vec::from_iter(types.iter().map(literal)).join(" or "),
        (Value::Null, ..) => String::new(),
        (_, Value::Number(least), Value::Number(most)) => {
            let whole = |number: &serde_json::Number| number.as_f64().unwrap_or_default();
            format!("{} to {}", whole(least), whole(most))
        }
        (kind, ..) if kind == "array" => match schema["maxItems"].as_u64() {
            Some(most) => format!("list of up to {most}"),
            None => "list".into(),
        },
        (kind, ..) => literal(kind),
    }
}

/// A table without the columns that are empty throughout.
fn table<const N: usize>(head: [&str; N], rows: &[[String; N]]) -> String {
    let is_used = |column: &usize| rows.iter().any(|row| !row[*column].is_empty());
    let columns = Vec::from_iter((0..N).filter(is_used));
    if columns.is_empty() {
        return String::new();
    }
    let line = |cells: [&str; N]| {
        let cell = |column: &usize| cells[*column].replace('|', "\\|");
        let cells = Vec::from_iter(columns.iter().map(cell));
        format!("| {} |\n", cells.join(" | "))
    };
    let mut text = format!("\n{}|{}\n", line(head), "---|".repeat(columns.len()));
    for row in rows {
        text += &line(row.each_ref().map(String::as_str));
    }
    text
}

#[track_caller]
fn assert_current(name: &str, page: &str) {
    let (name, page) = (
        format!("docs/reference/{name}.md"),
        format!("{NOTICE}\n{page}"),
    );
    if env::var_os("OUTFALL_WRITE_REFERENCE").is_some() {
        fs::write(path(&name), &page).expect("write a page");
    }
    let stored = read(&name);
    let (mut has, mut wants) = (stored.lines(), page.lines());
    let pairs = std::iter::from_fn(|| Some((has.next(), wants.next())));
    let mut pairs = pairs.take_while(|pair| *pair != (None, None));
    if let Some((has, wants)) = pairs.find(|(has, wants)| has != wants) {
        panic!(
            "{name} is stale; run `cargo xtask reference`\n   it has {has:?}\nthe code: {wants:?}"
        );
    }
}

#[test]
fn the_page_of_commands_is_current() {
    assert_current("commands", &commands::page());
}

#[test]
fn the_page_of_resources_is_current() {
    assert_current("resources", &resources::page());
}

#[test]
fn the_page_of_values_is_current() {
    assert_current("values", &values::page());
}

#[test]
fn the_page_of_metrics_is_current() {
    assert_current("metrics", &metrics::page());
}

#[test]
fn the_page_of_alerts_is_current() {
    assert_current("alerts", &alerts::page());
}
