//! A config, and what is made of the files that it names.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use hyper::{Uri, header::HeaderValue};

use super::{
    tls::{Authority, Front},
    upstream::{self, Pool},
};
use crate::{model::api_proxy::ApiConfig, net::tls::Trust};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const FILE_BYTES: u64 = 4 << 20;

#[derive(Clone)]
pub struct Setup {
    pub config: Arc<ApiConfig>,
    pub upstream: Uri,
    pub front: Loaded<Front>,
    pub pool: Loaded<Pool>,
    /// `None` in mode `noauth`.
    pub agent: Option<Agent>,
}

/// What it takes to act for a caller.
#[derive(Clone)]
pub struct Agent {
    pub authority: Loaded<Authority>,
    /// The proxy's own `Authorization` header.
    pub bearer: Loaded<HeaderValue>,
}

/// A value that is made of files, and made again when they change.
#[derive(Clone)]
pub struct Loaded<T> {
    pub value: T,
    /// The config's key, for messages.
    key: &'static str,
    paths: Vec<PathBuf>,
    contents: Arc<[Vec<u8>]>,
    make: fn(&[Vec<u8>]) -> Result<T, String>,
}

impl Setup {
    /// `folder` holds the config. An error names the key, the file and the cause.
    pub fn new(config: ApiConfig, folder: &Path) -> Result<Self, String> {
        let own = |name: &str| Path::new(ACCOUNT).join(name);
        let (upstream, default_ca) = match &config.upstream {
            Some(url) => (url.clone(), None),
            None => (upstream::in_cluster()?, Some(own("ca.crt"))),
        };
        let ca_file = config.ca_file.as_ref().map(|it| folder.join(it));
        let trusting = match upstream.scheme_str() {
            Some("https") => secure_pool,
            _ => |_: &[Vec<u8>]| Ok(Pool::new(Trust::anyone().map_err(|it| it.to_string())?)),
        };
        let pair = [&config.cert_file, &config.key_file].map(|it| folder.join(it));
        let agent = config.auth.as_ref().map(|auth| {
            let token = auth.token_file.as_ref();
            let token = token.map_or_else(|| own("token"), |it| folder.join(it));
            let clients = folder.join(&auth.client_ca_file);
            Ok::<_, String>(Agent {
                authority: Loaded::new("clientCAFile", [clients], |it| Authority::new(&it[0]))?,
                bearer: Loaded::new("upstream.tokenFile", [token], |it| bearer(&it[0]))?,
            })
        });
        Ok(Self {
            front: Loaded::new("tls", pair, |it| Front::new(&it[0], &it[1]))?,
            pool: Loaded::new("upstream.caFile", ca_file.or(default_ca), trusting)?,
            agent: agent.transpose()?,
            upstream,
            config: config.into(),
        })
    }

    /// Reads the files again. Says for each part that has changed whether it was taken up: one
    /// that was not keeps its last good value, and holds up no other.
    pub fn renew(&mut self) -> Vec<Result<&'static str, String>> {
        let mut news = vec![self.front.renew(), self.pool.renew()];
        if let Some(agent) = &mut self.agent {
            news.extend([agent.authority.renew(), agent.bearer.renew()]);
        }
        news.into_iter().filter_map(Result::transpose).collect()
    }
}

impl<T> Loaded<T> {
    fn new(
        key: &'static str,
        paths: impl IntoIterator<Item = PathBuf>,
        make: fn(&[Vec<u8>]) -> Result<T, String>,
    ) -> Result<Self, String> {
        let paths = Vec::from_iter(paths);
        let contents = read_all(key, &paths)?;
        let value = make(&contents).map_err(|cause| {
            let names = paths.iter().map(|it| format!("{}: ", it.display()));
            format!("{key}: {}{cause}", String::from_iter(names))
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

fn read_all(key: &str, paths: &[PathBuf]) -> Result<Arc<[Vec<u8>]>, String> {
    let read = |path: &PathBuf| {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|it| it.take(FILE_BYTES + 1).read_to_end(&mut bytes)) {
            Ok(count) if count as u64 <= FILE_BYTES => Ok(bytes),
            Ok(_) => Err(format!(
                "{key}: {} is over the limit of 4 MiB",
                path.display()
            )),
            Err(cause) => Err(format!("{key}: cannot read {}: {cause}", path.display())),
        }
    };
    paths.iter().map(read).collect()
}

fn secure_pool(ca: &[Vec<u8>]) -> Result<Pool, String> {
    let trust = ca.first().map_or_else(Trust::system, |it| Trust::only(it));
    Ok(Pool::new(trust.map_err(|cause| cause.to_string())?))
}

fn bearer(file: &[u8]) -> Result<HeaderValue, String> {
    let token = file.trim_ascii();
    let is_word = !token.is_empty() && token.iter().all(u8::is_ascii_graphic);
    let header = HeaderValue::from_bytes(&[b"Bearer ", token].concat()).ok();
    let mut header =
        (header.filter(|_| is_word)).ok_or("it must hold one token and nothing else")?;
    header.set_sensitive(true);
    Ok(header)
}
