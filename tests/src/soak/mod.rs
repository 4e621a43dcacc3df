//! Seeded faults under mixed traffic.
//!
//! A [`Rig`] is one proxy with `clients` in several `lanes`. `faults` are inflicted on it one at a
//! time, `outage` says what each may cost, and `audit` and `footprint` check the run.
//! Beside it, the floating addresses of a `group` go through moves and crashes.

mod audit;
mod clients;
mod counts;
mod faults;
mod footprint;
mod group;
mod lanes;
mod outage;
mod report;
mod rig;
mod setup;

use std::{fmt::Debug, panic, thread, time::Duration};

pub use faults::Fault;
pub use lanes::Lane;
pub use report::Report;
pub use rig::Rig;
pub use setup::Setup;

/// The faults that one process lives through.
pub const GENTLE: [Fault; 5] = [
    Fault::Reload,
    Fault::BadReload,
    Fault::CarrierFlap,
    Fault::InterfaceFlap,
    Fault::CancelledDrain,
];

/// The faults that replace the process.
pub const HARSH: [Fault; 9] = [
    Fault::Kill,
    Fault::KillInStart,
    Fault::KillInReload,
    Fault::KillInWrites,
    Fault::KillInDrain,
    Fault::KillInMigration,
    Fault::Upgrade,
    Fault::Resize,
    Fault::OtherLayout,
];

const LANES: [Lane; 7] = [
    Lane::lasting(50),
    Lane::PASSING,
    Lane::REQUESTS,
    Lane::ANSWERS,
    Lane::DATAGRAMS,
    Lane::EXACT_TCP,
    Lane::EXACT_UDP,
];
/// So few that ports and slots are used many times over, and can all be taken at the end.
const SOURCE_PORTS: u16 = 512;
/// Large enough that a closed flow keeps its slot until its port comes round, as a target in
/// TIME_WAIT needs.
const TABLES: [u32; 2] = [2560, 3072];

const LONGEST_REST: Duration = Duration::from_millis(1500);

/// Runs for `length`, or for as long as it takes to inflict each fault. `harsh` is [`HARSH`]
/// but in a control. `tell` hears of each fault, and when it came.
pub fn run(
    length: Duration,
    seed: u64,
    harsh: &[Fault],
    tell: impl Fn(Duration, &dyn Debug) + Sync,
) -> Report {
    thread::scope(|scope| {
        let group = scope.spawn(|| group::run(length, seed, &tell));
        let mut report = run_proxy(length, seed, harsh, |time, fault| tell(time, &fault));
        let group = group.join();
        let group = group.unwrap_or_else(|cause| panic::resume_unwind(cause));
        let failures = group.failures.iter();
        (report.failures).extend(failures.map(|failure| format!("the group: {failure}")));
        report.group = Some(group);
        report
    })
}

/// A restart would hide a leak in the process, so the last third has only gentle faults.
fn run_proxy(
    length: Duration,
    seed: u64,
    harsh: &[Fault],
    tell: impl Fn(Duration, Fault),
) -> Report {
    let mut rig = Rig::start(Setup::new(&LANES, SOURCE_PORTS, TABLES), seed, false);
    let attachments = rig.proxy.tc_attachments("eth0").len();
    rig.play(&[harsh, &GENTLE].concat(), length * 2 / 3, &tell);
    rig.play(&GENTLE, Duration::ZERO, &tell);
    let warm = rig.sample();
    rig.play(&GENTLE, length, &tell);
    rig.stop_traffic();
    rig.check_footprint(warm, attachments);
    rig.fill();
    rig.report
}

impl Rig {
    /// Deals `deck` in shuffled rounds: one in full, and more until the run is `until` old.
    fn play(&mut self, deck: &[Fault], until: Duration, tell: &impl Fn(Duration, Fault)) {
        let (mut deck, mut random) = (deck.to_vec(), self.random.fork());
        for round in 0.. {
            random.shuffle(&mut deck);
            for &fault in &deck {
                if round > 0 && self.began.elapsed() >= until {
                    return;
                }
                tell(self.began.elapsed(), fault);
                self.inflict(fault);
                thread::sleep(LONGEST_REST.mul_f64(random.f64()));
                self.sample();
            }
        }
    }
}
