//! Finds the sandboxes of Pods that started without the plugin, by the addresses in their status.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant, SystemTime},
};

use nix::sched::{CloneFlags, setns};
use tracing::debug;

use super::{
    files::{self, FileError},
    sandbox::{NETNS_DIR, Netns, Origin, PodRef, Sandbox, Sandboxes},
    view::{Key, Pod},
};

/// How often a search that has found nothing is made again.
const RETRY: Duration = Duration::from_secs(5);

/// An address in a network namespace.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub netns: Netns,
    pub interface: String,
    pub address: IpAddr,
}

/// The addresses sought, and the namespaces in which they may be.
type Question = (Vec<IpAddr>, Vec<PathBuf>);

#[derive(Default)]
pub struct Search {
    /// The namespaces that the runtime is tearing down. Their Pods still show an address.
    ended: BTreeSet<PathBuf>,
    last: Option<(Question, Instant)>,
}

impl Search {
    pub fn pass_over(&mut self, netns: PathBuf) {
        self.ended.retain(|path| path.exists());
        self.ended.insert(netns);
    }

    /// The new sandboxes, each with an id for its record.
    pub fn run(
        &mut self,
        pods: &[(&Key, &Arc<Pod>)],
        known: &Sandboxes,
    ) -> Result<Sandboxes, FileError> {
        if pods.is_empty() {
            return Ok(Sandboxes::new());
        }
        let taken = BTreeSet::from_iter(known.values().map(|sandbox| &sandbox.netns.path));
        let mut paths = files::list(NETNS_DIR.as_ref())?;
        paths.retain(|path| !taken.contains(path) && !self.ended.contains(path));
        let sought = pods
            .iter()
            .flat_map(|(_, pod)| pod.addresses.iter().copied());
        let question = (sought.collect(), paths);
        if (self.last.as_ref()).is_some_and(|(last, at)| *last == question && at.elapsed() < RETRY)
        {
            return Ok(Sandboxes::new());
        }
        let sightings = look_into(&question.1);
        self.last = Some((question, Instant::now()));
        Ok(pair(pods, &sightings, SystemTime::now()))
    }
}

/// A Pod that was placed wrongly would lend its identity to another. So an address counts only if
/// one Pod shows it and one namespace has it.
pub fn pair(pods: &[(&Key, &Arc<Pod>)], sightings: &[Sighting], now: SystemTime) -> Sandboxes {
    let place = |&(key, pod): &(&Key, &Arc<Pod>)| {
        let is_its_own = |sighting: &&Sighting| pod.addresses.contains(&sighting.address);
        let mut own = sightings.iter().filter(is_its_own);
        let first = own.next()?;
        let beside = Vec::from_iter(sightings.iter().filter(|other| other.netns == first.netns));
        let is_there = |pod: &Pod| {
            beside
                .iter()
                .any(|other| pod.addresses.contains(&other.address))
        };
        let claimants = pods.iter().filter(|(_, pod)| is_there(pod)).count();
        if claimants > 1 || own.any(|other| other.netns != first.netns) {
            return None;
        }
        let sandbox = Sandbox {
            pod: PodRef {
                namespace: key.namespace.clone(),
                name: key.name.clone(),
                uid: Some(pod.uid.clone()),
            },
            netns: first.netns.clone(),
            interface: first.interface.clone(),
            origin: Origin::Address(first.address),
            recorded: now,
        };
        Some((format!("found-{}", pod.uid), Arc::new(sandbox)))
    };
    pods.iter().filter_map(place).collect()
}

/// It takes a thread of its own, which may end in any namespace.
fn look_into(paths: &[PathBuf]) -> Vec<Sighting> {
    let look = |path: &PathBuf| {
        let report = |cause: &io::Error| debug!("cannot look into {}: {cause}", path.display());
        enter_and_list(path).inspect_err(report).unwrap_or_default()
    };
    let joined =
        thread::scope(|scope| scope.spawn(|| paths.iter().flat_map(look).collect()).join());
    joined.unwrap_or_default()
}

fn enter_and_list(path: &Path) -> io::Result<Vec<Sighting>> {
    let netns = Netns::at(path)?;
    setns(File::open(path)?, CloneFlags::CLONE_NEWNET)?;
    let sighting = |entry: nix::ifaddrs::InterfaceAddress| {
        let socket = entry.address?;
        let v4 = socket.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        Some(Sighting {
            netns: netns.clone(),
            address: v4.or(socket.as_sockaddr_in6().map(|v6| v6.ip().into()))?,
            interface: entry.interface_name,
        })
    };
    Ok(nix::ifaddrs::getifaddrs()?.filter_map(sighting).collect())
}
