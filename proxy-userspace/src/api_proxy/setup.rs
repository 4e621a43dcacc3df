//! A config, and what is made of the files that it names.

use std::{
    fs::File,
    io::{ErrorKind, Read},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use hyper::{Uri, header::HeaderValue};

use super::{
    tls::{ClientCas, ServerTls},
    token,
    upstream::{self, Pool},
};
use crate::{
    model::api_proxy::{ApiConfig, Auth},
    net::tls::Trust,
};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const FILE_BYTES: u64 = 4 << 20;
/// A token file that changed less long ago may still be being written.
const SETTLE_TIME: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Setup {
    pub config: Arc<ApiConfig>,
    pub upstream: Uri,
    pub server_tls: FromFiles<ServerTls>,
    pub pool: FromFiles<Pool>,
    /// `None` in mode `noauth`.
    pub impersonator: Option<Impersonator>,
}

/// What it takes to act for a caller.
#[derive(Clone)]
pub struct Impersonator {
    pub client_cas: FromFiles<ClientCas>,
    /// The proxy's own `Authorization` header.
    pub bearer: FromFiles<HeaderValue>,
}

/// A value that is made of files, and made again when they change.
#[derive(Clone)]
pub struct FromFiles<T> {
    pub value: T,
    /// The config's key, for messages.
    key: &'static str,
    paths: Vec<PathBuf>,
    contents: Arc<[Vec<u8>]>,
    make: fn(&[Vec<u8>]) -> Result<T, String>,
}

/// Why a part cannot be made. The text names the key, the file and the cause.
struct Fault {
    text: String,
    is_missing: bool,
}

impl From<Fault> for String {
    fn from(fault: Fault) -> Self {
        fault.text
    }
}

/// Checks the files that a config names, as a start would. Those that do not exist may be in the
/// Pod only, so they are not refused, and the result tells of them.
pub fn check_files(config: &ApiConfig, folder: &Path) -> Result<Vec<String>, String> {
    let auth = config.auth.as_ref();
    let faults = [
        server_tls(config, folder).err(),
        (config.ca_file.as_ref()).and_then(|_| pool(config, folder).err()),
        auth.and_then(|auth| client_cas(auth, folder).err()),
        (auth.filter(|auth| auth.token_file.is_some())).and_then(|auth| bearer(auth, folder).err()),
    ];
    let allow_missing = |fault: Fault| match fault.is_missing {
        true => Ok(fault.text),
        false => Err(fault.text),
    };
    faults.into_iter().flatten().map(allow_missing).collect()
}

fn server_tls(config: &ApiConfig, folder: &Path) -> Result<FromFiles<ServerTls>, Fault> {
    let pair = [&config.cert_file, &config.key_file].map(|file| folder.join(file));
    FromFiles::new("tls", pair, |files| ServerTls::new(&files[0], &files[1]))
}

fn pool(config: &ApiConfig, folder: &Path) -> Result<FromFiles<Pool>, Fault> {
    let own = config
        .upstream
        .is_none()
        .then(|| Path::new(ACCOUNT).join("ca.crt"));
    let ca_file = config.ca_file.as_ref().map(|file| folder.join(file));
    let trusting = match config.upstream.as_ref().and_then(Uri::scheme_str) {
        Some("http") => |_: &[Vec<u8>]| {
            Ok(Pool::new(
                Trust::anyone().map_err(|error| error.to_string())?,
            ))
        },
        _ => secure_pool,
    };
    FromFiles::new("upstream.caFile", ca_file.or(own), trusting)
}

fn client_cas(auth: &Auth, folder: &Path) -> Result<FromFiles<ClientCas>, Fault> {
    let path = folder.join(&auth.client_ca_file);
    FromFiles::new("clientCAFile", [path], |files| ClientCas::new(&files[0]))
}

fn bearer(auth: &Auth, folder: &Path) -> Result<FromFiles<HeaderValue>, Fault> {
    let path = token_path(auth, folder);
    FromFiles::new("upstream.tokenFile", [path], |files| {
        token::bearer(&files[0])
    })
}

fn token_path(auth: &Auth, folder: &Path) -> PathBuf {
    let given = auth.token_file.as_ref();
    given.map_or_else(
        || Path::new(ACCOUNT).join("token"),
        |file| folder.join(file),
    )
}

impl Setup {
    /// `folder` holds the config. An error names the key, the file and the cause. The token of
    /// `last` is kept if its file is the same, so that only [`Self::renew`] replaces it.
    pub fn new(config: ApiConfig, folder: &Path, last: Option<&Self>) -> Result<Self, String> {
        let upstream = config
            .upstream
            .clone()
            .map_or_else(upstream::in_cluster, Ok)?;
        let impersonator = config.auth.as_ref().map(|auth| {
            let kept = last
                .and_then(|last| last.impersonator.as_ref())
                .map(|impersonator| &impersonator.bearer);
            let kept = kept.filter(|bearer| bearer.paths == [token_path(auth, folder)]);
            Ok::<_, Fault>(Impersonator {
                client_cas: client_cas(auth, folder)?,
                bearer: kept.cloned().map_or_else(|| bearer(auth, folder), Ok)?,
            })
        });
        Ok(Self {
            server_tls: server_tls(&config, folder)?,
            pool: pool(&config, folder)?,
            impersonator: impersonator.transpose()?,
            upstream,
            config: config.into(),
        })
    }

    /// `None` in mode `noauth`.
    pub fn auth(&self) -> Option<(&Impersonator, &Auth)> {
        self.impersonator.as_ref().zip(self.config.auth.as_ref())
    }

    /// Reads the files again. Says for each part that has changed whether it was taken up: one
    /// that was not keeps its last good value, and holds up no other.
    pub fn renew(&mut self) -> Vec<Result<&'static str, String>> {
        let mut changes = vec![self.server_tls.renew(), self.pool.renew()];
        if let Some(impersonator) = &mut self.impersonator {
            changes.extend([impersonator.client_cas.renew(), impersonator.renew_token()]);
        }
        changes.into_iter().filter_map(Result::transpose).collect()
    }
}

