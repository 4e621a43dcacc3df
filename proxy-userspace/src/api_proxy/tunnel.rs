//! Carries the bytes of an upgraded connection, whatever they speak: WebSocket or SPDY.

use std::{pin::pin, time::Duration};

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use super::upstream;

/// When `stop` comes, the API server is told that the caller has gone, and closes in its own way.
/// Once either side has ended, the other has `linger` to do the same.
pub async fn carry(
    caller: OnUpgrade,
    server: OnUpgrade,
    stop: impl Future<Output = ()>,
    linger: Duration,
) {
    let Ok((caller, server)) = tokio::try_join!(caller, server) else {
        return;
    };
    let (mut from_caller, mut to_caller) = io::split(TokioIo::new(caller));
    let Some((early, server)) = upstream::session(server) else {
        return;
    };
    let (from_server, mut to_server) = io::split(server);
    let mut from_server = AsyncReadExt::chain(&early[..], from_server);
    // An error ends a direction just as the end of its stream does.
    let mut up = pin!(async {
        tokio::select! {
            _ = io::copy(&mut from_caller, &mut to_server) => {}
            () = stop => {}
        }
        let _ = to_server.shutdown().await;
    });
    let mut down = pin!(async {
        let _ = io::copy(&mut from_server, &mut to_caller).await;
        let _ = to_caller.shutdown().await;
    });
    let _ = tokio::select! {
        () = &mut up => timeout(linger, down).await,
        () = &mut down => timeout(linger, up).await,
    };
}
