//! A YAML document as a compact tree that knows its lines, built within fixed bounds.
//!
//! An alias is the id of its anchor's node, so nothing is copied. Its expanded size still counts
//! against the limits, since the reader walks it once for each use.

use std::{collections::HashMap, ops::Range};

use saphyr_parser::{Event, Parser, ScalarStyle, ScanError, Tag};

use super::{
    Fault,
    lookahead::{self, Lookahead},
    syntax,
};

const MAX_NESTING: usize = 32;
/// Keys and values with aliases expanded. A text counts once more for each `BYTES_PER_VALUE`.
const MAX_VALUES: usize = 1_000_000;
const BYTES_PER_VALUE: usize = 32;
/// The parser keeps every anchor, and 4 MiB of them would take over 100 MB.
const MAX_ANCHORS: usize = 65_536;

#[derive(Clone, Copy)]
pub(super) struct Id(u32);

pub(super) enum Shape<'a> {
    /// Nothing at all was written.
    Blank,
    Null,
    Text(&'a str),
    List(&'a [Id]),
    /// Pairs of key and value.
    Map(&'a [[Id; 2]]),
    /// A value with an application's tag, such as `!env`.
    Tagged,
}

#[derive(Clone, Copy)]
enum Kind {
    Blank,
    Null,
    Text,
    List,
    Map,
    Tagged,
}

struct Node {
    kind: Kind,
    line: u32,
    /// Its part of `Tree::text` or of `Tree::children`.
    part: Range<u32>,
}

#[derive(Default)]
pub(super) struct Tree {
    nodes: Vec<Node>,
    children: Vec<Id>,
    text: String,
    root: Option<Id>,
}

impl Tree {
    pub fn parse(text: &str) -> Result<Self, Fault> {
        lookahead::refuse_directives(text)?;
        let lookahead = Lookahead::default();
        let mut builder = Builder::default();
        for event in Parser::new_from_iter(lookahead.meter(text)) {
            if lookahead.exceeded() {
                let line = event.map_or_else(|e| e.marker().line(), |(_, at)| at.start.line());
                return Err(Fault::new(
                    "one bracketed list or mapping holds more than a config can",
                    "shorten it, or write it in block style",
                )
                .on_line(line as u32));
            }
            lookahead.reset();
            let (event, span) = event.map_err(|error| refusal(&error, text))?;
            let line = span.start.line() as u32;
            builder.take(event, line).map_err(|f| f.on_line(line))?;
        }
        Ok(builder.tree)
    }

    /// `None` for a file with nothing but comments.
    pub fn root(&self) -> Option<Id> {
        self.root
    }

    pub fn line(&self, id: Id) -> u32 {
        self.nodes[id.0 as usize].line
    }

    pub fn shape(&self, id: Id) -> Shape<'_> {
        let node = &self.nodes[id.0 as usize];
        let part = node.part.start as usize..node.part.end as usize;
        match node.kind {
            Kind::Blank => Shape::Blank,
            Kind::Null => Shape::Null,
            Kind::Text => Shape::Text(&self.text[part]),
            Kind::List => Shape::List(&self.children[part]),
            Kind::Map => Shape::Map(self.children[part].as_chunks().0),
            Kind::Tagged => Shape::Tagged,
        }
    }

    fn add(&mut self, kind: Kind, line: u32, part: Range<usize>) -> Id {
        let part = part.start as u32..part.end as u32;
        self.nodes.push(Node { kind, line, part });
        Id(self.nodes.len() as u32 - 1)
    }
}

/// A finished node, with its size as if its aliases were expanded.
#[derive(Clone, Copy)]
struct Built {
    id: Id,
    values: usize,
    height: usize,
}

/// A collection whose end has not come yet.
struct Open {
    kind: Kind,
    line: u32,
    anchor: usize,
    children: Vec<Id>,
    values_before: usize,
    height: usize,
}

#[derive(Default)]
struct Builder {
    tree: Tree,
    open: Vec<Open>,
    anchors: HashMap<usize, Built>,
    values: usize,
}

impl Builder {
    fn take(&mut self, event: Event<'_>, line: u32) -> Result<(), Fault> {
        if self.anchors.len() > MAX_ANCHORS {
            return Err(Fault::new(
                format!("the config is over the limit of {MAX_ANCHORS} anchors"),
                "remove those that no alias uses",
            ));
        }
        match event {
            Event::Scalar(text, style, anchor, tag) => {
                let kind = match (&*text, style, &tag) {
                    ("", ScalarStyle::Plain, None) => Kind::Blank,
                    ("~" | "null" | "Null" | "NULL", ScalarStyle::Plain, None) => Kind::Null,
                    _ => unless_tagged(Kind::Text, tag.as_deref()),
                };
                let values = 1 + text.len() / BYTES_PER_VALUE;
                self.count(values, 0)?;
                if self.open.is_empty() {
                    // An empty document, as a stray `---` leaves one.
                    if matches!(kind, Kind::Blank) {
                        return Ok(());
                    }
                    self.expect_first_document()?;
                }
                let start = self.tree.text.len();
                self.tree.text.push_str(&text);
                let id = self.tree.add(kind, line, start..start + text.len());
                let height = 0;
                self.place(Built { id, values, height }, anchor);
            }
            Event::SequenceStart(anchor, tag) => {
                self.begin(unless_tagged(Kind::List, tag.as_deref()), anchor, line)?;
            }
            Event::MappingStart(anchor, tag) => {
                self.begin(unless_tagged(Kind::Map, tag.as_deref()), anchor, line)?;
            }
            Event::SequenceEnd | Event::MappingEnd => self.end(),
            Event::Alias(anchor) => {
                let built = *self.anchors.get(&anchor).ok_or_else(|| {
                    Fault::new(
                        "an alias stands inside its own anchor",
                        "write the value out",
                    )
                })?;
                self.expect_first_document()?;
                self.count(built.values, built.height)?;
                self.place(built, 0);
            }
            _ => {}
        }
        Ok(())
    }

    fn expect_first_document(&self) -> Result<(), Fault> {
        match self.tree.root {
            None => Ok(()),
            Some(_) => Err(Fault::new(
                "a second YAML document begins here",
                "remove the `---` above it and merge the two",
            )),
        }
    }

    fn count(&mut self, values: usize, height: usize) -> Result<(), Fault> {
        self.values += values;
        if self.open.len() + height > MAX_NESTING {
            Err(too_deep())
        } else if self.values > MAX_VALUES {
            Err(Fault::new(
                format!(
                    "with aliases expanded, the config is over the limit of {MAX_VALUES} values"
                ),
                "use fewer aliases or shorter lists",
            ))
        } else {
            Ok(())
        }
    }

    fn begin(&mut self, kind: Kind, anchor: usize, line: u32) -> Result<(), Fault> {
        self.expect_first_document()?;
        let values_before = self.values;
        self.count(1, 1)?;
        self.open.push(Open {
            kind,
            line,
            anchor,
            children: Vec::new(),
            values_before,
            height: 1,
        });
        Ok(())
    }

    fn end(&mut self) {
        let Some(open) = self.open.pop() else { return };
        let start = self.tree.children.len();
        let part = start..start + open.children.len();
        self.tree.children.extend(open.children);
        let built = Built {
            id: self.tree.add(open.kind, open.line, part),
            values: self.values - open.values_before,
            height: open.height,
        };
        self.place(built, open.anchor);
    }

    fn place(&mut self, built: Built, anchor: usize) {
        if anchor != 0 {
            self.anchors.insert(anchor, built);
        }
        match self.open.last_mut() {
            Some(parent) => {
                parent.children.push(built.id);
                parent.height = parent.height.max(built.height + 1);
            }
            None => self.tree.root = Some(built.id),
        }
    }
}

fn unless_tagged(kind: Kind, tag: Option<&Tag>) -> Kind {
    match tag {
        Some(tag) if !tag.is_yaml_core_schema() => Kind::Tagged,
        _ => kind,
    }
}

fn too_deep() -> Fault {
    Fault::new(
        format!("the nesting is deeper than the limit of {MAX_NESTING}"),
        "flatten it, or close the brackets that were left open",
    )
}

fn refusal(error: &ScanError, text: &str) -> Fault {
    // The parser's own bound on nesting, which it can reach while it looks ahead.
    if error.info().contains("recursion limit") {
        too_deep().on_line(error.marker().line() as u32)
    } else {
        syntax::explain(error, text)
    }
}
