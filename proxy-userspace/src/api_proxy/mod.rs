//! A proxy for the Kubernetes API that rolls as safely as a gateway does.
//!
//! A `connection` brings requests, and is `unauthenticated` until it shows a credential. Each
//! `exchange` works out the caller's `identity`, rewrites the `headers`, goes `upstream` and is
//! written to the `audit` log. An answer comes back as a `stream`, as a `watch` that can be ended
//! between events, or through a `tunnel`. `setup` holds the config with its certificates and
//! `token`, `reload` keeps it current, and `lifecycle` starts and ends it all.

mod audit;
mod connection;
mod exchange;
mod first_config;
mod headers;
mod identity;
mod lifecycle;
pub(crate) mod metrics;
mod refusal;
mod reload;
mod routes;
mod setup;
mod state;
mod stream;
mod tls;
mod token;
mod tunnel;
mod unauthenticated;
mod upstream;
mod verb;
mod watch;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
pub use lifecycle::{Error, Options, run};
pub use setup::check_files;

type Body = UnsyncBoxBody<Bytes, tower::BoxError>;
