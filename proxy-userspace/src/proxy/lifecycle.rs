//! From the start of a gateway to its exit.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use tokio::{
    net::TcpListener,
    task::{self, JoinError, JoinSet},
};
use tokio_util::sync::CancellationToken;
use tracing::{error, info, warn};

use super::{
    Pod, floating,
    http::{self, Checks, Routes},
    pod::PortClash,
    reconciler::Reconciler,
    shedding::{self, ServingLabel},
    state::Gateway,
    targets::Targets,
    tenants::Tenants,
};
use crate::{
    config::{self, Edits},
    datapath::{self, Datapath},
    drain::{ShutdownTasks, Signals, termination_message},
    floating::{KeyError, Member, Settings},
    k8s::{self, Cluster},
    model::{drain::RESET_COST, handover::ExitReport, settings::Config},
    net::dns::Resolver,
};

pub struct Options {
    pub config: PathBuf,
    pub listen: SocketAddr,
    /// Where only the checks are served.
    pub checks_listen: Option<SocketAddr>,
    /// What a caller outside the Pod must show to learn of the Services.
    pub status_key: Option<String>,
    pub serving_label: Option<ServingLabel>,
    pub datapath: datapath::Options,
    pub cluster: k8s::Options,
    /// Empty means the addresses of the default route's interface.
    pub pod_ips: Vec<IpAddr>,
    pub keep_dataplane: bool,
    /// Never start from the mounted file, which may be stale.
    pub await_config_map: bool,
    pub termination_log: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(config::Error),
    #[error("{}: {clash}", path.display())]
    PortClash { path: PathBuf, clash: PortClash },
    #[error("floating.keyFile: {0}")]
    Key(#[from] KeyError),
    #[error("cannot serve the floating addresses: {0}")]
    Floating(io::Error),
    #[error(transparent)]
    Datapath(#[from] datapath::Error),
    #[error("cannot serve HTTP on {address}: {cause}; choose another address with {flag}")]
    Listen {
        flag: &'static str,
        address: SocketAddr,
        cause: io::Error,
    },
    #[error("stopped before the ConfigMap gave a config")]
    NoConfigMap,
    #[error("cannot handle signals: {0}")]
    Signals(io::Error),
    #[error("a part of the gateway has failed, and forwarding stays in place: {0}")]
    Task(JoinError),
    /// The cause has been logged, and the drain's report after it.
    #[error("the data plane was not removed")]
    NotRemoved,
}

/// Runs a gateway until a signal ends it.
pub async fn run(options: Options) -> Result<(), Error> {
    let mut signals = Signals::install().map_err(Error::Signals)?;
    let started = start(&options, &signals).await?;
    let gateway = started.gateway;

    let (stop_edits, closing) = (CancellationToken::new(), CancellationToken::new());
    let routes = Routes::new(gateway.clone(), options.status_key, closing.clone());
    let mut tasks = JoinSet::new();
    tasks.spawn(http::serve(started.listener, routes, closing.clone()));
    if let Some(listener) = started.checks_listener {
        let checks = Checks::new(gateway.clone());
        tasks.spawn(http::serve(listener, checks, closing.clone()));
    }
    if let Some(label) = options.serving_label {
        tokio::spawn(shedding::follow(gateway.clone(), label));
    }
    tasks.spawn(started.reconciler.run(started.edits, stop_edits.clone()));
    gateway.drainer.allow_for_resets(RESET_COST);
    let shutdown_tasks = ShutdownTasks::start(&gateway.drainer);

    let exit = tokio::select! {
        exit = await_exit(&gateway, &mut signals, options.keep_dataplane) => exit,
        Some(Err(panic)) = tasks.join_next() => return Err(Error::Task(panic)),
        () = floating::follow(gateway.clone()) => {
            return Err(Error::Floating(io::Error::other("one of its threads has ended")));
        }
    };
    if let Some(report) = &exit.report {
        termination_message::write(report, &options.termination_log);
    }

    stop_edits.cancel();
    // First, since flows that a standby takes over must not be reset.
    let member = gateway.floating.clone();
    (task::spawn_blocking(move || member.leave()).await).map_err(Error::Task)?;
    // SIGKILL may be near, so the resets wait for nothing.
    let reset = match exit.keeps_dataplane {
        true => None,
        false => Some(blocking(&gateway, Datapath::reset_all).await?),
    };
    // The reconciler ends first, so that no edit attaches the data plane again.
    tasks.join_next().await;
    let result = match reset {
        Some(reset) => remove(&gateway, reset).await,
        None => Ok(()),
    };
    let _ = blocking(&gateway, Datapath::finish_flow_log).await;
    closing.cancel();
    while tasks.join_next().await.is_some() {}
    shutdown_tasks.finish().await;
    exit.report.iter().for_each(termination_message::log);
    result
}

struct Started {
    gateway: Arc<Gateway>,
    listener: TcpListener,
    checks_listener: Option<TcpListener>,
    reconciler: Reconciler,
    edits: Edits,
}

/// Fails for a bad config first, then for missing privilege, and attaches only after all else
/// has worked. Nothing is served yet, so it may block.
async fn start(options: &Options, signals: &Signals) -> Result<Started, Error> {
    let (path, address) = (&options.config, options.listen);
    let edits = config::follow(path);
    let loaded = config::load(path);
    let mut pod = Pod::new(&options.pod_ips, address).with_checks(options.checks_listen);
    let cluster = Cluster::new(options.cluster.clone());
    let mut stored: Option<Config> = cluster.stored_config(path).await;
    while options.await_config_map && stored.is_none() {
        if signals.signalled().get() {
            return Err(Error::NoConfigMap);
        }
        warn!("the ConfigMap has given no valid config, and --await-config-map is set");
        tokio::time::sleep(Duration::from_secs(1)).await;
        stored = cluster.stored_config(path).await;
    }
    let stored = stored.or_else(|| cluster.cached_config());
    let config = match stored.filter(|config| options.await_config_map || pod.check(config).is_ok())
    {
        Some(stored) => stored,
        None => loaded.clone().map_err(Error::Config)?,
    };
    pod.check(&config).map_err(|clash| Error::PortClash {
        path: path.clone(),
        clash,
    })?;
    let floating = Settings::load(&config, path)?;
    datapath::check_privilege()?;
    // Before the port, which the owner may hold too.
    let ownership = datapath::Ownership::take(options.cluster.pod.as_deref())?;

    let (listener, bound) = listen(address, "--listen")?;
    let checks = (options.checks_listen).map(|address| listen(address, "--checks-listen"));
    let (checks_listener, checks_bound) = checks.transpose()?.unzip();
    pod = Pod::new(&options.pod_ips, bound).with_checks(checks_bound);
    if !bound.ip().is_unspecified() && !bound.ip().to_canonical().is_loopback() {
        warn!("--listen {bound} leaves loopback out, so `outfall drain` cannot begin a drain");
    }

    let tenants = Tenants::new(options.datapath.host_network && cluster.is_in_pod());
    let pods = tenants.directory.clone();
    let targets = Targets::new(Resolver::system(), tenants);
    targets.prepare(&config).await;
    let resolved = targets.resolve(&config, &pod);
    let plan = resolved.plan.clone();
    let datapath = Datapath::start(ownership, options.datapath.clone(), plan, pods)?;
    let datapath = Arc::new(datapath);
    let member = Arc::new(Member::new(
        datapath.replica(),
        options.cluster.node.clone(),
    ));
    member.configure(floating).map_err(Error::Floating)?;
    pod.follow(&datapath);
    if pod.ips.get().is_empty() {
        warn!("the Pod's address is unknown, so no drain can tell who answers; set --pod-ip");
    }
    info!(
        version = %env!("CARGO_PKG_VERSION"),
        listen = %bound,
        pod_ips = ?pod.ips.get(),
        interfaces = ?datapath.interfaces(),
        "started"
    );

    cluster.follow();
    let edits = cluster.with_config_map(path, &loaded, &config, edits);
    let gateway = Gateway::new(pod, datapath, member, cluster, config, signals.signalled());
    let gateway = Arc::new(gateway);
    Ok(Started {
        reconciler: Reconciler::new(gateway.clone(), targets, resolved, path.clone()).await,
        gateway,
        listener,
        checks_listener,
        edits,
    })
}

fn listen(address: SocketAddr, flag: &'static str) -> Result<(TcpListener, SocketAddr), Error> {
    let bound = http::bind(address)
        .and_then(|listener| listener.local_addr().map(|bound| (listener, bound)));
    bound.map_err(|cause| Error::Listen {
        flag,
        address,
        cause,
    })
}

struct Exit {
    report: Option<ExitReport>,
    keeps_dataplane: bool,
}

/// Waits for a signal, and then for a drain, unless the data plane goes to the next process.
async fn await_exit(gateway: &Gateway, signals: &mut Signals, keep: bool) -> Exit {
    let signal = signals.next().await;
    info!("got {signal}");
    if keep {
        floating::move_first(gateway, signals).await;
        return exit_at_once(gateway).await;
    }
    let report = gateway.drainer.hand_over_or_drain(signals).await;
    if matches!(report, ExitReport::HandedOver(_)) {
        floating::move_first(gateway, signals).await;
    }
    Exit {
        keeps_dataplane: matches!(report, ExitReport::HandedOver(_)),
        report: Some(report),
    }
}

/// The exit under `--keep-dataplane`.
async fn exit_at_once(gateway: &Gateway) -> Exit {
    let keeps_dataplane = !gateway.drainer.handover().network_goes().await;
    if keeps_dataplane {
        info!("forwarding stays in place for a successor");
    } else {
        info!("the Pod is deleted and its network goes with it, so no successor can come");
    }
    // Only a hook can have drained.
    let drain = gateway.drainer.state();
    let ended = drain.draining && drain.progress.is_none();
    Exit {
        report: drain.last_report.filter(|_| ended).map(ExitReport::from),
        keeps_dataplane,
    }
}

async fn remove(gateway: &Gateway, reset: Result<usize, datapath::Error>) -> Result<(), Error> {
    match blocking(gateway, Datapath::remove).await?.and(reset) {
        Ok(0) => info!("removed the data plane"),
        Ok(reset) => warn!(
            reset,
            "reset the open connections and removed the data plane"
        ),
        Err(cause) => {
            error!("cannot remove the data plane: {cause}; run `outfall cleanup`");
            return Err(Error::NotRemoved);
        }
    }
    Ok(())
}

async fn blocking<T: Send + 'static>(
    gateway: &Gateway,
    work: fn(&Datapath) -> T,
) -> Result<T, Error> {
    let datapath = gateway.datapath.clone();
    let done = task::spawn_blocking(move || work(&datapath));
    done.await.map_err(Error::Task)
}
