//! The controller of services.

use std::sync::Arc;

use super::Context;

pub async fn run(_context: Arc<Context>) {
    std::future::pending().await
}
