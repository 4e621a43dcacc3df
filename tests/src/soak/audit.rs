//! The checks at the end of a run: losses, counters, and what was left behind.

use std::{collections::VecDeque, io, net::TcpStream};

use super::{
    Rig,
    faults::APPLIED,
    lanes::Shape,
    report::{Comparison, Report},
    setup::{CLOSING_PROBE_PORTS, PROBE_PORTS},
};
use crate::{
    Config, Conversation, PATIENCE, eventually,
    net::{anywhere, dial},
    traffic::echo_datagram,
    wait::{PAUSE, poll_for},
};

impl Rig {
    /// Ends the traffic, and checks the run.
    pub fn finish(mut self) -> Report {
        self.stop_traffic();
        self.report
    }

    pub(super) fn stop_traffic(&mut self) {
        self.report.seconds = self.began.elapsed().as_secs();
        for lane in self.setup.lanes.clone() {
            if lane.shape == Shape::Streams(None) {
                let what = format!("the active count of {}", lane.name);
                self.settle(&what, lane.clients.into(), |rig| {
                    rig.proxy.active(lane.name)
                });
            }
        }
        self.clients.stop();
        // Established TCP flows keep their long time-out, so one that is stuck shows.
        let hasty = self.config().set("timeouts.udp", "1s");
        self.apply(&hasty.set("timeouts.tcpHandshake", "1s"));
        self.settle("the count of live flows", 0, Self::live_flows);
        self.settle("a scan of the table", 0, |rig| {
            let flows = rig.proxy.get("/flows").json();
            flows["total"].as_u64().expect("a total")
        });
        self.compare_totals();
        self.compare_counters();
    }

    fn apply(&self, config: &Config) {
        let applied = self.edit(config, APPLIED);
        eventually("the edit is applied", || applied(&self.proxy));
    }

    fn live_flows(&self) -> u64 {
        self.proxy.metrics().count("outfall_flows", &[])
    }

    /// Notes a failure unless `read` comes to give `expected`.
    pub(super) fn settle(&mut self, what: &str, expected: u64, read: impl Fn(&Self) -> u64) {
        if poll_for(PATIENCE, 5 * PAUSE, || {
            (read(self) == expected).then_some(())
        })
        .is_none()
        {
            self.fail(format!("{what} is {}, not {expected}", read(self)));
        }
    }

    fn compare_counters(&mut self) {
        let metrics = self.proxy.metrics();
        let lanes = self.setup.lanes.clone();
        for (lane, counts) in lanes.iter().zip(self.clients.lane_counts()) {
            let service = lane.name;
            if counts.verified_bytes == 0 {
                self.fail(format!("{service} carried nothing"));
            }
            for (cause, count) in &counts.lost {
                self.fail(format!("{service} lost {count} ({cause})"));
            }
            for (&(name, label), &clients) in &counts.expected {
                let series = format!("{name} {service} {}", label.1);
                let gateway = metrics.count(name, &[("service", service), label]);
                if !clients.contains(gateway) {
                    self.fail(format!("{series} is {gateway}; clients count {clients}"));
                }
                self.report.counters.push(Comparison {
                    series,
                    gateway,
                    clients,
                });
            }
            self.report.lanes.insert(service, counts);
        }
    }

    /// Takes every source port towards every target at once, and with them every slot of the
    /// table. A leaked one shows as a refusal, whatever the proxy's own figures say.
    pub(super) fn fill(&mut self) {
        let (ports, table) = (u64::from(self.setup.source_ports), self.setup.tables[0]);
        let tcp = CLOSING_PROBE_PORTS.into_iter().chain(PROBE_PORTS);
        let groups = (tcp.map(|port| (port, true))).chain(PROBE_PORTS.map(|port| (port, false)));
        let (mut held, mut live) = (VecDeque::<Vec<TcpStream>>::new(), 0);
        for ((port, is_tcp), family) in groups.zip([0, 1].into_iter().cycle()) {
            let config = self.setup.lone_probe(&self.lab, family);
            self.apply(&config.set("timeouts.udp", "1h"));
            if live + ports > table.into() {
                let oldest = held.pop_front().expect("the table holds all UDP ports");
                oldest.into_iter().for_each(TcpStream::reset);
                live -= ports;
                self.settle("the count of live flows", live, Self::live_flows);
            }
            let (client, to) = (&self.lab.client, self.proxy.at(port));
            let taken: io::Result<()> = if is_tcp {
                let open = |seed| {
                    let stream = dial(anywhere(to), to, PATIENCE)?;
                    stream.echo(seed, 1).map(|()| stream)
                };
                let streams: io::Result<_> = client.run(|| (0..ports).map(open).collect());
                streams.map(|streams| held.push_back(streams))
            } else {
                // All are bound before the first is dropped, so no two share a port.
                let sockets: Vec<_> = (0..ports).map(|_| client.udp(to)).collect();
                sockets
                    .iter()
                    .try_for_each(|socket| echo_datagram(socket, 1, 1))
            };
            if let Err(error) = taken {
                return self.fail(format!("a port or slot behind {to} has leaked: {error}"));
            }
            live += ports;
            self.settle("the count of live flows", live, Self::live_flows);
            self.report.refilled_ports += ports;
            self.report.refilled_slots = self.report.refilled_slots.max(live);
        }
    }
}
