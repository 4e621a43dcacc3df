//! What is wrong with a config, where, and what to do about it.

use std::fmt;

use serde_saphyr::Location;

use super::outline;

/// Why a config was refused. It prints as one line: `FILE:LINE: KEY: PROBLEM; CURE`.
///
/// The text may quote values from the file, targets among them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    origin: Box<str>,
    fault: Box<Fault>,
}

impl Error {
    /// Counted from 1. `None` when the trouble is with the file as a whole.
    pub fn line(&self) -> Option<u32> {
        self.fault.line
    }

    /// A path such as `services[0].ports[1].listenPort`. Empty at the root.
    pub fn key(&self) -> &str {
        &self.fault.key
    }

    /// `KEY: PROBLEM; CURE`, for a config that was made from something else.
    pub fn placeless(&self) -> String {
        format!(
            "{}: {}; {}",
            self.key(),
            self.fault.problem,
            self.fault.cure
        )
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.origin)?;
        if let Some(line) = self.line() {
            write!(f, ":{line}")?;
        }
        if !self.key().is_empty() {
            write!(f, ": {}", self.key())?;
        }
        write!(f, ": {}; {}", self.fault.problem, self.fault.cure)
    }
}

impl std::error::Error for Error {}

/// An [`Error`] on its way up. Each layer adds the part of the place that it knows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Fault {
    /// Until [`Self::locate`] has made a line and a key of it.
    location: Option<Box<Location>>,
    is_about_list: bool,
    line: Option<u32>,
    key: String,
    problem: String,
    cure: String,
}

impl Fault {
    pub fn new(problem: impl Into<String>, cure: impl Into<String>) -> Self {
        Self {
            location: None,
            is_about_list: false,
            line: None,
            key: String::new(),
            problem: problem.into(),
            cure: cure.into(),
        }
    }

    pub fn at(mut self, location: Option<Location>) -> Self {
        self.location = location.map(Box::new);
        self
    }

    pub fn about_list(mut self) -> Self {
        self.is_about_list = true;
        self
    }

    pub fn locate(mut self, text: &str) -> Self {
        if let Some(location) = self.location.take() {
            let node = outline::find(text, Some(*location), self.is_about_list);
            (self.line, self.key) = (Some(node.line), outline::join(&node.path, &self.key));
        }
        self
    }

    pub fn on_line(mut self, line: u32) -> Self {
        self.line = Some(line);
        self
    }

    pub fn under(mut self, key: &str) -> Self {
        key.clone_into(&mut self.key);
        self
    }

    pub fn in_file(self, origin: &str) -> Error {
        Error {
            origin: origin.into(),
            fault: self.into(),
        }
    }
}

/// A user's text made fit for a log line: short, with invisible characters spelled out.
pub(super) fn excerpt(text: &str) -> String {
    const MOST: usize = 64;
    let mut shown = String::new();
    for c in text.chars().take(MOST) {
        match c {
            '"' | '\'' | '\\' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    if text.chars().nth(MOST).is_some() {
        shown.push_str("...");
    }
    shown
}

/// An [`excerpt`] in quotes.
pub(super) fn quoted(text: &str) -> String {
    format!("\"{}\"", excerpt(text))
}
