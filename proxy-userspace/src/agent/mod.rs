//! The agent of one node: it has the packets of selected Pods wrapped for their group's proxies.
//!
//! Its `view` of the API and the `sandbox` records that the `cni` plugin writes are joined into
//! `members`, of which `plan` makes the node's plan. The `reconciler` applies that, and then answers
//! the plugin on the `socket`. While it cannot, the plugin goes by the `waiting` list.

pub mod cni;
mod coverage;
mod files;
pub(crate) mod health;
mod members;
mod message;
pub mod plan;
mod reconciler;
mod sandbox;
mod search;
mod socket;
mod taint;
#[cfg(test)]
mod tests;
mod uninstall;
pub mod view;
mod waiting;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{Arc, atomic::Ordering, mpsc},
};

use ipnet::IpNet;
use kube::Client;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
    task::{JoinError, spawn_blocking},
};
use tokio_util::sync::CancellationToken;
use tracing::info;

pub use self::{cni::install::Installation, files::Dirs, members::Identity, view::Key};
use self::{
    health::Health,
    reconciler::{Job, Reconciler},
    view::View,
};
use crate::{datapath, net::server};

pub struct Options {
    pub node: String,
    pub keys_secret: Key,
    /// Its own. Without it, no exit cleans the node.
    pub daemon_set: Option<Key>,
    pub dns_service: Key,
    pub dns_servers: Vec<IpAddr>,
    pub cluster_cidrs: Vec<IpNet>,
    pub listen: SocketAddr,
    pub installation: Installation,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {0}")]
    Listen(SocketAddr, #[source] io::Error),
    #[error("cannot handle signals")]
    Signals(#[source] io::Error),
    #[error("a part of the agent has stopped")]
    Stopped(#[from] JoinError),
    #[error(transparent)]
    File(#[from] files::FileError),
    #[error(transparent)]
    Config(#[from] cni::config_dir::Error),
    #[error(transparent)]
    Datapath(#[from] datapath::Error),
}

/// Runs until SIGTERM or SIGINT. Plugin, programs and files stay, unless its DaemonSet is deleted.
pub async fn run(client: Client, options: Options) -> Result<(), Error> {
    let mut terminate = signal(SignalKind::terminate()).map_err(Error::Signals)?;
    let mut interrupt = signal(SignalKind::interrupt()).map_err(Error::Signals)?;
    let (installation, health) = (&options.installation, Arc::<Health>::default());
    let dirs = &installation.entry.dirs;
    let _claim = dirs.claim()?;
    // At once, since the lookups of captured Pods wait for it.
    let capture = reconciler::open_capture(dirs)?;
    let listener =
        server::bind(options.listen).map_err(|cause| Error::Listen(options.listen, cause))?;
    tokio::spawn(server::serve(
        listener,
        health.clone(),
        CancellationToken::new(),
    ));
    info!(node = options.node, "listening on {}", options.listen);

    let view = view::watches::start(&client, &options, health.clone());
    let own = options.daemon_set.as_ref();
    let is_deleted = own.map(|own| uninstall::watch_for_deletion(&client, own));
    let (jobs, queue) = mpsc::channel();
    tokio::spawn(report_changes(view.clone(), jobs.clone()));
    let node = options.node.clone();
    tokio::spawn(taint::lift(
        client.clone(),
        node,
        view.clone(),
        health.clone(),
    ));
    let server = socket::Server {
        client,
        view: view.clone(),
        jobs: jobs.clone(),
        health: health.clone(),
    };
    tokio::spawn(server.serve(socket::bind(&dirs.socket())?));

    let settings = plan::Settings {
        own_namespace: options.keys_secret.namespace,
        cluster_cidrs: options.cluster_cidrs,
        dns_servers: options.dns_servers,
    };
    let reconciler = Reconciler::new(dirs.clone(), capture, settings, health.clone());
    // Each thread cancels it by ending, also by a panic.
    let stop = CancellationToken::new();
    let (guard, seen) = (stop.clone().drop_guard(), view.clone());
    let reconciling = spawn_blocking(move || (reconciler.run(&queue, &seen), guard).0);
    let (installer, until) = (installation.clone(), stop.clone());
    let installing = spawn_blocking(move || {
        let _guard = until.drop_guard_ref();
        installer.keep(&health, &until);
    });

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        () = stop.cancelled() => {}
    }
    stop.cancel();
    // The installer may take a moment, in which lookups are still served.
    let installed = installing.await;
    let _ = jobs.send(Job::Stop);
    let capture = installed.and(reconciling.await)?;
    if is_deleted.is_some_and(|flag| flag.load(Ordering::Relaxed)) {
        info!("the DaemonSet is deleted, so the node is cleaned");
        // CRI-O tears a Pod down with the config that it was set up with, and so needs the program.
        let is_cri_o =
            (view.borrow().own_node.values()).any(|node| node.runtime.starts_with("cri-o"));
        uninstall::clean(installation, Ok(capture), is_cri_o)?;
    }
    Ok(())
}

/// Cleans a node on which no agent runs, and says whether its CNI config had the entry. If not, the
/// directory may be the wrong one. The program then stays, since no Pod would start without it.
pub fn uninstall(installation: &Installation, keeps_program: bool) -> Result<bool, Error> {
    let dirs = &installation.entry.dirs;
    let _claim = dirs.claim()?;
    let was_chained = cni::config_dir::is_chained(&installation.conf_dir)?;
    let capture = reconciler::open_capture(dirs);
    uninstall::clean(installation, capture, keeps_program || !was_chained)?;
    Ok(was_chained)
}

async fn report_changes(mut view: watch::Receiver<View>, jobs: mpsc::Sender<Job>) {
    while view.changed().await.is_ok() && jobs.send(Job::Replan).is_ok() {}
}
