mod api_proxy;
mod floating;
mod following;
mod limits;
mod mistakes;
mod policies;
mod properties;
mod spellings;

use super::parse;
use crate::model::settings::Config;

const EXAMPLE: &str = include_str!("../../../../deploy/config.example.yaml");

#[track_caller]
fn accepted(text: impl AsRef<[u8]>) -> Config {
    parse("f", text.as_ref()).unwrap_or_else(|error| panic!("{error}"))
}

#[track_caller]
fn refused(text: impl AsRef<[u8]>) -> String {
    parse("f", text.as_ref())
        .expect_err("it was accepted")
        .to_string()
}

/// The example, with the first `old` made `new`.
#[track_caller]
fn edited(old: &str, new: &str) -> String {
    assert!(EXAMPLE.contains(old), "the example has no {old:?}");
    EXAMPLE.replacen(old, new, 1)
}
