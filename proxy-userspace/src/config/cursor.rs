//! Walks the tree, and keeps the line and the path of keys that an error will name.

use super::{
    Fault,
    error::{excerpt, quoted},
    tree::{Id, Shape, Tree},
};

/// A value and its place.
#[derive(Clone)]
pub(super) struct Cursor<'a> {
    tree: &'a Tree,
    id: Option<Id>,
    line: u32,
    path: String,
}

/// The entries of a mapping.
pub(super) struct Fields<'a> {
    owner: Cursor<'a>,
    entries: Vec<Entry<'a>>,
}

struct Entry<'a> {
    key: &'a str,
    line: u32,
    value: Id,
    /// Whether it came by a `<<` key. Such an entry yields to any before it.
    merged: bool,
}

impl<'a> Cursor<'a> {
    pub fn root(tree: &'a Tree) -> Self {
        Self {
            tree,
            id: tree.root(),
            line: tree.root().map_or(1, |id| tree.line(id)),
            path: String::new(),
        }
    }

    pub fn line(&self) -> u32 {
        self.line
    }

    pub fn shape(&self) -> Shape<'a> {
        self.id.map_or(Shape::Blank, |id| self.tree.shape(id))
    }

    pub fn fault(&self, problem: impl Into<String>, cure: impl Into<String>) -> Fault {
        self.locate(Fault::new(problem, cure))
    }

    /// Reads a single value, without the white space around it.
    pub fn read<T>(&self, read: impl FnOnce(&str) -> Result<T, Fault>) -> Result<T, Fault> {
        read(self.text()?.trim()).map_err(|fault| self.locate(fault))
    }

    pub fn text(&self) -> Result<&'a str, Fault> {
        match self.shape() {
            Shape::Text(text) => Ok(text),
            _ => Err(self.mismatch("write a single value, quoted if it has brackets or braces")),
        }
    }

    pub fn items(&self) -> Result<impl ExactSizeIterator<Item = Cursor<'a>>, Fault> {
        let Shape::List(items) = self.shape() else {
            return Err(self.mismatch("write a list: `[a, b]`, or each item on a line after `- `"));
        };
        Ok(items.iter().enumerate().map(|(index, &id)| Cursor {
            tree: self.tree,
            id: Some(id),
            line: self.tree.line(id),
            path: format!("{}[{index}]", self.path),
        }))
    }

    /// A mapping that may have only the `known` keys, each once.
    pub fn fields(&self, known: &[&str]) -> Result<Fields<'a>, Fault> {
        if !matches!(self.shape(), Shape::Map(_)) {
            let keys = known.join(", ");
            return Err(self.mismatch(&format!("write `key: value` pairs; the keys are {keys}")));
        }
        let fields = self.any_fields()?;
        if let Some(entry) = fields.entries.iter().find(|e| !known.contains(&e.key)) {
            return Err(fields
                .at(entry)
                .fault("unknown key", suggest(entry.key, known)));
        }
        Ok(fields)
    }

    /// A mapping whose keys are looked at only as far as they are asked for.
    pub fn any_fields(&self) -> Result<Fields<'a>, Fault> {
        let Shape::Map(pairs) = self.shape() else {
            return Err(self.mismatch("write `key: value` pairs, beginning with `version: v1`"));
        };
        let mut entries = Vec::new();
        self.collect(pairs, false, &mut entries)?;
        Ok(Fields {
            owner: self.clone(),
            entries,
        })
    }

    fn collect(
        &self,
        pairs: &[[Id; 2]],
        merged: bool,
        entries: &mut Vec<Entry<'a>>,
    ) -> Result<(), Fault> {
        let mut sources = Vec::new();
        for &[key, value] in pairs {
            let line = self.tree.line(key);
            match (self.tree.shape(key), self.tree.shape(value)) {
                (Shape::Text("<<"), Shape::List(items)) => sources.extend(items),
                (Shape::Text("<<"), _) => sources.push(value),
                (Shape::Text(key), _) => entries.push(Entry {
                    key,
                    line,
                    value,
                    merged,
                }),
                _ => {
                    let cure = "write `key: value`, and render any `{{ template }}` first";
                    return Err(self.fault("a key is not a word", cure).on_line(line));
                }
            }
        }
        for source in sources {
            let Shape::Map(pairs) = self.tree.shape(source) else {
                return Err(self.fault("`<<` merges only mappings", "give it an alias of one"));
            };
            self.collect(pairs, true, entries)?;
        }
        Ok(())
    }

    fn locate(&self, fault: Fault) -> Fault {
        fault.on_line(self.line).under(&self.path)
    }

    fn mismatch(&self, cure: &str) -> Fault {
        let found = match self.shape() {
            Shape::Blank | Shape::Null => "no value".to_owned(),
            Shape::Text(text) => quoted(text),
            Shape::List(_) => "a list".to_owned(),
            Shape::Map(_) => "a mapping".to_owned(),
            Shape::Tagged => return self.fault("a `!tag` has no meaning here", "write the value"),
        };
        self.fault(format!("found {found}"), cure)
    }

    fn path_to(&self, key: &str) -> String {
        let dot = if self.path.is_empty() { "" } else { "." };
        [&self.path, dot, &excerpt(key)].concat()
    }
}

