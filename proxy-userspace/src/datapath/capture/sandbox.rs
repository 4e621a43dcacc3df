//! A Pod's network namespace, and its interface there.
//!
//! An open file or socket keeps a namespace alive. So a [`Sandbox`] holds only the path, and an
//! [`Interface`] is dropped after each visit.

use std::{
    fs::{self, File},
    io,
    net::IpAddr,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    panic,
    path::{Path, PathBuf},
    thread,
};

use nix::sched::{CloneFlags, setns};

use crate::{
    datapath::{
        error::{Doing, Error, absent},
        kernel::Framing,
        network::{Link, Netlink},
    },
    model::capture::Pod,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sandbox {
    path: PathBuf,
    interface: String,
    /// The file's device and inode. They change when the namespace is unmounted or replaced.
    identity: (u64, u64),
}

/// What a visit has shown.
#[derive(PartialEq, Eq)]
pub struct Site {
    pub sandbox: Sandbox,
    /// Its index.
    pub interface: u32,
    pub mtu: u32,
    pub addresses: Vec<IpAddr>,
}

pub struct Interface {
    pub netlink: Netlink,
    pub link: Link,
    /// The global ones, with the primary one of each family first.
    pub addresses: Vec<IpAddr>,
}

impl Site {
    pub fn new(sandbox: Sandbox, interface: &Interface) -> Self {
        Self {
            sandbox,
            interface: interface.link.index,
            mtu: interface.link.mtu,
            addresses: interface.addresses.clone(),
        }
    }
}

impl Sandbox {
    pub fn find(path: &Path, interface: &str) -> Result<Self, Error> {
        let action = format!("find the network namespace {}", path.display());
        let identity = identity(path).doing(&action)?;
        Ok(Self {
            path: path.to_owned(),
            interface: interface.to_owned(),
            identity,
        })
    }

    pub fn inode(&self) -> u64 {
        self.identity.1
    }

    pub fn is_at(&self, pod: &Pod) -> bool {
        self.path == pod.netns && self.interface == pod.interface
    }

    /// By whatever path it was found.
    pub fn is_same(&self, other: &Self) -> bool {
        self.identity == other.identity && self.interface == other.interface
    }

    pub fn exists(&self) -> bool {
        identity(&self.path).is_ok_and(|identity| identity == self.identity)
    }

    /// Runs `work` in the namespace, on a thread of its own. Sockets that it opens stay there.
    pub fn enter<T: Send>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        let action = &format!("enter the network namespace {}", self.path.display());
        let inside = || {
            self.join().doing(action)?;
            work()
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, inside);
            (thread.doing(action)?.join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
        })
    }

    fn join(&self) -> io::Result<()> {
        if identity(Path::new("/proc/thread-self/ns/net"))? == self.identity {
            return Err(io::Error::other("it is the node's, and no Pod's"));
        }
        let mut options = File::options();
        let file = (options.read(true).custom_flags(libc::O_NONBLOCK)).open(&self.path)?;
        let opened = file.metadata()?;
        if (opened.dev(), opened.ino()) != self.identity {
            return Err(absent("such namespace any more"));
        }
        Ok(setns(file, CloneFlags::CLONE_NEWNET)?)
    }

    /// `None` if the namespace has no interface of that name.
    pub fn visit(&self) -> Result<Option<Interface>, Error> {
        let mut netlink = self.enter(Netlink::open)?;
        let mut links = netlink.links()?.into_iter();
        let Some(link) = links.find(|link| link.name == self.interface) else {
            return Ok(None);
        };
        let addresses = (netlink.addresses()?.into_iter())
            .filter(|assigned| assigned.interface == link.index && assigned.global)
            .map(|assigned| assigned.address)
            .collect();
        Ok(Some(Interface {
            netlink,
            link,
            addresses,
        }))
    }

    /// The interface, if the programs can run on it.
    pub fn interface(&self) -> Result<Interface, Error> {
        let fault = match self.visit()? {
            Some(interface) if interface.link.framing == Framing::Ethernet => return Ok(interface),
            Some(_) => io::Error::other("it is no Ethernet device"),
            None => absent("such interface"),
        };
        let (name, path) = (&self.interface, self.path.display());
        Err(fault).doing(&format!("attach to {name} in {path}"))
    }
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::metadata(path).map(|file| (file.dev(), file.ino()))
}
