//! Finds the likely cause of a syntax error. The parser says only where it gave up.

use saphyr_parser::ScanError;

use super::Fault;

/// How far above that line the cause is looked for.
const NEARBY_LINES: usize = 3;

pub(super) fn explain(error: &ScanError, text: &str) -> Fault {
    let stopped = error.marker().line();
    let (line, cure) = (1..=stopped)
        .zip(text.lines())
        .skip(stopped.saturating_sub(NEARBY_LINES))
        .find_map(|(number, line)| Some((number, cure(line)?)))
        .unwrap_or((
            stopped,
            "check the indentation, quotes, commas and brackets here and above",
        ));
    Fault::new(format!("not valid YAML or JSON ({})", error.info()), cure).on_line(line as u32)
}

fn cure(line: &str) -> Option<&'static str> {
    let code = line.split('#').next()?;
    let content = code.trim_start_matches(' ').trim_start_matches("--- ");
    if content.trim().is_empty() {
        None
    } else if code.contains(|c: char| c.is_whitespace() && !c.is_ascii()) {
        Some("replace the no-break space on this line with a plain one")
    } else if code.contains(['\u{201c}', '\u{201d}', '\u{2018}', '\u{2019}']) {
        Some("replace the curly quotes with straight ones")
    } else if content.starts_with("```") {
        Some("remove the Markdown fence")
    } else if ["//", "/*"]
        .iter()
        .any(|mark| content.trim_start().starts_with(mark))
    {
        Some("begin a comment with `#`")
    } else if content.starts_with('\t') && !content.trim_start().starts_with(['"', '{', '}', ']']) {
        Some("indent with spaces, not tabs")
    } else {
        None
    }
}
