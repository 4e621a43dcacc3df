//! From the start of an API proxy to its exit.

use std::{
    convert::Infallible,
    io,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    net::TcpListener,
    runtime::Handle,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    audit::Audit,
    connection, first_config,
    metrics::Metrics,
    reload::Reloader,
    routes::Routes,
    setup::Setup,
    state::{self, Proxy, Traffic},
};
use crate::{
    config::{self, Format},
    drain::{Drainer, ShutdownTasks, Signals, termination_message},
    k8s::{self, Cluster},
    model::{api_proxy::ApiConfig, drain::Report, status::ConfigStatus},
    net::server,
};

const TICK: Duration = Duration::from_millis(20);
/// After a deadline: for watches to end, and for the last audit lines.
const EXIT_GRACE: Duration = Duration::from_millis(500);

pub struct Options {
    pub config: PathBuf,
    pub listen: SocketAddr,
    pub health_listen: SocketAddr,
    pub cluster: k8s::Options,
    pub pod_ips: Vec<IpAddr>,
    pub termination_log: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(config::Error),
    /// The config names a file that cannot be used.
    #[error("{}: {cause}", path.display())]
    Files { path: PathBuf, cause: String },
    #[error("cannot listen on {0}: {2}; choose another address with {1}")]
    Listen(SocketAddr, &'static str, io::Error),
    #[error("cannot handle signals: {0}")]
    Signals(io::Error),
    #[error("stdout did not take the last {0} lines of the audit log, and they are lost")]
    Audit(u32),
}

/// Serves until a signal and a drain end it. It needs a runtime with worker threads.
///
/// The health port is served on `health_runtime`. Behind the requests of a busy proxy, kubelet's
/// probes would time out, and it would kill the proxy for being busy.
pub async fn run(options: Options, health_runtime: &Handle) -> Result<(), Error> {
    let mut signals = Signals::install().map_err(Error::Signals)?;
    allow_many_sockets();
    let Some(proxy) = start(&options, &mut signals).await? else {
        return Ok(());
    };
    let (listen, api) = bind(options.listen, "--listen")?;
    let (health_listen, health) = {
        // A socket is polled by the runtime in which it was made.
        let _entered = health_runtime.enter();
        bind(options.health_listen, "--health-listen")?
    };
    let accepting = tokio::spawn(connection::accept(api, proxy.clone()));
    let (routes, never) = (Routes::new(proxy.clone()), CancellationToken::new());
    health_runtime.spawn(server::serve(health, routes, never));
    let shutdown_tasks = ShutdownTasks::start(&proxy.drainer);
    info!(
        version = %env!("CARGO_PKG_VERSION"),
        %listen,
        %health_listen,
        mode = %proxy.setup().config.mode(),
        upstream = %proxy.setup().upstream,
        "started"
    );

    let exit_report = leave(&proxy, &mut signals, accepting).await.into();
    termination_message::write(&exit_report, &options.termination_log);
    shutdown_tasks.finish().await;
    let _ = timeout(EXIT_GRACE, proxy.audit.flush()).await;
    termination_message::log(&exit_report);
    match proxy.audit.unwritten() + proxy.audit.pending() {
        0 => Ok(()),
        lines => Err(Error::Audit(lines)),
    }
}

fn bind(address: SocketAddr, flag: &'static str) -> Result<(SocketAddr, TcpListener), Error> {
    let bound = server::bind(address).and_then(|listener| Ok((listener.local_addr()?, listener)));
    bound.map_err(|cause| Error::Listen(address, flag, cause))
}

/// `None` if a signal comes before the config does.
async fn start(options: &Options, signals: &mut Signals) -> Result<Option<Arc<Proxy>>, Error> {
    let path = &options.config;
    let (edits, loaded) = (config::follow(path), ApiConfig::load(path));
    let cluster = Cluster::new(options.cluster.clone());
    let config = if cluster.has_config_map() {
        let (_, health) = bind(options.health_listen, "--health-listen")?;
        tokio::select! {
            stored = first_config::await_stored(&cluster, path, health) => stored,
            _ = signals.next() => return Ok(None),
        }
    } else {
        loaded.clone().map_err(Error::Config)?
    };
    let folder = path.parent().unwrap_or(Path::new(""));
    let setup = Setup::new(config, folder, None).map_err(|cause| {
        let path = path.clone();
        Error::Files { path, cause }
    })?;
    if setup.config.health_check.is_some() && options.pod_ips.is_empty() {
        warn!("the proxy's address is unknown, so no drain can tell who answers; set --pod-ip");
    }
    cluster.follow();
    let edits = cluster.with_config_map(path, &loaded, &*setup.config, edits);
    let (traffic, pod_ips) = (Arc::<Traffic>::default(), options.pod_ips.clone());
    let drainer = Drainer::new(
        traffic.clone(),
        pod_ips.clone(),
        state::plan(&setup.config),
        cluster.clone(),
    );
    let config_status = ConfigStatus {
        hash: setup.config.hash(),
        ..ConfigStatus::default()
    };
    let proxy = Arc::new(Proxy {
        pod_ips,
        started: Instant::now(),
        setup: Arc::new(setup).into(),
        config_status: config_status.into(),
        traffic,
        closing: Default::default(),
        exiting: CancellationToken::new(),
        signalled: signals.signalled(),
        drainer,
        cluster,
        audit: Audit::to_stdout(),
        metrics: Metrics::new(),
    });
    let limits = proxy.limits();
    if limits != proxy.setup().config.limits {
        let (connections, requests) = (limits.connections, limits.requests);
        warn!(
            connections,
            requests, "the limit on open files lowers the config's limits"
        );
    }
    tokio::spawn(Reloader::new(proxy.clone(), folder.to_owned()).run(edits));
    Ok(Some(proxy))
}

/// Waits for a signal, and then until the proxy may exit.
async fn leave(proxy: &Proxy, signals: &mut Signals, accepting: JoinHandle<Infallible>) -> Report {
    info!("got {}", signals.next().await);
    let (config, drainer) = (proxy.setup().config.clone(), &proxy.drainer);
    drainer.cap_deadline(Instant::now() + config.drain.deadline);
    proxy.cluster.recheck_pod();
    if timeout(config.shutdown_delay, signals.next()).await.is_ok() {
        warn!("got a second signal: ending the wait");
        drainer.cap_deadline(Instant::now());
    }
    // Where routing is tested, it can come back, and the proxy serves to its last instant.
    if config.health_check.is_none() {
        accepting.abort();
    }
    let report = tokio::select! {
        report = drainer.drain_to_end(signals) => report,
        never = close_once_unrouted(proxy) => match never {},
    };
    accepting.abort();
    proxy.closing.send_replace(true);
    proxy.exiting.cancel();
    let emptied = async {
        while proxy.traffic.connections.get() > 0 {
            sleep(TICK).await;
        }
    };
    let _ = timeout(EXIT_GRACE, emptied).await;
    report
}

/// Not before every node has let go, or a client that reconnects could come straight back.
async fn close_once_unrouted(proxy: &Proxy) -> Infallible {
    loop {
        sleep(TICK).await;
        let now = proxy.drainer.is_unrouted_and_quiet();
        if (proxy.closing).send_if_modified(|closing| std::mem::replace(closing, now) != now) && now
        {
            info!("nothing is routed here: ending watches, followed logs and idle connections");
        }
    }
}

/// Each request in flight takes a socket on either side.
fn allow_many_sockets() {
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    if let Err(cause) = raised {
        warn!("cannot raise the limit on open files: {cause}");
    }
}
