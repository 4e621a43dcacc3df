//! One stream between two members. After its start it is the same in both directions, so it stays
//! open when the two swap roles.
//!
//! ```text
//! the member that dials                        the owner
//!   doubts its flows
//!   its table, if it has forwarded ──Copied──>
//!                                  <──Copied──  its table
//!   forgets what is still doubted
//!            <── each change, the ages now and then, and a Ping ──>
//! ```

use std::{cell::Cell, io, net::IpAddr, rc::Rc, time::Duration};

use proxy_common::floating::Change;
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader},
    task::yield_now,
    time::{sleep, timeout},
};

use super::{
    frames::{self, Frame, MAX_RECORDS, Mark, Message},
    hub::{Hub, Outbox},
};
use crate::{
    datapath::{Exporter, Importer},
    floating::{
        election::{self, Replication},
        lease::{clock, tick},
        shared::{Lag, Part},
        version::Version,
    },
};

const PING_EVERY: Duration = Duration::from_millis(250);
/// A stream ends when nothing has come for this long.
pub const SILENCE: Duration = Duration::from_secs(5);
/// The programs' clock lags by up to a timer tick, so each pass for ages overlaps the last.
const OVERLAP: Duration = Duration::from_millis(50);
/// Between two passes for ages, the thread rests at least this many times as long as one took.
const REST: u32 = 10;

struct Stream<'a> {
    hub: &'a Hub,
    peer: IpAddr,
    outbox: Rc<Outbox>,
    has_dialled: bool,
    /// The other end has sent all of its table.
    has_copy: Cell<bool>,
}

/// A walk through the table, a part at a time, between which changes go on being sent.
struct Pass {
    began: Duration,
    /// Only flows with a packet since then are sent. `None` sends all.
    since: Option<Duration>,
    part: u32,
}

/// Runs until the stream is no longer needed, or fails.
pub async fn run(
    hub: &Hub,
    connection: impl AsyncRead + AsyncWrite,
    peer: IpAddr,
    has_dialled: bool,
) -> io::Result<()> {
    let (reader, mut writer) = tokio::io::split(connection);
    let mut reader = BufReader::new(reader);
    frames::write_message(&mut writer, &Message::Hello(Version::OURS)).await?;
    match timeout(SILENCE, frames::read(&mut reader)).await?? {
        Frame::Message(Message::Hello(version)) if version.is_compatible() => {}
        _ => {
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "it speaks another version",
            ));
        }
    }
    let stream = Stream {
        hub,
        peer,
        outbox: hub.open(peer)?,
        has_dialled,
        has_copy: Cell::new(false),
    };
    stream.report(|_, _| {});
    if has_dialled {
        hub.shared.replica.doubt().map_err(io::Error::other)?;
    }
    let mut orders = hub.shared.orders.subscribe();
    let is_needed = |duties: &Replication| duties.serves || duties.follows == Some(peer);
    tokio::select! {
        biased;
        _ = orders.wait_for(|orders| !is_needed(&orders.replication)) => Ok(()),
        error = stream.outbox.ended() => Err(error),
        result = stream.send(&mut writer) => result,
        result = stream.receive(&mut reader) => result,
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        self.hub.close(self.peer, &self.outbox);
    }
}

