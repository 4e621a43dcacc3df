//! On each node, a session with an open transaction and a run of pgbench.

use std::cell::Cell;

use outfall_tests::{cluster::until, eventually_eq};

use super::scene::{ADDRESS, Scene};
use crate::operator::postgres::{self, LastingBench, Session};

struct Client {
    node: String,
    session: Session,
    bench: LastingBench,
}

pub struct Clients {
    clients: Vec<Client>,
    /// How many rows each session has written.
    steps: Cell<usize>,
}

impl Client {
    /// Of the database's connections from the network, as they are now.
    fn backends(&self, column: &str, condition: &str) -> Vec<String> {
        // A transaction would keep its first view of them.
        self.session.query("select pg_stat_clear_snapshot()");
        self.session.query(&format!(
            "select {column} from pg_stat_activity where client_addr is not null and {condition}"
        ))
    }
}

impl Clients {
    pub fn start(scene: &Scene) -> Self {
        postgres::make_pgbench_tables(&scene.clients[0], scene.database);
        let setup = Session::open(&scene.clients[0], scene.database);
        setup.query("create table steps (node text)");
        drop(setup);
        let clients = scene.clients.iter().map(|pod| Client {
            node: pod.node.clone(),
            session: Session::open(pod, scene.database),
            bench: LastingBench::start(pod, scene.database),
        });
        let clients = Self {
            clients: clients.collect(),
            steps: Cell::new(0),
        };
        for client in &clients.clients {
            client.session.query("begin");
        }
        clients.work("the start");
        clients
    }

    /// Each session writes a row, each connection of pgbench makes progress, and the database sees
    /// them all come from the floating address.
    #[track_caller]
    pub fn work(&self, after: &str) {
        println!("the clients work after {after}");
        for Client { node, session, .. } in &self.clients {
            session.query(&format!("insert into steps values ('{node}')"));
        }
        self.steps.set(self.steps.get() + 1);
        let observer = &self.clients[0];
        let now = observer.session.query("select clock_timestamp()").remove(0);
        let busy = format!("application_name = 'pgbench' and query_start > '{now}'");
        until("every connection of pgbench has sent a statement", || {
            (self.clients.iter()).for_each(|client| client.bench.assert_no_error());
            observer.backends("pid", &busy).len() == self.clients.len() * LastingBench::CONNECTIONS
        });
        let all = vec![ADDRESS.to_string(); self.clients.len() * (1 + LastingBench::CONNECTIONS)];
        eventually_eq("the database sees one address", all, || {
            observer.backends("host(client_addr)", "true")
        });
    }

    /// Ends the work on one node. Its rows appear to the others only now.
    #[track_caller]
    pub fn finish_on(&mut self, node: &str) {
        let index = self.clients.iter().position(|client| client.node == node);
        let Client { session, bench, .. } = self.clients.remove(index.unwrap());
        let rows = format!("select node from steps where node = '{node}'");
        let other = self.clients.first().map(|client| &client.session);
        assert!(other.is_none_or(|other| other.query(&rows).is_empty()));
        session.query("commit");
        assert_eq!(
            other.unwrap_or(&session).query(&rows).len(),
            self.steps.get()
        );
        println!("pgbench made {} transactions on {node}", bench.finish());
        drop(session);
        // A node that goes off with a connection open would leave it to the database for good.
        if let Some(observer) = self.clients.first() {
            let left = self.clients.len() * (1 + LastingBench::CONNECTIONS);
            eventually_eq("its connections are closed", left, || {
                observer.backends("pid", "true").len()
            });
        }
    }

    #[track_caller]
    pub fn finish(mut self) {
        while let Some(client) = self.clients.first() {
            self.finish_on(&client.node.clone());
        }
    }
}
