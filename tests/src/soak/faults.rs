//! What is done to the proxy. Each fault ends with a proxy that is ready.

use std::{net::SocketAddr, thread, time::Duration};

use serde::Serialize;

use super::{
    Rig,
    outage::Outage,
    rig::{READY, START_PATIENCE},
    setup::PROBE_PORTS,
};
use crate::{
    Conversation, PATIENCE, Proxy, Signal, eventually,
    net::{anywhere, dial},
    wait::poll_for,
};

pub(super) const APPLIED: &str = "applied the edited config";
const REFUSED: &str = "keeping the last good config";

/// A kill that comes too late for its job is tried again, this many times in all.
const TRIES: u32 = 10;
/// The kernel may announce a change of carrier this much later.
const CARRIER_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Fault {
    /// SIGKILL, and no process for up to 4 s, which outlasts the cache of next hops.
    Kill,
    /// SIGKILL for the proxy, and for its successor before that is ready.
    KillInStart,
    /// SIGKILL after the proxy has begun to work on an edit, and before it has finished.
    KillInReload,
    /// The same, but only once the datapath shows a part of the edit.
    KillInWrites,
    KillInDrain,
    /// SIGKILL for a successor with another `limits.flows` or layout, before it is ready.
    KillInMigration,
    /// SIGTERM under `--keep-dataplane`, and a successor.
    Upgrade,
    /// The same, with another `limits.flows`.
    Resize,
    /// The same, to a build with another map layout, or back from it.
    OtherLayout,
    Reload,
    /// An edit that is refused, and then a good one.
    BadReload,
    /// The node's end of the proxy's link goes down.
    CarrierFlap,
    /// The proxy's own end goes down, which takes its routes too.
    InterfaceFlap,
    CancelledDrain,
    /// For controls: a kill after which the successor finds no datapath.
    Wipe,
}

impl Rig {
    pub fn inflict(&mut self, fault: Fault) {
        self.compare_totals();
        let landed = (0..TRIES).any(|misses| {
            let landed = self.attempt(fault, misses);
            self.report.late_kills += u64::from(!landed);
            self.compare_totals();
            landed
        });
        *self.report.faults.entry(fault).or_default() += u64::from(landed);
        self.maps.extend(self.proxy.maps().iter().map(|map| map.id));
    }

    /// False if a kill came too late for the job that it was meant for.
    fn attempt(&mut self, fault: Fault, misses: u32) -> bool {
        // Drawn apart, so that a retry does not change the faults that follow.
        let turn = self.report.faults.values().sum::<u64>() * u64::from(TRIES) + u64::from(misses);
        let mut random = fastrand::Rng::with_seed(self.report.seed ^ (turn << 32));
        let share = random.f64();
        // A job writes to the datapath at its end, so half of the kills aim there.
        let moment = match random.bool() {
            true => 0.1 + 0.9 * share,
            false => 0.8 + 0.2 * share,
        } * 0.85_f64.powi(misses.cast_signed());
        let up_to = |seconds: f64| Duration::from_secs_f64(seconds * share);

        let mut landed = true;
        match fault {
            Fault::Reload => self.reload(),
            Fault::BadReload => {
                let refused = self.edit(&self.config().set("limits.flaws", 1), REFUSED);
                eventually("the edit is refused", || refused(&self.proxy));
                self.reload();
            }
            Fault::CarrierFlap | Fault::InterfaceFlap => self.flap(fault, up_to(1.5)),
            Fault::CancelledDrain => {
                self.drain_for(up_to(1.5));
                assert_eq!(self.proxy.request("DELETE", "/drain").status, 200);
                eventually("it is ready", || self.proxy.get("/readyz").status == 200);
            }
            Fault::Kill => {
                self.proxy.kill();
                thread::sleep(up_to(4.0 * share));
            }
            Fault::KillInStart => {
                self.proxy.kill();
                landed = self.kill_in_start(self.costs.start.mul_f64(moment));
            }
            Fault::KillInReload => landed = self.kill_in_reload(moment),
            Fault::KillInWrites => landed = self.kill_in_writes(share),
            Fault::KillInDrain => {
                self.drain_for(up_to(1.0));
                self.proxy.kill();
            }
            Fault::Upgrade => self.terminate(),
            Fault::Resize => landed = self.migrate(true, None),
            Fault::OtherLayout => landed = self.migrate(false, None),
            Fault::KillInMigration => landed = self.migrate(random.bool(), Some(moment)),
            Fault::Wipe => {
                self.proxy.kill();
                self.proxy.cli(&["cleanup"]).success();
            }
        }
        let process_stays = super::GENTLE.contains(&fault);
        if !process_stays && !self.proxy.is_running() {
            self.costs.start = self.start_successor();
        }
        landed
    }

