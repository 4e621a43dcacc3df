//! Asks the name servers in turn for the addresses of one complete name.
//!
//! They are never raced or reordered, or a public fallback's NXDOMAIN could outrun cluster DNS. But
//! one that has fallen silent gets only a short head start, so that it does not delay every name.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use hickory_resolver::{net::NetError, proto::rr::Name};
use tokio::time::{Instant, timeout_at};

use super::{
    conf::Conf,
    server::{Reply, Server},
};

/// How long a server has before the next is asked too. Its answer counts until `timeout`.
const HEAD_START: Duration = Duration::from_secs(2);
const SILENT_HEAD_START: Duration = Duration::from_millis(50);
/// The wait for the last server, if all are silent.
const SILENT_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Servers {
    servers: Vec<Arc<Server>>,
    timeout: Duration,
}

impl Servers {
    pub fn new(conf: &Conf) -> Result<Self, NetError> {
        let server = |address: &_| Server::new(*address, conf).map(Arc::new);
        Ok(Self {
            servers: conf.servers.iter().map(server).collect::<Result<_, _>>()?,
            timeout: conf.timeout,
        })
    }

    /// The replies for IPv4 and IPv6, from the first server that knows either.
    pub async fn ask(&self, name: Name) -> [Reply; 2] {
        let (began, name) = (Instant::now(), &name);
        let mut failure = [(); 2].map(|()| Reply::Silence("no name server answers".into()));
        let mut open = FuturesUnordered::new();
        let (mut winner, mut any_is_alive) = (None, false);
        'turns: for (turn, server) in self.servers.iter().enumerate() {
            let is_silent = server.is_silent_on(name);
            if is_silent {
                server.probe(name);
            }
            any_is_alive |= !is_silent;
            let is_last = turn + 1 == self.servers.len();
            let wait = match (is_last, is_silent) {
                (false, false) => HEAD_START.min(self.timeout),
                (false, true) => SILENT_HEAD_START,
                (true, _) if any_is_alive => self.timeout,
                (true, _) => SILENT_TIMEOUT,
            };
            let until = Instant::now() + wait;
            open.push(async move { (turn, server.ask(name).await) });
            while let Ok(Some((from, replies))) = timeout_at(until, open.next()).await {
                if replies.iter().any(Reply::is_conclusive) {
                    winner = Some((from, replies));
                    break 'turns;
                }
                // An error outranks silence, since it may be this one domain's.
                if matches!(failure[0], Reply::Silence(_)) {
                    failure = replies;
                }
                if from == turn && !is_last {
                    break;
                }
            }
        }
        let (passed, replies) = winner.unwrap_or((self.servers.len(), failure));
        for server in &self.servers[..passed] {
            server.note_no_answer(name, began);
        }
        replies
    }
}
