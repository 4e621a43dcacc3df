//! On a routed fabric, a routing daemon tells the network where the addresses are.
//!
//! The owner keeps a host route for each in a table that the daemon exports. Netlink calls block,
//! so a thread holds the routes, and they go when it ends.

use std::{net::IpAddr, sync::mpsc, thread, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::{sync::oneshot, time::sleep};

use super::Outcome;
use crate::{datapath::HostRoutes, model::floating::AddressLink};

/// How long the daemon is given to export the routes, and how often they are checked.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The first tries are quick, since the device of a process that has just ended is soon gone.
const RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(10))
    .with_max_delay(CHECK_INTERVAL)
    .without_max_times();

#[derive(Default)]
pub struct Routes {
    thread: Option<mpsc::Sender<Request>>,
}

struct Request {
    table: u32,
    addresses: Vec<IpAddr>,
    reply: oneshot::Sender<Outcome>,
}

impl Routes {
    /// Never returns: it puts back what someone else removes.
    pub async fn announce(&mut self, table: u32, links: &[AddressLink], report: &impl Fn(Outcome)) {
        let (mut backoff, mut is_reported) = (RETRY.build(), false);
        loop {
            if let Err(problem) = self.set(table, links).await {
                report(Err(problem));
                is_reported = false;
                sleep(backoff.next().unwrap_or(CHECK_INTERVAL)).await;
                continue;
            }
            sleep(CHECK_INTERVAL).await;
            if !is_reported {
                report(Ok(()));
                (backoff, is_reported) = (RETRY.build(), true);
            }
        }
    }

    pub fn withdraw(&mut self) {
        self.thread = None;
    }

    async fn set(&mut self, table: u32, links: &[AddressLink]) -> Outcome {
        let thread = match &mut self.thread {
            Some(thread) => thread,
            none => none.insert(spawn()?),
        };
        let (reply, outcome) = oneshot::channel();
        let request = Request {
            table,
            addresses: links.iter().map(|link| link.address).collect(),
            reply,
        };
        // A request that cannot be sent is dropped, and so is its `reply`.
        let _ = thread.send(request);
        outcome.await.unwrap_or_else(|_| {
            self.withdraw();
            Err("the thread that held the host routes has ended".into())
        })
    }
}

fn spawn() -> Result<mpsc::Sender<Request>, String> {
    let (sender, requests) = mpsc::channel::<Request>();
    let serve = move || {
        let mut routes = HostRoutes::default();
        for request in requests {
            let outcome = routes.set(request.table, &request.addresses);
            // Nobody waits if the announcement has been replaced meanwhile.
            let _ = request
                .reply
                .send(outcome.map_err(|error| error.to_string()));
        }
    };
    let spawned = thread::Builder::new()
        .name("host-routes".into())
        .spawn(serve);
    spawned.map_err(|cause| format!("cannot start a thread for the host routes: {cause}"))?;
    Ok(sender)
}
