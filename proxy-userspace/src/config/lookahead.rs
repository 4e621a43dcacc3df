//! Bounds the YAML parser's memory.
//!
//! Where a bracketed collection might turn out to be a key, the parser queues all its tokens, at
//! some 100 bytes each, before it reports the first. A few MiB of commas would take 400 MB before
//! any other limit could act. So the parser is fed through a meter that estimates the queue, and
//! ends the input once that is longer than any valid Service could make it.

use std::cell::Cell;

use super::Fault;

/// One Service with every port there may be, as indented JSON, comes to 410,000.
const MAX_TOKENS: u32 = 450_000;

/// More characters than the parser's input buffer holds.
const BUFFERED: u32 = 32;

#[derive(Default)]
pub(super) struct Lookahead {
    tokens: Cell<u32>,
    /// Characters since the last opening bracket, if one may be waiting in the queue.
    since_bracket: Cell<Option<u32>>,
}

impl Lookahead {
    pub fn meter(&self, text: &str) -> impl Iterator<Item = char> {
        text.chars().take_while(|&c| {
            self.since_bracket.set(match c {
                '[' | '{' => Some(0),
                _ => self.since_bracket.get().map(|count| count + 1),
            });
            if self.since_bracket.get().is_some() {
                self.tokens.set(self.tokens.get() + tokens_behind(c));
            }
            !self.exceeded()
        })
    }

    pub fn exceeded(&self) -> bool {
        self.tokens.get() > MAX_TOKENS
    }

    /// The parser has reported an event, so its queue is moving.
    pub fn reset(&self) {
        self.tokens.set(0);
        let waiting = self.since_bracket.get().filter(|&count| count <= BUFFERED);
        self.since_bracket.set(waiting);
    }
}

/// How many tokens a character can stand for, with the scalar that it ends.
fn tokens_behind(c: char) -> u32 {
    match c {
        ':' | '?' => 4,
        ',' => 2,
        '[' | ']' | '{' | '}' | '&' | '*' | '!' | '\n' | '\r' => 1,
        _ => 0,
    }
}

/// The parser keeps each word of a directive and copies a `%TAG` prefix at each use, both with no
/// bound. A config needs neither.
pub(super) fn refuse_directives(text: &str) -> Result<(), Fault> {
    let is_directive = |line: &str| line.starts_with('%') && !line.starts_with("%YAML ");
    let mut lines = (1..).zip(text.lines());
    match lines.find(|(_, line)| line.split('\r').any(is_directive)) {
        None => Ok(()),
        Some((number, _)) => {
            Err(Fault::new("a `%` directive has no meaning here", "remove it").on_line(number))
        }
    }
}
