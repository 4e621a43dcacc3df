//! How the canonical form of a config writes its values. These are for `serialize_with`.

use std::{fmt::Display, time::Duration};

use serde::{Serialize, Serializer};

/// As in `1m30s`.
pub fn format_duration(value: Duration) -> String {
    let spaced = humantime::format_duration(value).to_string();
    spaced.replace(' ', "")
}

pub fn duration<S: Serializer>(value: &Duration, to: S) -> Result<S::Ok, S::Error> {
    format_duration(*value).serialize(to)
}

pub fn optional_duration<S: Serializer>(
    value: &Option<Duration>,
    to: S,
) -> Result<S::Ok, S::Error> {
    value.map(format_duration).serialize(to)
}

pub fn text<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(value)
}

pub fn optional_text<S: Serializer>(
    value: &Option<impl Display>,
    to: S,
) -> Result<S::Ok, S::Error> {
    value.as_ref().map(ToString::to_string).serialize(to)
}

pub fn texts<S: Serializer>(values: &[impl Display], to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(values.iter().map(ToString::to_string))
}
