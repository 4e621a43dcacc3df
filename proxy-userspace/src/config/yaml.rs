//! From a file's bytes to `Deserialize` structs, within the documented limits.
//!
//! serde-saphyr does the reading. Its errors are written for programmers, so they are put in a
//! user's words here.

use serde::de::DeserializeOwned;
use serde_saphyr::{
    DuplicateKeyPolicy, Error, MessageFormatter, NonFiniteFloatPolicy, Options,
    UserMessageFormatter,
    budget::BudgetBreach,
    granit_parser::{ErrorKind, ScanError},
};

use super::{
    Fault, MAX_BYTES,
    error::excerpt,
    key::{Key, TAGGED},
    outline, tags,
};

const MAX_NESTING: usize = 32;
const MAX_ANCHORS: usize = 65_536;
/// Keys and values, with aliases expanded.
const MAX_VALUES: usize = 1_000_000;
/// Of those keys and values together.
const MAX_TEXT_BYTES: usize = 32_000_000;

/// What a paste from a web page or from code leaves. The parser gives up only a line or two later.
const PASTED: [(&str, &str); 5] = [
    ("\u{a0}", "replace the no-break space with a plain one"),
    ("\u{201c}", "replace the curly quotes with straight ones"),
    ("\u{2018}", "replace the curly quotes with straight ones"),
    ("```", "remove the Markdown fence"),
    (" // ", "begin a comment with `#`"),
];

/// Takes UTF-8, and UTF-16 with a byte order mark.
pub(super) fn decode(bytes: &[u8]) -> Result<String, Fault> {
    if bytes.len() > MAX_BYTES {
        return Err(Fault::new(
            format!("the config is over the limit of {} MiB", MAX_BYTES >> 20),
            "split its Services among several gateways",
        ));
    }
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    for (number, line) in (1..).zip(text.lines()) {
        let resave = "save the file as UTF-8 text";
        let fault = if is_malformed && line.contains(char::REPLACEMENT_CHARACTER) {
            Fault::new(format!("this line is not {}", encoding.name()), resave)
        } else if line.contains('\0') {
            let problem = "this line holds a NUL, as UTF-16 with no byte order mark does";
            Fault::new(problem, resave)
        } else if line.starts_with('%') && !line.starts_with("%YAML ") {
            Fault::new("a `%` directive has no meaning here", "remove it")
        } else {
            continue;
        };
        return Err(fault.on_line(number));
    }
    // A comment may hold any control character, but the parser takes only this one.
    let is_stray = |c: char| c.is_control() && !matches!(c, '\t' | '\n' | '\r');
    let text = text.replace(is_stray, "\u{85}");
    Ok(tags::rewrite(text.trim_start_matches('\u{feff}')))
}

/// Reads the only document. Empty ones, as a stray `---` leaves, do not count.
pub(super) fn read<T: DeserializeOwned + Default>(text: &str) -> Result<Key<T>, Fault> {
    let documents = serde_saphyr::from_str_multiple_with_options(text, options());
    let mut documents: Vec<Key<T>> = documents.map_err(|error| explain(&error, text))?;
    if let Some(second) = documents.get(1) {
        let cure = "remove the `---` above it and merge the two";
        return Err(second.fault("a second YAML document begins here", cure));
    }
    let empty = || Fault::new("the config is empty", "begin it with `version: v1`").on_line(1);
    documents.pop().ok_or_else(empty)
}

/// As [`read`], but spends no time on finding out what is wrong.
pub(super) fn try_read<T: DeserializeOwned + Default>(text: &str) -> Option<Key<T>> {
    let mut documents: Vec<_> =
        serde_saphyr::from_str_multiple_with_options(text, options()).ok()?;
    documents.pop().filter(|_| documents.is_empty())
}

fn options() -> Options {
    serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_NESTING,
            max_anchors: MAX_ANCHORS,
            max_nodes: MAX_VALUES,
            max_total_scalar_bytes: MAX_TEXT_BYTES,
            max_recorded_anchor_events: 2 * MAX_VALUES,
            // The limits above bound these.
            max_events: usize::MAX,
            max_aliases: usize::MAX,
            max_merge_keys: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: usize::MAX },
        // A newer version's keys may hold anything. serde refuses a duplicate among those it reads.
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        emit_comments: false,
        with_snippet: false,
    }
}

