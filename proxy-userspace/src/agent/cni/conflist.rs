//! Edits to another plugin's conflist. They are made in its text, so that to take the entry out
//! again gives back the very same bytes, and needs no backup that could go stale.

use serde_json::{Map, Value, json};

use super::{
    Entry, NAME, VERSIONS,
    spans::{self, Span},
};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("it is no JSON object: {0}")]
    Syntax(String),
    #[error("it names no plugin")]
    Empty,
    #[error("its cniVersion is {0:?}, and a chain needs one from 0.3.0 to 1.1.0")]
    Version(String),
}

fn parse(text: &str) -> Result<Map<String, Value>, Unfit> {
    serde_json::from_str(text).map_err(|cause| Unfit::Syntax(cause.to_string()))
}

fn plugins(text: &str) -> Vec<Span> {
    let list = spans::member(text, "plugins").filter(|list| text[list.start..].starts_with('['));
    list.map_or_else(Vec::new, |list| spans::children(text, list.start))
}

fn is_ours(plugin: &str) -> bool {
    serde_json::from_str::<Value>(plugin).is_ok_and(|plugin| plugin["type"] == NAME)
}

/// A runtime may pick the newest version that the list names. If the plugin refused that, no Pod
/// would start.
fn check_version(list: &Map<String, Value>) -> Result<(), Unfit> {
    let others = list.get("cniVersions").and_then(Value::as_array);
    let named = others.into_iter().flatten().chain(list.get("cniVersion"));
    match named.filter_map(Value::as_str).max().unwrap_or_default() {
        newest if VERSIONS.contains(&newest) => Ok(()),
        newest => Err(Unfit::Version(newest.into())),
    }
}

/// With the entry at the end. One that is there already stays where it is, so that two plugins
/// which both append do not fight.
pub fn with_entry(text: &str, entry: &Entry) -> Result<String, Unfit> {
    let list = parse(text)?;
    let listed = list.get("plugins").and_then(Value::as_array);
    let ours = (listed.into_iter().flatten()).filter(|plugin| plugin["type"] == NAME);
    let entry = serde_json::to_value(entry).map_err(|cause| Unfit::Syntax(cause.to_string()))?;
    let mut rest = without_entry(text)?;
    let last = plugins(&rest).pop().ok_or(Unfit::Empty)?;
    check_version(&list)?;
    if ours.eq([&entry]) {
        return Ok(text.into());
    }
    let before = &rest[..last.start];
    let addition = format!(",{}{entry}", &before[before.trim_end().len()..]);
    rest.insert_str(last.end, &addition);
    Ok(rest)
}

pub fn without_entry(text: &str) -> Result<String, Unfit> {
    parse(text)?;
    let mut text = text.to_owned();
    loop {
        let plugins = plugins(&text);
        let cut = match plugins
            .iter()
            .rposition(|span| is_ours(&text[span.clone()]))
        {
            None => return Ok(text),
            Some(0) => plugins[0].start..plugins.get(1).map_or(plugins[0].end, |next| next.start),
            Some(index) => plugins[index - 1].end..plugins[index].end,
        };
        text.replace_range(cut, "");
    }
}

/// The list that a runtime makes of a single plugin's config.
pub fn of_single(text: &str) -> Result<String, Unfit> {
    let config = parse(text)?;
    config.get("type").ok_or(Unfit::Empty)?;
    let [version, name] = ["cniVersion", "name"].map(|key| json!(config.get(key)));
    let plugin = text.trim();
    Ok(format!(
        "{{\"cniVersion\": {version}, \"name\": {name}, \"plugins\": [\n{plugin}\n]}}\n"
    ))
}

/// Whether `text` says what `base` says, but for plugins that others have appended.
pub fn extends(text: &str, base: &str) -> bool {
    let (Ok(mut list), Ok(mut base)) = (parse(text), parse(base)) else {
        return false;
    };
    match (list.remove("plugins"), base.remove("plugins")) {
        (Some(Value::Array(all)), Some(Value::Array(first))) => {
            list == base && all.starts_with(&first)
        }
        _ => false,
    }
}
