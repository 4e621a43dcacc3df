//! Where the flow log goes.

use std::{
    fs::File,
    io::{self, ErrorKind, Write},
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed, mpsc::Receiver},
};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::{Counts, line::Line};

/// A write to a pipe of at most this size is never cut short, nor mixed with another's.
const CHUNK: usize = libc::PIPE_BUF;

#[derive(Clone, Debug)]
pub struct FlowLogOutput(Arc<File>);

impl FlowLogOutput {
    pub fn stdout() -> io::Result<Self> {
        let copy = io::stdout().as_fd().try_clone_to_owned()?;
        Ok(Self(Arc::new(copy.into())))
    }

    /// Appends to a file, which is made if need be.
    pub fn file(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        // A blocking open of a named pipe would wait for its reader for ever.
        options.custom_flags(libc::O_NONBLOCK);
        let opened = options.append(true).create(true).mode(0o640).open(path);
        let file = opened.map_err(|error| match error.raw_os_error() {
            Some(libc::ENXIO) => io::Error::other("it is a socket, or a pipe with no reader"),
            _ => error,
        })?;
        fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
        Ok(Self(Arc::new(file)))
    }

    /// Writes the queue's lines until its sender has gone.
    pub(super) fn write_all(self, queue: &Receiver<Line>, counts: &Counts) {
        let mut writer = Writer::new(self.0, counts);
        while let Ok(first) = queue.recv() {
            for line in [first].into_iter().chain(queue.try_iter()) {
                match serde_json::to_vec(&line) {
                    Ok(text) => writer.push(&text),
                    Err(_) => _ = counts.lost.fetch_add(1, Relaxed),
                }
            }
            writer.flush();
        }
    }
}

/// Gathers lines into chunks, and counts each as written or lost.
struct Writer<'a, W> {
    output: W,
    counts: &'a Counts,
    chunk: Vec<u8>,
    /// A failed write left part of a line, which must not spoil the next.
    torn: bool,
    failing: bool,
}

impl<'a, W: Write> Writer<'a, W> {
    fn new(output: W, counts: &'a Counts) -> Self {
        Self {
            output,
            counts,
            chunk: Vec::with_capacity(CHUNK),
            torn: false,
            failing: false,
        }
    }

    fn push(&mut self, line: &[u8]) {
        if self.chunk.len() + line.len() >= CHUNK {
            self.flush();
        }
        self.chunk.extend_from_slice(line);
        self.chunk.push(b'\n');
    }

    fn flush(&mut self) {
        let mut sent = 0;
        let result = self.send(&mut sent);
        let lines = |bytes: &[u8]| bytes.iter().filter(|byte| **byte == b'\n').count() as u64;
        let (written, lost) = self.chunk.split_at(sent);
        self.counts.written.fetch_add(lines(written), Relaxed);
        self.counts.lost.fetch_add(lines(lost), Relaxed);
        self.torn |= written.last().is_some_and(|byte| *byte != b'\n');
        self.chunk.clear();
        match (&result, self.failing) {
            (Err(error), false) => tracing::warn!("cannot write the flow log: {error}"),
            (Ok(()), true) => tracing::info!("the flow log is written again"),
            _ => {}
        }
        self.failing = result.is_err();
    }

    fn send(&mut self, sent: &mut usize) -> io::Result<()> {
        if self.torn {
            self.output.write_all(b"\n")?;
            self.torn = false;
        }
        while *sent < self.chunk.len() {
            match self.output.write(&self.chunk[*sent..]) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(length) => *sent += length,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_loses_only_the_lines_that_did_not_fit_and_spoils_no_later_one() {
        let counts = Counts::default();
        let (mut nearly_full, mut freed) = ([0; 6], [0; 6]);
        let mut writer = Writer::new(&mut nearly_full[..], &counts);
        for line in ["one", "two", "three"] {
            writer.push(line.as_bytes());
        }
        writer.flush();
        writer.output = &mut freed[..];
        writer.push(b"four");
        writer.flush();

        assert_eq!([nearly_full, freed].concat(), b"one\ntw\nfour\n");
        assert_eq!(counts.written.load(Relaxed), 2);
        assert_eq!(counts.lost.load(Relaxed), 2);
    }
}