fn explain(error: &Error, text: &str) -> Fault {
    // Broken syntax can make the lines above it look like a value of the wrong type.
    if let Err(error) = outline::walk(text, |_| {}) {
        return syntax(&error, text);
    }
    let mut cause = error;
    while let Error::AliasError { error, .. } = cause {
        cause = error;
    }
    let location = (cause.location()).or(error.locations().map(|both| both.defined_location));
    let wanted_mapping = matches!(
        cause,
        Error::Unexpected {
            expected: "mapping start",
            ..
        }
    );
    let node = outline::find(text, location, wanted_mapping);
    let plain = "write a plain value, list or mapping";
    let fault = match cause {
        Error::SerdeUnknownField { field, .. } if field == tags::MERGE_KEY => {
            Fault::new("`<<` merges only mappings", "give it an alias of one")
        }
        Error::SerdeUnknownField {
            field, expected, ..
        } => Fault::new("unknown key", suggest(field, expected)),
        Error::Message { msg, .. } if msg.starts_with("duplicate field") => {
            let key = outline::join(&node.path, msg.split('`').nth(1).unwrap_or_default());
            return duplicate(&key, text);
        }
        Error::Unexpected { expected, .. } => {
            let cure = match *expected {
                "mapping start" => "write `key: value` pairs",
                "sequence start" => "write a list: `[a, b]`, or each item on a line after `- `",
                _ => "write a single value, quoted if it has brackets or braces",
            };
            Fault::new(format!("found {}", node.found), cure)
        }
        Error::SerdeInvalidType { expected, .. } => {
            Fault::new(format!("found {}", node.found), format!("write {expected}"))
        }
        Error::TaggedScalarCannotDeserializeIntoString { .. } => Fault::new(TAGGED, plain),
        Error::RecursiveReferencesRequireWeakTypes { .. } => {
            Fault::new("an alias stands inside its own anchor", plain)
        }
        Error::Budget { breach, .. } => over_limit(breach),
        other => Fault::new(excerpt(&UserMessageFormatter.format_message(other)), plain),
    };
    fault.on_line(node.line).under(&node.path)
}

fn syntax(error: &ScanError, text: &str) -> Fault {
    let stopped = error.marker().line() as u32;
    if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) {
        return too_deep().on_line(stopped);
    }
    let hint = |(number, line): (u32, &str)| {
        let code = format!(" {}", line.split('#').next()?);
        let (_, cure) = PASTED.iter().find(|(mark, _)| code.contains(mark))?;
        Some((number, *cure))
    };
    let lines = (1..=stopped).zip(text.lines());
    let mut nearby = lines.skip_while(|(number, _)| number + 3 <= stopped);
    let usual = "check the indentation, quotes, commas and brackets here and above";
    let (line, cure) = nearby.find_map(hint).unwrap_or((stopped, usual));
    Fault::new(format!("not valid YAML or JSON ({})", error.info()), cure).on_line(line)
}

fn duplicate(key: &str, text: &str) -> Fault {
    let (problem, line) = match outline::lines_of(text, key)[..] {
        [first, second, ..] => (
            format!("duplicate key, first given on line {first}"),
            second,
        ),
        _ => ("duplicate key".to_owned(), 1),
    };
    let fault = Fault::new(problem, "keep one of the two");
    fault.on_line(line).under(key)
}

fn over_limit(breach: &BudgetBreach) -> Fault {
    match breach {
        BudgetBreach::Depth { .. } => too_deep(),
        BudgetBreach::Anchors { .. } => Fault::new(
            format!("the config is over the limit of {MAX_ANCHORS} anchors"),
            "remove those that no alias uses",
        ),
        BudgetBreach::Documents { .. } => Fault::new(
            "there are too many YAML documents",
            "remove the `---` lines",
        ),
        _ => Fault::new(
            format!(
                "with aliases expanded, the config is over the limit of {MAX_VALUES} values or \
                 {MAX_TEXT_BYTES} bytes"
            ),
            "use fewer aliases or shorter lists",
        ),
    }
}

fn too_deep() -> Fault {
    Fault::new(
        format!("the nesting is deeper than the limit of {MAX_NESTING}"),
        "flatten it, or close the brackets that were left open",
    )
}

fn suggest(key: &str, known: &[&str]) -> String {
    let fold = |text: &str| -> String {
        let letters = text.chars().take(64).filter(|c| c.is_alphanumeric());
        letters.flat_map(char::to_lowercase).collect()
    };
    let likeness = |known: &str| strsim::jaro_winkler(&fold(key), &fold(known));
    let nearest = (known.iter()).max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match nearest {
        _ if key.starts_with(char::is_whitespace) => {
            "indent with plain spaces, not no-break spaces".to_owned()
        }
        _ if key.contains(':') => "put a space after the colon".to_owned(),
        Some(nearest) if likeness(nearest) > 0.8 => format!("did you mean `{nearest}`?"),
        _ => format!(
            "check its indentation: the keys here are {}",
            known.join(", ")
        ),
    }
}