impl Stream<'_> {
    fn duties(&self) -> Replication {
        self.hub.shared.orders.borrow().replication
    }

    /// Tells the election how far the stream has come.
    fn report(&self, change: impl FnOnce(&mut election::Stream, &mut Lag)) {
        if !self.hub.is_current(self.peer, &self.outbox) {
            return;
        }
        let mut state = self.hub.shared.state();
        let state = &mut *state;
        let progress = state.facts.streams.entry(self.peer).or_default();
        let before = *progress;
        change(progress, state.lags.entry(self.peer).or_default());
        if *progress != before {
            if progress.is_synced {
                state.note(Part::Stream, None);
            }
            self.hub.shared.ring();
        }
    }

    async fn send(&self, writer: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let replica = &self.hub.shared.replica;
        let mut exporter = Exporter::new(replica).map_err(io::Error::other)?;
        let mut orders = self.hub.shared.orders.subscribe();
        let (mut pass, mut copied) = (None::<Pass>, None);
        let (mut ages_at, mut ping_at) = (Duration::ZERO, Duration::ZERO);
        loop {
            let (sent, is_ping_due) = (clock(), clock() >= ping_at);
            if is_ping_due {
                self.hub.read_ring()?;
                self.report(|_, lag| _ = lag.awaited_since.get_or_insert(sent));
            }
            let changes = Vec::from(self.outbox.changes.take());
            send_flows(writer, &mut exporter, &changes).await?;
            if let Some(mark) = self.outbox.pong.take() {
                frames::write_message(writer, &Message::Pong(mark)).await?;
            }
            if is_ping_due {
                frames::write_message(writer, &Message::Ping(Mark { sent, copied })).await?;
                ping_at = sent + PING_EVERY;
            }

            orders.mark_unchanged();
            pass = pass.or_else(|| self.next_pass(copied, ages_at));
            let Some(Pass { began, since, part }) = &mut pass else {
                tokio::select! {
                    () = self.outbox.filled.notified() => {}
                    _ = orders.changed() => {}
                    () = sleep(ping_at.saturating_sub(clock())) => {}
                }
                continue;
            };
            let (duties, now) = (self.duties(), tick(clock()));
            let oldest = since.map(|since| now.since(tick(since.saturating_sub(OVERLAP))));
            let flows = match duties.serves || duties.contributes {
                true => replica.part(*part, |flow| {
                    oldest.is_none_or(|oldest| now.since(flow.last_seen) <= oldest)
                }),
                false => Ok(None),
            };
            if let Some(flows) = flows.map_err(io::Error::other)? {
                send_flows(writer, &mut exporter, &flows).await?;
                *part += 1;
                yield_now().await;
                continue;
            }
            if copied.replace(*began).is_none() {
                frames::write_message(writer, &Message::Copied).await?;
            }
            let ages_every = self.hub.shared.state().settings.ages_every;
            let took = if since.is_some() {
                clock() - *began
            } else {
                Duration::ZERO
            };
            (ages_at, ping_at) = (*began + ages_every.max(REST * took), Duration::ZERO);
            pass = None;
        }
    }

    /// `copied` is when the last one began.
    fn next_pass(&self, copied: Option<Duration>, ages_at: Duration) -> Option<Pass> {
        let began = clock();
        let is_due = match copied {
            // The owner's table goes second, since it must have the other's flows in it.
            None => self.has_dialled || self.has_copy.get(),
            Some(copied) => began >= ages_at || copied < self.duties().flush,
        };
        is_due.then_some(Pass {
            began,
            since: copied,
            part: 0,
        })
    }

    async fn receive(&self, reader: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        let replica = &self.hub.shared.replica;
        let (mut importer, mut confirmed) = (Importer::new(replica), None);
        loop {
            let silent = |_| io::Error::new(io::ErrorKind::TimedOut, "it has fallen silent");
            match timeout(SILENCE, frames::read(reader))
                .await
                .map_err(silent)??
            {
                Frame::Records(records) => {
                    let serves = self.duties().serves;
                    let changes = importer
                        .import(&records, !serves)
                        .map_err(io::Error::other)?;
                    if serves {
                        self.hub.queue(&changes, Some(self.peer));
                    }
                    yield_now().await;
                    continue;
                }
                Frame::Message(Message::Backends { names }) => {
                    (names.into_iter()).for_each(|(number, name)| importer.explain(number, name));
                    continue;
                }
                Frame::Message(Message::Copied) => {
                    if !self.has_copy.replace(true) && self.has_dialled {
                        replica.forget_doubted().map_err(io::Error::other)?;
                    }
                }
                Frame::Message(Message::Ping(mark)) => self.outbox.pong.set(Some(mark)),
                Frame::Message(Message::Pong(mark)) => {
                    confirmed = mark.copied;
                    self.report(|_, lag| {
                        (lag.last, lag.awaited_since) = (clock().saturating_sub(mark.sent), None);
                    });
                }
                Frame::Message(Message::Hello(_) | Message::Unknown) => continue,
            }
            self.outbox.filled.notify_one();
            if let Some(confirmed) = confirmed.filter(|_| self.has_copy.get()) {
                let is_synced = true;
                self.report(|progress, _| {
                    *progress = election::Stream {
                        is_synced,
                        confirmed,
                    }
                });
            }
        }
    }
}

async fn send_flows(
    writer: &mut (impl AsyncWrite + Unpin),
    exporter: &mut Exporter,
    changes: &[Change],
) -> io::Result<()> {
    for changes in changes.chunks(MAX_RECORDS) {
        let (names, records) = exporter.export(changes).map_err(io::Error::other)?;
        if !names.is_empty() {
            frames::write_message(writer, &Message::Backends { names }).await?;
        }
        frames::write_records(writer, &records).await?;
    }
    Ok(())
}
