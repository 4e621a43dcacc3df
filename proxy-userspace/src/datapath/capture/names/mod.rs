//! Learns the addresses of names from the DNS answers that a Pod gets, before the Pod has them.
//!
//! The programs drop those answers. The agent sees them first on a packet socket, puts their
//! addresses in force, and then hands them on. With no agent an answer is late, and nothing leaks.
//!
//! - `server`, `tap`: the thread, and its sockets in each Pod
//! - `packets`, `fragments`, `streams`, `answer`: from packets to messages to addresses
//! - `learnt`, `journal`, `hosts`: what a Pod has learnt, on disk and in the trie

mod answer;
mod fragments;
mod hosts;
mod journal;
mod learnt;
mod packets;
mod server;
mod streams;
mod tap;

use std::{
    collections::{BTreeMap, HashSet},
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Instant,
};

use hosts::{Hosts, Trie};
use journal::Journal;
pub use learnt::{covers, is_name};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use packets::Interceptor;
use proxy_common::{capture::Owner, tunnel::PodId};
use server::{Client, Server, State};
use tap::Tap;

use super::{compile::Table, destinations::Destinations, gateways::GatewayIds, sandbox::Site};
use crate::{
    datapath::{
        error::{Doing, Error, absent},
        lock,
    },
    model::capture::Entry,
};

pub struct Names {
    directory: PathBuf,
    destinations: Destinations,
    servers: Arc<[IpAddr]>,
    /// These two are by the Pod's index.
    clients: BTreeMap<u16, Arc<Client>>,
    /// What the trie holds for Pods whose answers nobody reads.
    unattended: BTreeMap<u16, Table>,
    server: Server,
}

impl Names {
    /// `found` are the Pods' own tables in the trie.
    pub fn open(
        directory: &Path,
        destinations: Destinations,
        found: BTreeMap<Owner, Table>,
        servers: &[IpAddr],
    ) -> Result<Self, Error> {
        fs::create_dir_all(directory).doing(&format!("create {}", directory.display()))?;
        // Each Pod takes three sockets. If the limit stays, the Pods beyond it fail and say why.
        let _ = getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
        let found = found.into_iter();
        Ok(Self {
            directory: directory.to_owned(),
            destinations,
            servers: servers.into(),
            clients: BTreeMap::new(),
            unattended: (found.map(|(owner, table)| (owner.0 as u16, table))).collect(),
            server: Server::start().doing("start the thread for DNS answers")?,
        })
    }

    pub fn set_servers(&mut self, servers: &[IpAddr]) -> Result<(), Error> {
        if *self.servers == *servers {
            return Ok(());
        }
        let servers: Arc<[IpAddr]> = servers.into();
        for client in self.clients.values() {
            (client.tap.set_servers(&servers)).doing("filter a Pod's DNS answers")?;
            if let Some(state) = &mut *lock(&client.state) {
                state.interceptor.servers = servers.clone();
            }
        }
        self.servers = servers;
        Ok(())
    }

    /// Reads the Pod's answers from now on. With no `entries`, it goes by those of the journal.
    pub fn attend(
        &mut self,
        (index, id): (u16, PodId),
        site: &Site,
        entries: Option<&Arc<[Entry]>>,
        gateways: &GatewayIds,
    ) -> Result<(), Error> {
        if (self.clients.get(&index)).is_none_or(|client| client.tap.interface != site.interface) {
            self.stop(index);
            let name = format!("{:08x}-{}", id.0, site.sandbox.inode());
            let stored = Journal::open(self.directory.join(name))
                .doing("read the journal of a Pod's names")?;
            if entries.is_none() && stored.1.is_empty() {
                return Err(absent("journal")).doing("resume a Pod's names");
            }
            let open = || Tap::open(site.interface, &self.servers).doing("open a packet socket");
            let tap = site.sandbox.enter(open)?;
            let mut interceptor = Interceptor::default();
            interceptor.servers = self.servers.clone();
            let state = Mutex::new(Some(State {
                interceptor,
                hosts: Hosts::new(stored, self.take_trie(index), gateways),
                has_warned: false,
            }));
            self.clients.insert(index, Arc::new(Client { tap, state }));
            let outcome = self.update(index, site, entries, gateways);
            self.server.serve(self.clients.values());
            return outcome;
        }
        self.update(index, site, entries, gateways)
    }

    fn update(
        &self,
        index: u16,
        site: &Site,
        entries: Option<&Arc<[Entry]>>,
        gateways: &GatewayIds,
    ) -> Result<(), Error> {
        let Some(state) = &mut *lock(&self.clients[&index].state) else {
            return Ok(());
        };
        state.interceptor.addresses.clone_from(&site.addresses);
        entries.map_or(Ok(()), |entries| state.hosts.reconsider(entries, gateways))
    }

    /// Closes the sockets in the Pod, and returns its journal's path. Its addresses stay in force.
    pub fn stop(&mut self, index: u16) -> Option<PathBuf> {
        let client = self.clients.remove(&index)?;
        self.server.serve(self.clients.values());
        let hosts = lock(&client.state).take()?.hosts;
        let journal = hosts.journal().to_owned();
        self.unattended.insert(index, hosts.into_trie().written);
        Some(journal)
    }

    /// Stops, and removes all that the Pod has learnt.
    pub fn forget(&mut self, index: u16) -> Result<(), Error> {
        // One that cannot be removed now is left for the next agent.
        let _ = self.stop(index).map(fs::remove_file);
        let mut trie = self.take_trie(index);
        trie.clear().inspect_err(|_| {
            self.unattended.insert(index, trie.written);
        })
    }

    /// Removes the journals of Pods that left while no agent ran, or whose namespace vanished.
    pub fn remove_journals_except(&self, kept: &HashSet<PodId>) -> Result<(), Error> {
        let action = &format!("tidy {}", self.directory.display());
        for file in fs::read_dir(&self.directory).doing(action)? {
            let file = file.doing(action)?;
            let name = file.file_name();
            let id = name.to_str().and_then(|name| name.split_once('-'));
            let id = id.and_then(|(id, _)| u32::from_str_radix(id, 16).ok());
            if id.is_some_and(|id| !kept.contains(&PodId(id))) {
                fs::remove_file(file.path()).doing(action)?;
            }
        }
        Ok(())
    }

    pub fn expire(&mut self, now: Instant) -> Result<(), Error> {
        if !self.server.is_running() {
            self.server = Server::start().doing("start the thread for DNS answers")?;
            self.server.serve(self.clients.values());
        }
        let mut outcome = Ok(());
        for client in self.clients.values() {
            if let Some(state) = &mut *lock(&client.state) {
                state.has_warned = false;
                state.interceptor.expire(now);
                outcome = outcome.and(state.hosts.expire());
            }
        }
        outcome
    }

    fn take_trie(&mut self, index: u16) -> Trie {
        Trie {
            destinations: self.destinations.clone(),
            owner: Owner::pod(index),
            written: self.unattended.remove(&index).unwrap_or_default(),
        }
    }
}

#[cfg(test)]
mod tests;
