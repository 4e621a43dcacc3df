//! Standard output: text, JSON, tables and quantities.

use std::{
    io::{self, ErrorKind, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::Context;
use serde::Serialize;

/// Prints a text and a line break, and says whether anyone still reads.
///
/// A reader that has gone, as `head` does, is no error: the exit status stays that of the work.
pub fn print(text: &str) -> anyhow::Result<bool> {
    match writeln!(io::stdout().lock(), "{text}") {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(error).context("cannot write to standard output"),
    }
}

/// Ends for bad usage or a bad config.
pub fn refuse(mistake: &str) -> ExitCode {
    super::log::error(mistake);
    ExitCode::from(2)
}

/// Prints a value as JSON, or as `text` puts it.
pub fn print_as<T: Serialize>(
    json: bool,
    value: &T,
    text: impl FnOnce(&T) -> String,
) -> anyhow::Result<bool> {
    print(&if json {
        serde_json::to_string_pretty(value)?
    } else {
        text(value)
    })
}

/// Columns as wide as their widest cell.
pub fn table<const N: usize>(
    head: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = [head.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// "a, b", or "-" for nothing.
pub fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() {
        "-".to_owned()
    } else {
        items.join(", ")
    }
}

/// "1 port", "2 ports".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// "999 B", "1.5 MB".
pub fn bytes(bytes: u64) -> String {
    let mut scaled = bytes as f64;
    let mut text = format!("{bytes} B");
    for unit in ["kB", "MB", "GB", "TB", "PB"] {
        if scaled >= 999.95 {
            scaled /= 1000.0;
            text = format!("{scaled:.1} {unit}");
        }
    }
    text
}

/// "0.4s", "3h5m": the two largest units.
pub fn seconds(seconds: f64) -> String {
    if seconds < 10.0 {
        return format!("{seconds:.1}s");
    }
    let whole = humantime::format_duration(Duration::from_secs(seconds as u64)).to_string();
    whole.split(' ').take(2).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_short() {
        assert_eq!(
            [999, 1500, 999_999].map(bytes),
            ["999 B", "1.5 kB", "1.0 MB"]
        );
        assert_eq!([0.42, 59.9, 11_109.0].map(seconds), ["0.4s", "59s", "3h5m"]);
    }
}
