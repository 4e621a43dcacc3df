//! The records of the node's sandboxes: which network namespace is which Pod's.
//!
//! Only a CNI call tells that, so the plugin writes a file for every Pod, selected or not. The files
//! are the truth, and the agent reads them again before each plan.

use std::{
    collections::{BTreeMap, HashSet},
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};

use super::files::{self, Dirs, FileError, Survives, cannot};

/// Where runtimes keep their sandboxes' network namespaces.
pub const NETNS_DIR: &str = "/var/run/netns";

static BOOT_ID: LazyLock<String> = LazyLock::new(|| {
    let text = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    text.unwrap_or_default().trim().into()
});

/// A Pod as its runtime names it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    /// Old runtimes do not tell it.
    pub uid: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sandbox {
    pub pod: PodRef,
    pub netns: Netns,
    pub interface: String,
    pub origin: Origin,
    pub recorded: SystemTime,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Origin {
    /// The plugin was called for the network of this name.
    Network(String),
    /// The Pod started without the plugin, and the agent found this address of its status there.
    Address(std::net::IpAddr),
}

/// One network namespace. After a restart of the node, its path may lead to another or to none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Netns {
    pub path: PathBuf,
    boot_id: String,
    inode: (u64, u64),
}

impl Netns {
    pub fn at(path: &Path) -> io::Result<Self> {
        let file = fs::metadata(path)?;
        Ok(Self {
            path: as_mounted(path),
            boot_id: BOOT_ID.clone(),
            inode: (file.dev(), file.ino()),
        })
    }

    pub fn exists(&self) -> bool {
        Self::at(&self.path).is_ok_and(|now| now == *self)
    }
}

/// `/var/run` leads to `/run` on a host, but not in the agent's container.
pub fn as_mounted(path: &Path) -> PathBuf {
    match path.strip_prefix("/run/netns") {
        Ok(name) => Path::new(NETNS_DIR).join(name),
        Err(_) => path.into(),
    }
}

/// By container id.
pub type Sandboxes = BTreeMap<String, Arc<Sandbox>>;

pub struct Records(PathBuf);

impl Records {
    pub fn of(dirs: &Dirs) -> Self {
        Self(dirs.sandboxes())
    }

    /// CNI's rule for a container id, under which it is safe as a file's name.
    pub fn is_id(id: &str) -> bool {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
        id.starts_with(|first: char| first.is_ascii_alphanumeric())
            && id.bytes().all(is_allowed)
            && id.len() <= 200
    }

    fn path(&self, id: &str) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }

    pub fn get(&self, id: &str) -> Option<Sandbox> {
        serde_json::from_slice(&fs::read(self.path(id)).ok()?).ok()
    }

    /// It makes no directory, so that nothing comes back after an uninstall. It does not sync,
    /// since no sandbox outlives a loss of power.
    pub fn put(&self, id: &str, sandbox: &Sandbox) -> Result<(), FileError> {
        let path = self.path(id);
        let json = serde_json::to_vec(sandbox).map_err(io::Error::from);
        let json = json.map_err(cannot("write", &path))?;
        files::replace(&path, json.as_slice(), 0o600, Survives::ProcessExit)
    }

    pub fn remove(&self, id: &str) -> Result<(), FileError> {
        files::remove(&self.path(id))
    }

    pub fn ids(&self) -> Result<Vec<String>, FileError> {
        let id = |path: &PathBuf| Some(path.file_name()?.to_str()?.strip_suffix(".json")?.into());
        Ok(files::list(&self.0)?.iter().filter_map(id).collect())
    }

    /// The sandboxes that exist. The records of others are removed, and those in `last` are not
    /// read again.
    pub fn read(&self, last: &Sandboxes) -> Result<Sandboxes, FileError> {
        let mut sandboxes = Sandboxes::new();
        for id in self.ids()? {
            let known = last.get(&id).filter(|sandbox| sandbox.netns.exists());
            match known
                .cloned()
                .map_or_else(|| self.load(&id), |old| Ok(Some(old)))?
            {
                Some(sandbox) => drop(sandboxes.insert(id, sandbox)),
                // One that stays costs only another look.
                None => drop(self.remove(&id)),
            }
        }
        // The plugin knows better than a search.
        let is_told = |sandbox: &Sandbox| matches!(sandbox.origin, Origin::Network(_));
        let told = sandboxes.values().filter(|sandbox| is_told(sandbox));
        let told: HashSet<PathBuf> = told.map(|sandbox| sandbox.netns.path.clone()).collect();
        sandboxes.retain(|_, sandbox| is_told(sandbox) || !told.contains(&sandbox.netns.path));
        Ok(sandboxes)
    }

    /// A file that cannot be read just now is an error, since its Pod must not lose its programs.
    fn load(&self, id: &str) -> Result<Option<Arc<Sandbox>>, FileError> {
        let path = self.path(id);
        let json = match fs::read(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.map_err(cannot("read", &path))?,
        };
        let sandbox = serde_json::from_slice::<Sandbox>(&json).ok();
        Ok(sandbox
            .filter(|sandbox| sandbox.netns.exists())
            .map(Arc::new))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn sandbox(namespace: &str, name: &str, uid: &str) -> Sandbox {
        Sandbox {
            pod: PodRef {
                namespace: namespace.into(),
                name: name.into(),
                uid: Some(uid.into()),
            },
            netns: Netns {
                path: Path::new(NETNS_DIR).join(uid),
                ..Netns::default()
            },
            interface: "eth0".into(),
            origin: Origin::Network("pods".into()),
            recorded: SystemTime::UNIX_EPOCH,
        }
    }

    #[test]
    fn a_record_counts_only_while_its_path_leads_to_the_same_namespace_in_the_same_boot() {
        let root = tempfile::tempdir().unwrap();
        let records = Records(root.path().join("sandboxes"));
        fs::create_dir(&records.0).unwrap();
        let netns = |id: &str| root.path().join(id);
        for id in ["alive", "gone", "replaced", "rebooted", "cut-off"] {
            fs::write(netns(id), "").unwrap();
            let mut record = sandbox("shop", id, id);
            record.netns = Netns::at(&netns(id)).unwrap();
            if id == "rebooted" {
                record.netns.boot_id = "another".into();
            }
            records.put(id, &record).unwrap();
        }
        fs::write(records.path("cut-off"), "").unwrap();
        let before = records.read(&Sandboxes::new()).unwrap();
        assert!(before.keys().eq(["alive", "gone", "replaced"]));

        fs::rename(netns("gone"), netns("replaced")).unwrap();
        assert!(records.read(&before).unwrap().keys().eq(["alive"]));
        assert_eq!(records.ids().unwrap(), ["alive"]);
    }

    #[test]
    fn both_spellings_of_the_namespaces_directory_are_one() {
        for path in ["/run/netns/cni-1", "/var/run/netns/cni-1"] {
            assert_eq!(as_mounted(path.as_ref()), Path::new("/var/run/netns/cni-1"));
        }
    }
}
