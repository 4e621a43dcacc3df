//! A stream's bytes. Each frame has its length in four bytes, its kind in one, and then its body.

#[cfg(test)]
mod tests;

use std::{io, time::Duration};

use proxy_common::floating::Record;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{datapath::BackendName, floating::version::Version};

/// The body is JSON.
const MESSAGE: u8 = 1;
/// The body is the size of one record in two bytes, and then the records.
const RECORDS: u8 = 2;
const MAX_BYTES: u32 = 1 << 22;
/// Keeps a frame well below that, even with a backend of its own for each.
pub const MAX_RECORDS: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Message {
    /// The first of each stream.
    Hello(Version),
    /// What these numbers stand for in the records that follow.
    Backends {
        names: Vec<(u32, BackendName)>,
    },
    /// All of the sender's table has been sent.
    Copied,
    /// Asks for a `Pong`, which thus confirms all that came before.
    Ping(Mark),
    Pong(Mark),
    /// One of a later version.
    #[serde(other)]
    Unknown,
}

/// By the clock of the one who pings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub sent: Duration,
    /// When the last whole pass over the table began.
    pub copied: Option<Duration>,
}

pub enum Frame {
    Message(Message),
    Records(Vec<Record>),
}

pub async fn write_message(
    to: &mut (impl AsyncWrite + Unpin),
    message: &Message,
) -> io::Result<()> {
    write(to, MESSAGE, &[&serde_json::to_vec(message)?]).await
}

pub async fn write_records(
    to: &mut (impl AsyncWrite + Unpin),
    records: &[Record],
) -> io::Result<()> {
    let size = (size_of::<Record>() as u16).to_be_bytes();
    write(to, RECORDS, &[&size, bytemuck::cast_slice(records)]).await
}

async fn write(to: &mut (impl AsyncWrite + Unpin), kind: u8, parts: &[&[u8]]) -> io::Result<()> {
    let length = parts.iter().map(|part| part.len() as u32).sum::<u32>();
    let head: &[&[u8]] = &[&length.to_be_bytes(), &[kind]];
    to.write_all(&[head, parts].concat().concat()).await?;
    to.flush().await
}

/// What cannot be read is an error of the kind `InvalidData`.
pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame> {
    let (length, kind) = (from.read_u32().await?, from.read_u8().await?);
    if length > MAX_BYTES {
        return Err(malformed());
    }
    let mut body = vec![0; length as usize];
    from.read_exact(&mut body).await?;
    match kind {
        MESSAGE => serde_json::from_slice(&body)
            .map(Frame::Message)
            .map_err(|_| malformed()),
        RECORDS => records(&body).map(Frame::Records).ok_or_else(malformed),
        _ => Ok(Frame::Message(Message::Unknown)),
    }
}

/// A later version's records may be longer.
fn records(body: &[u8]) -> Option<Vec<Record>> {
    let (size, records) = body.split_first_chunk()?;
    let size = usize::from(u16::from_be_bytes(*size));
    if size < size_of::<Record>() || !records.len().is_multiple_of(size) {
        return None;
    }
    let read = |bytes: &[u8]| bytemuck::pod_read_unaligned(&bytes[..size_of::<Record>()]);
    Some(records.chunks(size).map(read).collect())
}

fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a frame is malformed")
}
