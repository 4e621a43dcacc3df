//! The nodes in a drain's progress and report.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::fitting;

/// What the witnesses have said, by node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeSummary {
    /// Their rules send nothing here.
    pub confirmed: NodeNames,
    /// They should have a witness, and it has not confirmed them.
    pub awaited: NodeNames,
    /// They cannot be asked, and get the quiet period.
    pub unconfirmed: NodeNames,
    /// Why witnesses speak for no Service, or not for all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeNames {
    pub count: usize,
    /// The first few.
    pub names: Vec<String>,
}

impl NodeNames {
    const NAMES: usize = 10;

    pub fn add(&mut self, name: &str) {
        self.count += 1;
        if self.names.len() < Self::NAMES {
            self.names.push(name.to_owned());
        }
    }
}

impl NodeSummary {
    /// A copy whose names and note take at most `room` bytes of JSON.
    pub(super) fn abridged(&self, mut room: usize) -> Self {
        let mut short = self.clone();
        short.awaited.names = fitting(&self.awaited.names, &mut room);
        short.note = fitting(self.note.as_slice(), &mut room).pop();
        for list in [&mut short.unconfirmed, &mut short.confirmed] {
            list.names = fitting(&list.names, &mut room);
        }
        short
    }
}

/// Empty when there is nothing to say.
impl fmt::Display for NodeSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut before = "nodes: ";
        for (state, list) in [
            ("confirmed", &self.confirmed),
            ("awaited", &self.awaited),
            ("unconfirmed", &self.unconfirmed),
        ] {
            let names = &list.names[..list.names.len().min(3)];
            let more = (list.count > names.len()).then_some("...");
            let shown = Vec::from_iter(names.iter().map(String::as_str).chain(more));
            if list.count > 0 {
                write!(f, "{before}{} {state} ({})", list.count, shown.join(", "))?;
                before = ", ";
            }
        }
        match &self.note {
            Some(note) if before == ", " => write!(f, "; {note}"),
            Some(note) => write!(f, "{before}none confirmed; {note}"),
            None => Ok(()),
        }
    }
}