    pub(super) fn reload(&mut self) {
        let before = self.proxy.processor_time();
        let applied = self.next_edition();
        eventually("the edit is applied", || applied(&self.proxy));
        self.costs.reload = self.proxy.processor_time() - before;
    }

    fn next_edition(&mut self) -> impl Fn(&Proxy) -> bool + use<> {
        self.setup.edition = self.setup.edition.wrapping_add(1);
        self.edit(&self.config(), APPLIED)
    }

    fn terminate(&self) {
        self.proxy.signal(Signal::SIGTERM);
        assert!(self.proxy.wait_for_exit().success(), "a clean exit");
    }

    fn drain_for(&self, time: Duration) {
        assert_eq!(self.proxy.request("POST", "/drain").status, 202);
        thread::sleep(time);
        assert_eq!(self.proxy.get("/readyz").status, 503, "it drains");
    }

    /// Kills the proxy when its own clock shows `time`, or else when it is `done`.
    fn kill_at(&self, time: Duration, done: impl Fn(&Proxy) -> bool) -> bool {
        let due = || (self.proxy.processor_time() >= time || done(&self.proxy)).then_some(());
        poll_for(START_PATIENCE, Duration::from_millis(2), due).expect("the proxy does its job");
        self.proxy.kill();
        !done(&self.proxy)
    }

    fn kill_in_start(&mut self, time: Duration) -> bool {
        self.proxy.launch(self.launch());
        self.kill_at(time, |proxy| proxy.log().contains(READY))
    }

    fn kill_in_reload(&mut self, moment: f64) -> bool {
        let time = self.proxy.processor_time() + self.costs.reload.mul_f64(moment);
        let applied = self.next_edition();
        self.kill_at(time, applied)
    }

    fn kill_in_writes(&mut self, share: f64) -> bool {
        let applied = self.next_edition();
        let ports = self.setup.new_ports();
        let port = ports.start + (ports.len() as f64 * share) as u16;
        let (proxy, to) = (&self.proxy, self.proxy.at(port));
        self.lab.client.run(|| {
            let listens = || dial(anywhere(to), to, PATIENCE).ok();
            let stream = poll_for(PATIENCE, Duration::from_micros(300), listens);
            proxy.kill();
            stream.expect("the edit's new port listens").reset();
        });
        !applied(proxy)
    }

    fn migrate(&mut self, resize: bool, kill: Option<f64>) -> bool {
        self.terminate();
        if resize {
            self.setup.tables.reverse();
        } else {
            self.setup.next_layout ^= true;
        }
        self.clients.gate().set(Some(Outage::Migration));
        let cost = self.costs.migration;
        let landed = kill.is_none_or(|moment| self.kill_in_start(cost.mul_f64(moment)));
        let cost = self.start_successor();
        self.clients.gate().set(None);
        if kill.is_none() {
            self.costs.migration = cost;
        }
        let (wanted, metrics) = (self.setup.tables[0], self.proxy.metrics());
        let size = metrics.count("outfall_flows_capacity", &[]);
        if size != u64::from(wanted) {
            self.fail(format!("the table holds {size} flows, not {wanted}"));
        }
        landed
    }

    fn flap(&self, fault: Fault, time: Duration) {
        let (side, device) = match fault {
            Fault::CarrierFlap => (self.lab.node(), self.proxy.name()),
            _ => (&**self.proxy, "eth0"),
        };
        side.set_sysctl(&format!("ipv6/conf/{device}/keep_addr_on_down"), "1");
        self.clients.gate().set(Some(Outage::Link));
        side.ip(&format!("link set {device} down"));
        thread::sleep(time);
        side.ip(&format!("link set {device} up"));
        if fault == Fault::InterfaceFlap {
            self.proxy.link().route_by_default();
        }
        thread::sleep(CARRIER_DELAY);
        let balancer = &self.lab.balancer;
        for front in [balancer.at(PROBE_PORTS[0]), balancer.at6(PROBE_PORTS[1])] {
            eventually("forwarding is back", || self.forwards(front));
        }
        eventually("every Service is up", || {
            let status = self.proxy.status();
            let mut services = status["services"].as_array().into_iter().flatten();
            services.all(|service| service["state"] != "down")
        });
        self.clients.gate().set(None);
    }

    fn forwards(&self, front: SocketAddr) -> bool {
        let stream = self.lab.client.try_connect(front);
        stream.is_ok_and(|stream| stream.echo(1, 100).and_then(|()| stream.finish()).is_ok())
    }
}
