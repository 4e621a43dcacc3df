//! Where the values of a JSON text lie, so that one can be changed and every other byte kept.

use std::ops::Range;

use serde::de::IgnoredAny;

pub type Span = Range<usize>;

/// The values in the array or object that begins at `start`. An object's keys count as values.
/// The text must be valid JSON.
pub fn children(text: &str, start: usize) -> Vec<Span> {
    let next = |from: usize| {
        let rest = text.get(from..)?;
        let rest = rest.trim_start_matches([' ', '\t', '\r', '\n', ',', ':']);
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
        values.next()?.ok()?;
        let start = text.len() - rest.len();
        Some(start..start + values.byte_offset())
    };
    std::iter::successors(next(start + 1), |last| next(last.end)).collect()
}

/// The value of a key of the outermost object. Of two, the last counts, as it does for a runtime.
pub fn member(text: &str, key: &str) -> Option<Span> {
    let is_key = |span: &Span| {
        serde_json::from_str::<String>(&text[span.clone()]).is_ok_and(|name| name == key)
    };
    let children = children(text, text.find('{')?);
    let (pairs, _) = children.as_chunks();
    let [_, value] = pairs.iter().rfind(|[name, _]| is_key(name))?;
    Some(value.clone())
}