impl Impersonator {
    /// Nothing but its likeness to the last one shows whether a token is whole.
    fn renew_token(&mut self) -> Result<Option<&'static str>, String> {
        let mut next = self.bearer.clone();
        let Some(key) = next.renew()? else {
            return Ok(None);
        };
        let path = &next.paths[0];
        let written = path.metadata().and_then(|metadata| metadata.modified());
        if written.is_ok_and(|written| written.elapsed().is_ok_and(|age| age < SETTLE_TIME)) {
            return Ok(None);
        }
        if token::is_cut_short(&next.contents[0], &self.bearer.contents[0]) {
            return Err(format!("{key}: {}: the token is cut short", path.display()));
        }
        self.bearer = next;
        Ok(Some(key))
    }
}

impl<T> FromFiles<T> {
    fn new(
        key: &'static str,
        paths: impl IntoIterator<Item = PathBuf>,
        make: fn(&[Vec<u8>]) -> Result<T, String>,
    ) -> Result<Self, Fault> {
        let paths = Vec::from_iter(paths);
        let contents = read_all(key, &paths)?;
        let value = make(&contents).map_err(|cause| {
            let names = paths.iter().map(|path| format!("{}: ", path.display()));
            Fault {
                text: format!("{key}: {}{cause}", String::from_iter(names)),
                is_missing: false,
            }
        })?;
        Ok(Self {
            value,
            key,
            paths,
            contents,
            make,
        })
    }

    /// Gives its key if it has changed.
    fn renew(&mut self) -> Result<Option<&'static str>, String> {
        if read_all(self.key, &self.paths)? == self.contents {
            return Ok(None);
        }
        *self = Self::new(self.key, self.paths.clone(), self.make)?;
        Ok(Some(self.key))
    }
}

fn read_all(key: &str, paths: &[PathBuf]) -> Result<Arc<[Vec<u8>]>, Fault> {
    let read = |path: &PathBuf| {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(FILE_BYTES + 1).read_to_end(&mut bytes)) {
            Ok(count) if count as u64 <= FILE_BYTES => Ok(bytes),
            Ok(_) => Err(Fault {
                text: format!("{key}: {} is over the limit of 4 MiB", path.display()),
                is_missing: false,
            }),
            Err(cause) => Err(Fault {
                text: format!("{key}: cannot read {}: {cause}", path.display()),
                is_missing: cause.kind() == ErrorKind::NotFound,
            }),
        }
    };
    paths.iter().map(read).collect()
}

fn secure_pool(ca: &[Vec<u8>]) -> Result<Pool, String> {
    let trust = ca
        .first()
        .map_or_else(Trust::system, |pem| Trust::only(pem));
    Ok(Pool::new(trust.map_err(|cause| cause.to_string())?))
}