impl<'a> Fields<'a> {
    /// The value of a key that is there, even if it is blank or null.
    pub fn written(&self, key: &str) -> Result<Option<Cursor<'a>>, Fault> {
        let mut found = self.entries.iter().filter(|entry| entry.key == key);
        let Some(first) = found.next() else {
            return Ok(None);
        };
        match found.next() {
            Some(second) if !second.merged => Err(self.at(second).fault(
                format!("duplicate key, first given on line {}", first.line),
                "keep one of the two",
            )),
            _ => Ok(Some(self.at(first))),
        }
    }

    /// A key with no value counts as left out.
    pub fn optional(&self, key: &str) -> Result<Option<Cursor<'a>>, Fault> {
        let value = self.written(key)?;
        Ok(value.filter(|value| !matches!(value.shape(), Shape::Blank | Shape::Null)))
    }

    pub fn required(&self, key: &str, example: &str) -> Result<Cursor<'a>, Fault> {
        self.optional(key)?.ok_or_else(|| {
            let cure = format!("add it, as in `{key}: {example}`");
            let fault = self.owner.fault("a required value is missing", cure);
            fault.under(&self.owner.path_to(key))
        })
    }

    /// Reads an optional single value.
    pub fn read<T>(
        &self,
        key: &str,
        read: impl FnOnce(&str) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        self.optional(key)?
            .map(|value| value.read(read))
            .transpose()
    }

    /// A key that looks like a misspelling of `key`.
    pub fn misspelled(&self, key: &str) -> Option<Cursor<'a>> {
        let near = |entry: &&Entry| entry.key != key && nearest(entry.key, &[key]).is_some();
        self.entries.iter().find(near).map(|entry| self.at(entry))
    }

    fn at(&self, entry: &Entry<'a>) -> Cursor<'a> {
        Cursor {
            tree: self.owner.tree,
            id: Some(entry.value),
            line: entry.line,
            path: self.owner.path_to(entry.key),
        }
    }
}

fn suggest(key: &str, known: &[&str]) -> String {
    if key.starts_with(|c: char| c.is_whitespace()) {
        "indent with plain spaces, not no-break spaces".to_owned()
    } else if key.contains(':') {
        "put a space after the colon".to_owned()
    } else if let Some(near) = nearest(key, known) {
        format!("did you mean `{near}`?")
    } else {
        format!(
            "check its indentation: the keys here are {}",
            known.join(", ")
        )
    }
}

fn nearest<'k>(key: &str, known: &[&'k str]) -> Option<&'k str> {
    let fold = |text: &str| -> String {
        let letters = text.chars().take(64).filter(|c| c.is_alphanumeric());
        letters.flat_map(char::to_lowercase).collect()
    };
    let key = fold(key);
    known
        .iter()
        .map(|&candidate| (strsim::jaro_winkler(&key, &fold(candidate)), candidate))
        .filter(|&(likeness, _)| likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}
