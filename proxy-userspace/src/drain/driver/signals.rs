//! Where the exit begins: SIGTERM or SIGINT, and the choice between a handover and a drain.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::warn;

use super::{Drainer, Trigger};
use crate::model::{drain::Report, handover::ExitReport};

impl Drainer {
    /// What a proxy with a datapath does after its first signal. Returns once it may exit.
    pub async fn hand_over_or_drain(&self, signals: &mut Signals) -> ExitReport {
        let cluster = &self.0.cluster;
        if self.is_hook_waiting() {
            warn!("the grace period has ended before the preStop hook: ending the wait");
            self.cap_deadline(Instant::now());
        } else if let Some(next) = self.handover().next_process(Trigger::Signal).await {
            // A drain that somebody began ends here, and takes its marker with it.
            let _ = self.cancel();
            return ExitReport::to(next);
        } else if cluster.facts().grace_is_unknown() {
            warn!("kubelet may be evicting the Pod or shutting down: ending the wait");
            self.cap_deadline(Instant::now());
        }
        cluster.recheck_pod();
        self.drain_to_end(signals).await.into()
    }

    /// Drains after a first signal. A second one ends the wait as the deadline would.
    pub async fn drain_to_end(&self, signals: &mut Signals) -> Report {
        let run = self.begin(Trigger::Signal);
        tokio::select! {
            report = run.clone().wait() => return report,
            signal = signals.next() => warn!("got {signal}, a second signal: ending the wait"),
        }
        self.force_deadline();
        run.wait().await
    }
}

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
