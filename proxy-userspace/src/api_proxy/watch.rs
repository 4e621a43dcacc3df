//! Passes a watch or a followed log on as it comes, and ends it between two events or lines.
//!
//! To a client that is what the API server's own time-out looks like: it asks again from the last
//! version that it saw, with no error and no new list.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{future::BoxFuture, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    HeaderMap,
    body::{Frame, Incoming},
    header::CONTENT_TYPE,
};

use tokio::time::{Instant, timeout_at};

use super::Body;

/// A container may never finish its line.
const REST_OF_LINE: Duration = Duration::from_secs(1);

/// Where a stream of events stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Framing {
    /// JSON: an event ends with its line.
    Lines { is_between: bool },
    /// Protobuf: four bytes give each event's length. So many of them have been `seen`, and then
    /// so many bytes are `left`.
    Lengths { seen: u8, left: u32 },
    /// The API server sends each event by itself, so the end of a read is the best guess.
    Unknown,
}

impl Framing {
    fn of(headers: &HeaderMap) -> Self {
        let kind = headers
            .get(CONTENT_TYPE)
            .and_then(|value| value.to_str().ok());
        match kind.and_then(|kind| kind.split(';').next()) {
            Some("application/json") => Self::Lines { is_between: true },
            Some("application/vnd.kubernetes.protobuf") => Self::Lengths { seen: 0, left: 0 },
            _ => Self::Unknown,
        }
    }

    fn is_between(self) -> bool {
        match self {
            Self::Lines { is_between } => is_between,
            Self::Lengths { seen, .. } => seen == 0,
            Self::Unknown => true,
        }
    }

    /// Moves past `chunk`, and tells how much of it there is up to the end of its last whole event.
    fn advance(&mut self, chunk: &[u8]) -> Option<usize> {
        match self {
            Self::Lines { is_between } => {
                *is_between = chunk.last().map_or(*is_between, |byte| *byte == b'\n');
                chunk
                    .iter()
                    .rposition(|byte| *byte == b'\n')
                    .map(|at| at + 1)
            }
            Self::Lengths { seen, left } => {
                let (mut at, mut end) = (0, None);
                while at < chunk.len() {
                    if *seen < 4 {
                        (*left, *seen) = (*left << 8 | u32::from(chunk[at]), *seen + 1);
                        at += 1;
                    } else {
                        let step = (chunk.len() - at).min(*left as usize);
                        (*left, at) = (*left - step as u32, at + step);
                    }
                    if (*seen, *left) == (4, 0) {
                        (*seen, end) = (0, Some(at));
                    }
                }
                end
            }
            Self::Unknown => Some(chunk.len()),
        }
    }
}

struct Watch {
    events: Incoming,
    framing: Framing,
    /// `None` once it has come.
    stop: Option<BoxFuture<'static, ()>>,
    is_log: bool,
    stopped_at: Instant,
}

/// The events of an answer with these headers, until `stop` comes.
pub fn until(stop: BoxFuture<'static, ()>, headers: &HeaderMap, events: Incoming) -> Body {
    body(stop, Framing::of(headers), false, events)
}

/// The lines of a log, until `stop` comes.
pub fn log_until(stop: BoxFuture<'static, ()>, lines: Incoming) -> Body {
    body(stop, Framing::Lines { is_between: true }, true, lines)
}

fn body(stop: BoxFuture<'static, ()>, framing: Framing, is_log: bool, events: Incoming) -> Body {
    let watch = Watch {
        events,
        framing,
        stop: Some(stop),
        is_log,
        stopped_at: Instant::now(),
    };
    let frames = stream::unfold(watch, async |mut watch| {
        let chunk = watch.next().await?;
        Some((chunk.map(Frame::data).map_err(Into::into), watch))
    });
    StreamBody::new(frames).boxed_unsync()
}

impl Watch {
    async fn next(&mut self) -> Option<hyper::Result<Bytes>> {
        let frame = loop {
            match &mut self.stop {
                None if self.framing.is_between() => return None,
                None if self.is_log => {
                    let end = self.stopped_at + REST_OF_LINE;
                    break timeout_at(end, self.events.frame()).await.ok()?;
                }
                None => break self.events.frame().await,
                Some(stop) => tokio::select! {
                    biased;
                    () = stop => (self.stop, self.stopped_at) = (None, Instant::now()),
                    frame = self.events.frame() => break frame,
                },
            }
        };
        Some(frame?.map(|frame| {
            let mut chunk = frame.into_data().unwrap_or_default();
            if let (Some(end), None) = (self.framing.advance(&chunk), &self.stop) {
                chunk.truncate(end);
                self.framing = Framing::Unknown;
            }
            chunk
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn however_a_stream_is_split_its_events_end_where_they_were_written() {
        for seed in 0..400 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut framing = match seed % 2 {
                0 => Framing::Lines { is_between: true },
                _ => Framing::Lengths { seen: 0, left: 0 },
            };
            let (mut stream, mut ends) = (Vec::new(), Vec::new());
            for _ in 0..20 {
                let length = [0, random.u32(..600)][random.usize(..2)];
                if seed % 2 == 0 {
                    stream.extend((0..length).map(|_| b'x').chain([b'\n']));
                } else {
                    stream.extend(length.to_be_bytes());
                    stream.extend((0..length).map(|_| random.u8(..)));
                }
                ends.push(stream.len());
            }
            let mut from = 0;
            while from < stream.len() {
                let most = [3, 900][random.usize(..2)];
                let to = stream.len().min(from + random.usize(..most));
                let last = ends.iter().rfind(|&&end| from < end && end <= to);
                let found = framing.advance(&stream[from..to]);
                assert_eq!(found, last.map(|end| end - from), "seed {seed}");
                assert_eq!(
                    framing.is_between(),
                    to == 0 || ends.contains(&to),
                    "seed {seed}"
                );
                from = to;
            }
        }
    }
}
