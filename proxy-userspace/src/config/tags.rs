//! serde-saphyr acts on tags and merges wherever they stand. It gives no text for `!!int 80`, does
//! not merge a `"<<"` in quotes, as JSON must write it, and refuses an odd tag or merge even under
//! a newer version's key, which this release should pass over.
//!
//! It has no options for these, so the text is given the tags that make it read as documented.
//! Every line keeps its number.

use std::{collections::HashSet, ops::Range};

use serde_saphyr::granit_parser::{self, Event, Parser, Span};

pub(super) const MERGE_KEY: &str = "<<";

// With a space, since one may be put in front of a value that had none.
const TEXT: &str = "!!str ";
const MERGE: &str = "!!merge ";

/// A tag, and the bytes whose place it takes.
type Edit = (Range<usize>, &'static str);

/// A list or mapping whose end has not come yet.
struct Collection {
    anchor: usize,
    is_mapping: bool,
    /// Items so far, or keys and values.
    children: usize,
    /// Whether it is a mapping, or a list of them.
    can_be_merged: bool,
    /// The edit of a `<<` whose value comes next.
    merge_edit: Option<usize>,
}

pub(super) fn rewrite(text: &str) -> String {
    // Some writers of JSON escape each `<`.
    if !text.contains(['!', '<', '\\']) {
        return text.to_owned();
    }
    let (mut rewritten, mut copied) = (String::new(), 0);
    for (range, tag) in edits(text) {
        if let Some(unchanged) = text.get(copied..range.start) {
            rewritten.extend([unchanged, tag]);
            copied = range.end;
        }
    }
    rewritten + &text[copied..]
}

/// In the order of the text. They end where its syntax breaks, which the reader will report.
fn edits(text: &str) -> Vec<Edit> {
    let (mut edits, mut open) = (Vec::new(), Vec::<Collection>::new());
    let mut mergeable_anchors = HashSet::new();
    let options = granit_parser::options! { emit_comments: false };
    for (event, span) in Parser::new_from_str_with_options(text, options).map_while(Result::ok) {
        let edit = edit_of(&event, span);
        let merge_edit = matches!(edit, Some((_, MERGE))).then_some(edits.len());
        edits.extend(edit);
        let can_be_merged = match event {
            Event::Scalar(..) => false,
            Event::Alias(anchor) => mergeable_anchors.contains(&anchor),
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                open.push(Collection {
                    anchor,
                    is_mapping: matches!(event, Event::MappingStart(..)),
                    children: 0,
                    can_be_merged: true,
                    merge_edit: None,
                });
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let mergeable = open.pop().filter(|ended| ended.can_be_merged);
                mergeable_anchors.extend(mergeable.as_ref().map(|ended| ended.anchor));
                mergeable.is_some()
            }
            _ => continue,
        };
        let Some(parent) = open.last_mut() else {
            continue;
        };
        if !parent.is_mapping {
            parent.can_be_merged &= can_be_merged;
        } else if parent.children % 2 == 0 {
            parent.merge_edit = merge_edit;
        } else if let Some(index) = parent.merge_edit
            && !can_be_merged
        {
            // As an ordinary key, it is refused only where the keys are read.
            edits[index].1 = TEXT;
        }
        parent.children += 1;
    }
    edits
}

/// A tag of YAML's own says no more than the value's shape does. An application's becomes one that
/// serde-saphyr does not know, and `Key` refuses it.
fn edit_of(event: &Event<'_>, span: Span) -> Option<Edit> {
    let Some(written) = span.tag_span() else {
        let start = span.start.byte_offset()?;
        return (event.scalar()?.0 == MERGE_KEY).then_some((start..start, MERGE));
    };
    let yaml_name = event.tag()?.suffix_in_namespace("tag:yaml.org,2002:");
    let tag = match event {
        _ if yaml_name.is_none() => "!tag ",
        Event::SequenceStart(..) => "!!seq ",
        Event::MappingStart(..) => "!!map ",
        Event::Scalar(value, ..) if value == MERGE_KEY => MERGE,
        _ => TEXT,
    };
    Some((written.byte_range()?, tag))
}
