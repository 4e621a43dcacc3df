//! Finds the `KEY` of an error, such as `services[0].ports[1].listenPort`.
//!
//! serde-saphyr tells only where in the text a value is. So after an error the text is parsed once
//! more, keeping track of the keys that lead to each value.

use serde_saphyr::{
    Location,
    granit_parser::{self, Event, Parser, ScanError, Span},
};

use super::error::{excerpt, quoted};

/// A key, a value or a list's item. A value has the path and the line of its key.
pub(super) struct Visit<'a> {
    path: &'a str,
    line: u32,
    is_key: bool,
    span: Span,
    event: &'a Event<'a>,
}

pub(super) struct Node {
    pub path: String,
    pub line: u32,
    /// What is written there, as in "a list".
    pub found: String,
}

/// The node at `location`, or else the root. A list that is not indented has the location of its
/// first mapping, and `prefer_list` chooses between the two.
pub(super) fn find(text: &str, location: Option<Location>, prefer_list: bool) -> Node {
    let mut wanted = location.map(|location| (location.span().offset(), location.span().len()));
    let mut node = Node {
        path: String::new(),
        line: location.map_or(1, |location| location.line().max(1) as u32),
        found: "no value".to_owned(),
    };
    // The text has been parsed before.
    let _ = walk(text, |visit| {
        if wanted == Some((visit.span.start.index() as u64, visit.span.len() as u64)) {
            wanted.take_if(|_| prefer_list);
            (node.path, node.line) = (visit.path.to_owned(), visit.line);
            node.found = match visit.event {
                Event::Scalar(value, ..) => quoted(value),
                Event::SequenceStart(..) => "a list".to_owned(),
                _ => "a mapping".to_owned(),
            };
        }
    });
    node
}

/// The lines on which the key with this path is written.
pub(super) fn lines_of(text: &str, path: &str) -> Vec<u32> {
    let mut lines = Vec::new();
    let _ = walk(text, |visit| {
        lines.extend((visit.is_key && visit.path == path).then_some(visit.line));
    });
    lines
}

pub(super) fn join(path: &str, key: &str) -> String {
    let dot = if path.is_empty() || key.is_empty() {
        ""
    } else {
        "."
    };
    [path, dot, key].concat()
}

pub(super) fn walk(text: &str, mut visit: impl FnMut(Visit<'_>)) -> Result<(), ScanError> {
    struct Collection {
        path: String,
        is_mapping: bool,
        /// Items so far, or keys and values.
        children: usize,
    }
    let options = granit_parser::options! { emit_comments: false };
    let (mut open, mut path, mut line) = (Vec::<Collection>::new(), String::new(), 1);
    for event in Parser::new_from_str_with_options(text, options) {
        let (event, span) = event?;
        if matches!(event, Event::SequenceEnd | Event::MappingEnd) {
            open.pop();
        }
        if !event.is_node() {
            continue;
        }
        let (start, mut is_key) = (span.start.line() as u32, false);
        if let Some(parent) = open.last_mut() {
            is_key = parent.is_mapping && parent.children % 2 == 0;
            if is_key {
                let key = event.scalar().map_or("", |(key, _)| key);
                (path, line) = (join(&parent.path, &excerpt(key)), start);
            } else if !parent.is_mapping {
                (path, line) = (format!("{}[{}]", parent.path, parent.children), start);
            }
            parent.children += 1;
        } else {
            (path, line) = (String::new(), start);
        }
        visit(Visit {
            path: &path,
            line,
            is_key,
            span,
            event: &event,
        });
        if matches!(event, Event::SequenceStart(..) | Event::MappingStart(..)) {
            open.push(Collection {
                path: path.clone(),
                is_mapping: matches!(event, Event::MappingStart(..)),
                children: 0,
            });
        }
    }
    Ok(())
}
