//! From the bytes that an editor saved to text that the YAML parser takes.

use std::borrow::Cow;

use super::{Fault, MAX_BYTES};

/// Takes UTF-8 and UTF-16 of either byte order, with or without a byte order mark.
pub(super) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Fault> {
    if bytes.len() > MAX_BYTES {
        return Err(Fault::new(
            format!("the config is over the limit of {} MiB", MAX_BYTES >> 20),
            "split its Services among several gateways",
        ));
    }
    let text =
        match bytes {
            [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => Cow::Owned(utf16(bytes, u16::from_le_bytes)?),
            [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => Cow::Owned(utf16(bytes, u16::from_be_bytes)?),
            _ => Cow::Borrowed(str::from_utf8(bytes).map_err(|error| {
                not_text("this line is not UTF-8", &bytes[..error.valid_up_to()])
            })?),
        };
    // The parser takes a NUL for the end of the file, and would drop what follows in silence.
    if let Some(at) = text.find('\0') {
        return Err(not_text("this line holds a NUL", &text.as_bytes()[..at]));
    }
    let body = text.trim_start_matches('\u{feff}');
    Ok(if body.trim_start().starts_with('{') {
        Cow::Owned(json_as_yaml(body))
    } else if body.len() < text.len() {
        Cow::Owned(body.to_owned())
    } else {
        text
    })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, Fault> {
    let (pairs, rest) = bytes.as_chunks();
    let mut text = String::with_capacity(pairs.len());
    for c in char::decode_utf16(pairs.iter().copied().map(unit)) {
        text.push(c.map_err(|_| not_text("this line is not UTF-16", text.as_bytes()))?);
    }
    if rest.is_empty() {
        Ok(text)
    } else {
        Err(not_text("the UTF-16 text is cut short", text.as_bytes()))
    }
}

fn not_text(problem: &str, before: &[u8]) -> Fault {
    let breaks = before.iter().filter(|&&byte| byte == b'\n').count();
    Fault::new(problem, "save the file as UTF-8 text").on_line(breaks as u32 + 1)
}

/// JSON is YAML, but for its escaped surrogate pairs. No line changes its number.
fn json_as_yaml(mut json: &str) -> String {
    // After a document marker the root cannot be a key, so the parser streams it instead of
    // holding all its tokens until it has seen what follows.
    let mut yaml = String::from("--- ");
    while let Some(at) = json.find('\\') {
        yaml.push_str(&json[..at]);
        json = &json[at..];
        if let Some(c) = surrogate_pair(json) {
            yaml.push(c);
            json = &json[12..];
        } else {
            let escape = if json.starts_with(r"\\") { 2 } else { 1 };
            yaml.push_str(&json[..escape]);
            json = &json[escape..];
        }
    }
    yaml + json
}

fn surrogate_pair(text: &str) -> Option<char> {
    let unit = |at| u16::from_str_radix(text.get(at..at + 6)?.strip_prefix(r"\u")?, 16).ok();
    let c = char::decode_utf16([unit(0)?, unit(6)?]).next()?.ok()?;
    (c.len_utf16() == 2).then_some(c)
}
