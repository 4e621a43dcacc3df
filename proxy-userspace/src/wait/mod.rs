//! Waits until things are ready.
//!
//! A [`Plan`] is stages of [`Check`]s, and a [`Run`] repeats those of each stage until all have
//! passed. The checks are `health` (a URL), `static_pod`, `rollout`, `applied` (a config) and
//! `group`; `node` and `control_plane` make them from a node's files. Another thing to wait for is
//! one more `Check`.

pub mod applied;
pub mod control_plane;
pub mod group;
pub mod health;
pub mod node;
pub mod rollout;
mod runner;
pub mod static_pod;
#[cfg(test)]
mod tests;

use std::{fmt, fs::File, io::Read, path::Path, time::Duration};

use futures_util::future::LocalBoxFuture;
pub use runner::{Pace, Run};
use serde::Serialize;

use crate::{
    k8s::lookup::{self, yaml},
    net::http,
};

const FILE_BYTES: u64 = 4 << 20;
const ERROR_CHARS: usize = 300;

/// Stages, in their order. The checks of one stage run side by side.
pub type Plan = Vec<Vec<Box<dyn Check>>>;

pub trait Check {
    fn subject(&self) -> Subject;

    /// Looks once. Each request that it makes ends within `limit`, and none outlives the future.
    fn attempt(&self, limit: Duration) -> LocalBoxFuture<'_, Result<(), Miss>>;

    /// Of a check of many things: those that have not passed, each with its last error.
    fn pending_parts(&self) -> Vec<(Subject, String)> {
        Vec::new()
    }

    fn is_skipped(&self) -> bool {
        false
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Subject {
    pub component: String,
    pub url: String,
    /// What the check waits for, or why it is skipped.
    pub goal: String,
}

/// Why an attempt did not pass.
#[derive(Debug, thiserror::Error)]
pub enum Miss {
    #[error("{0}")]
    NotYet(String),
    /// It ends the whole wait.
    #[error("{0}")]
    Never(String),
}

impl From<http::Error> for Miss {
    fn from(error: http::Error) -> Self {
        Self::NotYet(error.to_string())
    }
}

impl From<lookup::Error> for Miss {
    fn from(error: lookup::Error) -> Self {
        match error {
            lookup::Error::Lasting(cause) => Self::Never(cause),
            lookup::Error::Passing(cause) => Self::NotYet(cause),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    NotStarted,
    Pending,
    Passed,
    Skipped,
    Failed,
}

/// Where a check stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Line {
    /// From 1.
    pub stage: usize,
    #[serde(flatten)]
    pub subject: Subject,
    pub state: State,
    /// The last error of a check that is pending or has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Subject {
            component,
            url,
            goal,
        } = &self.subject;
        match (self.state, &self.error) {
            (State::Skipped, _) => write!(f, "{component}: skipped, since {goal}"),
            (State::Passed, _) => write!(f, "{component} at {url}: ok"),
            (State::NotStarted, _) => write!(f, "{component} at {url}: until {goal}"),
            (_, error) => write!(
                f,
                "{component} at {url}: {}",
                error.as_deref().unwrap_or("")
            ),
        }
    }
}

/// A flag, variable or file from which no plan can be made.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub String);

impl BadInput {
    pub fn of(cause: impl ToString) -> Self {
        Self(cause.to_string())
    }

    pub fn in_file(path: &Path, cause: impl fmt::Display) -> Self {
        Self(format!("{}: {cause}", path.display()))
    }
}

/// Reads a file, and refuses an endless one.
pub fn read(path: &Path) -> Result<Vec<u8>, BadInput> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(FILE_BYTES + 1).read_to_end(&mut bytes)) {
        Ok(size) if size as u64 > FILE_BYTES => Err(BadInput::in_file(path, "it is over 4 MiB")),
        Ok(_) => Ok(bytes),
        Err(cause) => Err(BadInput::in_file(path, cause)),
    }
}

/// Reads a Kubernetes object of this kind from YAML or JSON.
fn read_object<T: serde::de::DeserializeOwned>(path: &Path, kind: &str) -> Result<T, BadInput> {
    #[derive(serde::Deserialize)]
    struct Typed {
        kind: Option<String>,
    }
    let bytes = read(path)?;
    let fault = |fault: yaml::Fault| BadInput::in_file(path, one_line(&fault.in_words()));
    let other_kind = || BadInput::in_file(path, format!("its `kind` is not {kind}"));
    let typed = yaml::first_document::<Typed>(&bytes).map_err(fault)?;
    if typed.and_then(|typed| typed.kind).as_deref() != Some(kind) {
        return Err(other_kind());
    }
    (yaml::first_document(&bytes).map_err(fault)?).ok_or_else(other_kind)
}

/// Bounds a request to the API server.
async fn within<T>(
    limit: Duration,
    request: impl Future<Output = Result<T, lookup::Error>>,
) -> Result<T, Miss> {
    let answer = tokio::time::timeout(limit, request).await;
    Ok(answer.map_err(|_| http::Error::TimedOut(limit))??)
}

/// The Pods that a label selector picks, but for those that are over.
async fn active_pods(
    pods: &lookup::Pods,
    selector: &str,
    limit: Duration,
) -> Result<Vec<lookup::Pod>, Miss> {
    let (mut all, mut from) = (Vec::new(), None);
    loop {
        let (page, next) = within(limit, pods.page(selector, from)).await?;
        all.extend(page.into_iter().filter(|pod| !pod.is_over()));
        if next.is_none() {
            return Ok(all);
        }
        from = next;
    }
}

/// A server's words, fit for one line of a terminal.
fn one_line(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    let line = words
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ");
    match line.char_indices().nth(ERROR_CHARS) {
        Some((end, _)) => format!("{}...", &line[..end]),
        None => line,
    }
}
