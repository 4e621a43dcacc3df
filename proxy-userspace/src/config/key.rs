//! The type of every field in a config's `Deserialize` structs.
//!
//! An error must name its line, also when it comes from a rule over several keys. So a [`Key`]
//! keeps its place in the file, and its text is parsed afterwards.

use std::ops::Deref;

use serde::{Deserialize, Deserializer, de::Error as _};
use serde_saphyr::{Location, Spanned, Tagged};

use super::Fault;

pub(super) const TAGGED: &str = "a `!tag` has no meaning here";

/// A key with a single value. Numbers are text too, since YAML would read `0443` and `10.000` by
/// a guess.
pub(super) type Text = Key<String>;
pub(super) type List<T = String> = Key<Vec<Key<T>>>;

/// The value of a key or of a list's item. With no value it holds `T::default()`, so a section that
/// is left out reads as one whose keys are all left out.
#[derive(Default)]
pub(super) struct Key<T> {
    value: T,
    state: State,
    location: Option<Location>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Absent,
    /// Nothing follows the colon.
    Blank,
    Null,
    Given,
}

impl<'de, T: Deserialize<'de> + Default> Deserialize<'de> for Key<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spanned = Spanned::<Tagged<Option<T>>>::deserialize(deserializer)?;
        let Tagged(value, tag) = spanned.value;
        if tag.is_some_and(|tag| !tag.starts_with("tag:yaml.org,2002:")) {
            return Err(D::Error::custom(TAGGED));
        }
        Ok(Self {
            state: match value {
                Some(_) => State::Given,
                None if spanned.defined.span().is_empty() => State::Blank,
                None => State::Null,
            },
            value: value.unwrap_or_default(),
            location: Some(spanned.referenced),
        })
    }
}

impl<T> Deref for Key<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Key<T> {
    pub fn into_value(self) -> T {
        self.value
    }

    /// Whether the key is in the file, even with no value.
    pub fn is_written(&self) -> bool {
        self.state != State::Absent
    }

    /// `None` if the key is left out, blank or null.
    pub fn given(&self) -> Option<&Self> {
        (self.state == State::Given).then_some(self)
    }

    /// As [`Self::given`], for a key that restricts traffic. Left blank, as by an unset template
    /// variable, it must not be taken to allow everything.
    pub fn restriction(&self, cure: &str) -> Result<Option<&Self>, Fault> {
        if self.state == State::Blank {
            let cure = format!("{cure}; remove the key for no restriction");
            return Err(self.fault("the key has no value", cure));
        }
        Ok(self.given())
    }

    /// `key` is this mapping's key `name`, which must have a value.
    pub fn require<'k, U>(
        &self,
        name: &str,
        key: &'k Key<U>,
        example: &str,
    ) -> Result<&'k Key<U>, Fault> {
        key.given().ok_or_else(|| {
            let cure = format!("add it, as in `{name}: {example}`");
            self.fault("a required value is missing", cure).under(name)
        })
    }

    pub fn fault(&self, problem: impl Into<String>, cure: impl Into<String>) -> Fault {
        self.place(Fault::new(problem, cure))
    }

    pub fn place(&self, fault: Fault) -> Fault {
        fault.at(self.location)
    }

    pub fn line(&self) -> u64 {
        self.location.map_or(1, |location| location.line())
    }
}

impl Text {
    /// Parses a value that must be there, without the white space around it.
    pub fn parse<T>(&self, parse: impl FnOnce(&str) -> Result<T, Fault>) -> Result<T, Fault> {
        match self.state {
            State::Given => parse(self.value.trim()).map_err(|fault| self.place(fault)),
            _ => Err(self.fault("found no value", "write one, or remove the item")),
        }
    }

    /// Parses an optional value.
    pub fn read<T>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        self.given().map(|text| text.parse(parse)).transpose()
    }

    pub fn read_or<T>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, Fault>,
        default: T,
    ) -> Result<T, Fault> {
        Ok(self.read(parse)?.unwrap_or(default))
    }
}

impl<T> List<T> {
    pub fn too_long(&self, problem: String, cure: &str) -> Fault {
        self.fault(problem, cure).about_list()
    }
}

impl List {
    pub fn parse_each<T, C: FromIterator<T>>(
        &self,
        parse: fn(&str) -> Result<T, Fault>,
    ) -> Result<C, Fault> {
        self.iter().map(|item| item.parse(parse)).collect()
    }
}
