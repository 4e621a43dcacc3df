//! SIGTERM and SIGINT.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::signal::unix::{Signal, SignalKind, signal};

use super::{Drainer, Trigger};
use crate::model::drain::Report;

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    signalled: Signalled,
}

/// Whether a signal has come. The handler itself sets it, so no request that is sent after a
/// signal can overtake it on the way through the runtime.
#[derive(Clone, Default)]
pub struct Signalled(Arc<AtomicBool>);

impl Signalled {
    pub fn get(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

impl Signals {
    pub fn install() -> io::Result<Self> {
        let signalled = Signalled::default();
        let watch = |kind: SignalKind| {
            let stream = signal(kind)?;
            signal_hook::flag::register(kind.as_raw_value(), signalled.0.clone())?;
            io::Result::Ok(stream)
        };
        Ok(Self {
            terminate: watch(SignalKind::terminate())?,
            interrupt: watch(SignalKind::interrupt())?,
            signalled,
        })
    }

    pub fn signalled(&self) -> Signalled {
        self.signalled.clone()
    }

    /// Waits for the next signal, and gives its name.
    pub async fn next(&mut self) -> &'static str {
        tokio::select! {
            _ = self.terminate.recv() => "SIGTERM",
            _ = self.interrupt.recv() => "SIGINT",
        }
    }
}

impl Drainer {
    /// Drains after a first signal. A second one ends the wait as the deadline would.
    pub async fn see_out(&self, signals: &mut Signals) -> Report {
        let run = self.begin(Trigger::Signal);
        tokio::select! {
            report = run.clone().wait() => return report,
            signal = signals.next() => tracing::warn!("got {signal}, a second signal: ending the wait"),
        }
        self.force_deadline();
        run.wait().await
    }
}
