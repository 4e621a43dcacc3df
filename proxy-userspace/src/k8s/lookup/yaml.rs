//! YAML or JSON as kubectl and kubelet read it: in UTF-8 or UTF-16, only its first document, and
//! with the last of a key's values.

use serde::de::DeserializeOwned;
use serde_saphyr::{DuplicateKeyPolicy, Error, UserMessageFormatter};

/// `None` if there is no document.
pub fn first_document<T: DeserializeOwned>(mut bytes: &[u8]) -> Result<Option<T>, Fault> {
    let options = serde_saphyr::options! {
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        with_snippet: false,
    };
    let first = serde_saphyr::read_with_options(&mut bytes, options).next();
    first.transpose().map_err(|error| Fault(error.into()))
}

pub struct Fault(Box<Error>);

impl Fault {
    /// It may quote a value.
    pub fn in_words(&self) -> String {
        self.0.render_with_formatter(&UserMessageFormatter)
    }

    /// For a file that holds secrets.
    pub fn place(&self) -> String {
        let place = self.0.location();
        let place =
            place.map(|place| format!(" at line {}, column {}", place.line(), place.column()));
        place.unwrap_or_default()
    }
}
