//! A rolling update of two proxies under load, played as Kubernetes would play it.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::{
    Config, Host, Lab, Load, PATIENCE, Proxy, Scope, Signal, Stats, TARGET_PORT,
    traffic::RunningLoad,
};

const TICK: Duration = Duration::from_millis(50);
const QUIET_PERIOD: &str = "1s";
/// How much later than the proxies' node the clients' node stops routing to an old proxy.
const SKEW: Duration = Duration::from_millis(400);

/// What an old proxy's preStop hook does.
#[derive(Clone, Copy, Debug)]
pub enum Hook {
    Drain,
    /// Waits this long, after which the proxy stops at once.
    Sleep(Duration),
}

#[derive(Clone, Copy, Debug)]
pub struct Roll {
    pub hook: Hook,
    /// For each old proxy, how long the balancer goes on routing to it after its deletion.
    pub lags: [Duration; 2],
    /// The load goes on until the roll is over and it has opened this many connections.
    pub connections: u64,
    pub per_second: u32,
    pub long_for: Duration,
}

/// What a roll tells its observer.
pub enum Event<'a> {
    Step(String),
    /// Comes often. `waiting` holds what a drain under way waits for.
    Progress {
        stats: Stats,
        waiting: &'a [Wait],
    },
}

#[derive(Clone, Debug)]
pub struct Wait {
    pub reason: String,
    pub detail: String,
}

#[derive(Debug)]
pub struct Rolled {
    pub stats: Stats,
    /// Each drain's outcome.
    pub outcomes: Vec<String>,
}

struct Rollout<'a> {
    lab: &'a Lab,
    load: &'a RunningLoad,
    observer: &'a mut dyn FnMut(Event),
}

impl Roll {
    pub fn run(&self, mut observer: impl FnMut(Event)) -> Rolled {
        let lab = Lab::new();
        let _server = lab.target.echo(TARGET_PORT);
        let config = lab
            .config()
            .set("drain.quietPeriod", QUIET_PERIOD)
            .set("drain.giveUpAfter", "30s");
        let mut proxies = Vec::from(lab.start_proxies::<2>(&config));
        let load = Load {
            workers: 16,
            per_second: Some(self.per_second),
            long: 20,
            long_for: self.long_for,
            patience: Duration::from_secs(5),
            most_lost: self.connections,
            ..Load::to(lab.front())
        }
        .start(&lab.client);

        let mut rollout = Rollout {
            lab: &lab,
            load: &load,
            observer: &mut observer,
        };
        rollout.say(format!(
            "{} and {} carry the load",
            proxies[0].name(),
            proxies[1].name()
        ));
        rollout.await_connections(self.connections / 10);
        let mut outcomes = Vec::new();
        for lag in self.lags {
            rollout.surge(&mut proxies, &config);
            let old = proxies.remove(0);
            outcomes.extend(rollout.retire(&old, &proxies, self.hook, lag));
        }
        // The new proxies must also show that they serve on their own.
        let opened = load.stats().opened;
        rollout.await_connections(self.connections.max(opened + self.connections / 20));
        Rolled {
            stats: load.stop(),
            outcomes,
        }
    }
}

fn hosts(proxies: &[Proxy]) -> Vec<&Host> {
    proxies.iter().map(|proxy| &**proxy).collect()
}

impl Rollout<'_> {
    fn say(&mut self, step: String) {
        (self.observer)(Event::Step(step));
    }

    fn tick(&mut self, waiting: &[Wait]) {
        (self.observer)(Event::Progress {
            stats: self.load.stats(),
            waiting,
        });
        thread::sleep(TICK);
    }

    fn await_connections(&mut self, count: u64) {
        let start = Instant::now();
        while self.load.stats().opened < count {
            assert!(
                start.elapsed() < 4 * PATIENCE,
                "the load is stuck: {:?}",
                self.load.stats()
            );
            self.tick(&[]);
        }
    }

    fn surge(&mut self, proxies: &mut Vec<Proxy>, config: &Config) {
        let new = self.lab.start_proxy(config);
        self.say(format!("{} is ready and joins the balancer", new.name()));
        proxies.push(new);
        self.lab.balancer.route(&hosts(proxies));
    }

    /// Deletes a Pod. Its end and the balancer's update race, as they do in a cluster.
    fn retire(&mut self, old: &Proxy, rest: &[Proxy], hook: Hook, lag: Duration) -> Option<String> {
        let name = old.name();
        self.say(format!(
            "{name} is deleted; the balancer will take {lag:?} to notice"
        ));
        let balancer = &self.lab.balancer;
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(lag.saturating_sub(SKEW));
                balancer.route_for(Scope::Proxies, &hosts(rest));
                thread::sleep(SKEW);
                balancer.route(&hosts(rest));
            });
            let start = Instant::now();
            let outcome = match hook {
                Hook::Drain => Some(self.drain(old)),
                Hook::Sleep(length) => {
                    while start.elapsed() < length {
                        self.tick(&[]);
                    }
                    old.kill();
                    None
                }
            };
            old.unplug();
            let how = outcome
                .as_ref()
                .map_or("its sleep is over".into(), |outcome| {
                    format!("its drain ended {outcome}")
                });
            self.say(format!(
                "{name} is gone after {:.1?}: {how}",
                start.elapsed()
            ));
            outcome
        })
    }

    fn drain(&mut self, proxy: &Proxy) -> String {
        let hook = proxy.spawn_cli(&["drain", "--json"]);
        let start = Instant::now();
        while hook.is_running() {
            assert!(
                start.elapsed() < 4 * PATIENCE,
                "the drain outlasts its deadline"
            );
            let drain = proxy.get("/drain").json();
            let waits = drain["progress"]["waiting"]
                .as_array()
                .into_iter()
                .flatten();
            let waits = waits.map(|wait| Wait {
                reason: text(&wait["reason"]),
                detail: text(&wait["detail"]),
            });
            self.tick(&waits.collect::<Vec<_>>());
        }
        let report = hook.wait().json();
        proxy.signal(Signal::SIGTERM);
        let exit = proxy.wait_for_exit();
        assert!(exit.success(), "a drained proxy ended with {exit}");
        text(&report["outcome"])
    }
}

fn text(value: &serde_json::Value) -> String {
    value
        .as_str()
        .expect("a text in the proxy's answer")
        .to_owned()
}
