//! Answers that must not go on for as long as their caller likes.

use std::{io, time::Duration};

use futures_util::{future::BoxFuture, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio::{sync::mpsc, time::timeout};

use super::Body;

/// A caller that takes this much within the time limit is slow, and has not stopped.
const PIECE_BYTES: usize = 64 << 10;

/// Breaks `body` off when `stop` comes, so that it does not look complete.
pub fn cut_at(stop: BoxFuture<'static, ()>, body: Body) -> Body {
    let frames = stream::unfold(Some((stop, body)), async |state| {
        let (mut stop, mut body) = state?;
        tokio::select! {
            biased;
            () = &mut stop => Some((Err(broken_off()), None)),
            frame = body.frame() => Some((frame?, Some((stop, body)))),
        }
    });
    StreamBody::new(frames).boxed_unsync()
}

/// Drops `body` once its reader has taken nothing for `limit`, and calls `on_stall`.
///
/// An HTTP/2 caller can stop a stream while its TCP still takes data. hyper then polls the body no
/// more, so the time is kept by a task.
pub fn while_read(
    mut body: Body,
    limit: Duration,
    on_stall: impl FnOnce() + Send + 'static,
) -> Body {
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let send = async |piece| timeout(limit, sender.send(piece)).await.ok().map(drop);
        let pass_on = async {
            while let Some(frame) = body.frame().await {
                let mut data = match frame {
                    Ok(frame) => frame.into_data().unwrap_or_default(),
                    Err(error) => return send(Some(Err(error))).await,
                };
                while !data.is_empty() {
                    let piece = data.split_to(data.len().min(PIECE_BYTES));
                    send(Some(Ok(Frame::data(piece)))).await?;
                }
            }
            send(None).await?;
            timeout(limit, sender.closed()).await.ok()
        };
        tokio::select! {
            () = sender.closed() => {}
            passed = pass_on => passed.unwrap_or_else(on_stall),
        }
    });
    let frames = stream::unfold(receiver, async |mut receiver| {
        let piece = receiver.recv().await;
        Some((piece.unwrap_or_else(|| Some(Err(broken_off())))?, receiver))
    });
    StreamBody::new(frames).boxed_unsync()
}

fn broken_off() -> tower::BoxError {
    io::Error::from(io::ErrorKind::ConnectionAborted).into()
}
