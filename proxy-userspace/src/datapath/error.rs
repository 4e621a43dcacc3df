use std::{error, io};

use proxy_common::LAYOUT_VERSION;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("missing {0}: run as root, or add it to the container's securityContext.capabilities")]
    Capabilities(String),
    #[error("another gateway owns this network namespace ({0}); stop it first")]
    Owned(String),
    #[error(
        "this release, with map layout {LAYOUT_VERSION}, cannot read the data plane in this network \
         namespace: {0}. It is left forwarding: run the release that made it, or `outfall cleanup`, \
         which ends its connections"
    )]
    Unreadable(String),
    #[error("on the host's network, {0}")]
    HostNetwork(String),
    #[error("{0}")]
    Limit(&'static str),
    #[error("cannot {action}: {cause}")]
    System { action: String, cause: String },
}

/// Says what was being done when a call failed.
pub(super) trait Doing<T> {
    fn doing(self, action: &str) -> Result<T, Error>;
}

impl<T, E: error::Error> Doing<T> for Result<T, E> {
    fn doing(self, action: &str) -> Result<T, Error> {
        self.map_err(|error| {
            let mut cause = error.to_string();
            let mut source = error.source();
            while let Some(inner) = source {
                let text = inner.to_string();
                if !cause.contains(&text) {
                    cause = format!("{cause}: {text}");
                }
                source = inner.source();
            }
            Error::System {
                action: action.to_owned(),
                cause,
            }
        })
    }
}

/// The error for something that should be there and is not.
pub(super) fn absent(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, format!("there is no {what}"))
}
