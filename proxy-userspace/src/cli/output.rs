//! Standard output.

use std::io::{self, ErrorKind, Write};

use anyhow::Context;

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

/// "1 port", "2 ports".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
