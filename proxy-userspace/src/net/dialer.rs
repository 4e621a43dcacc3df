//! Opens a connection for an `http` or `https` URL, directly or through a proxy.

use std::{io, net::SocketAddr, sync::Arc, time::Duration, vec};

use hyper::Uri;
use hyper_util::client::legacy::connect::{HttpConnector, dns::Name, proxy::Tunnel};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tower::{ServiceExt, service_fn, util::BoxCloneSyncService};

use super::{
    dns::Resolver,
    http::Error,
    proxies::{Proxies, Proxy},
    tls::{Trust, explain},
};

type Lookup = BoxCloneSyncService<Name, vec::IntoIter<SocketAddr>, io::Error>;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// By default it uses no proxy and speaks no TLS.
#[derive(Clone, Default)]
pub struct Dialer {
    pub proxies: Proxies,
    pub trust: Option<Trust>,
}

impl Dialer {
    /// Also gives the proxy, if the stream ends there and not at the URL's host. `limit` is for the
    /// [`connector`].
    pub async fn open(
        &self,
        url: &Uri,
        limit: Option<Duration>,
    ) -> Result<(Box<dyn Stream>, Option<&Proxy>), Error> {
        let (host, _) = endpoint(url).ok_or(Error::Url)?;
        let is_secure = url.scheme_str() == Some("https");
        let proxy = self.proxies.to(url);
        let stream = match proxy {
            None => connect(url, limit).await.map_err(Error::Connect)?,
            Some(proxy) => {
                let stream = match is_secure {
                    true => tunnel(proxy, url, limit).await,
                    false => connect(&proxy.url, limit).await,
                };
                stream.map_err(|cause| Error::Proxy {
                    proxy: proxy.to_string(),
                    cause: cause.to_string(),
                })?
            }
        };
        if !is_secure {
            return Ok((Box::new(stream), proxy));
        }
        let trust = self.trust.as_ref().ok_or(Error::Url)?;
        let stream = trust.secure(host, stream).await.map_err(Error::Handshake)?;
        Ok((Box::new(stream), None))
    }
}

/// The host, without brackets, and the port of a well-formed `http` or `https` URL.
pub fn endpoint(url: &Uri) -> Option<(&str, u16)> {
    let usual = match url.scheme_str()? {
        "http" => 80,
        "https" => 443,
        _ => return None,
    };
    let host = url.host().filter(|host| !host.is_empty())?;
    // `Uri` takes a port that is no number for an absent one.
    let port = match url.authority()?.as_str().ends_with(host) {
        true => usual,
        false => url.port_u16().filter(|port| *port != 0)?,
    };
    Some((host.trim_matches(['[', ']']), port))
}

/// A TCP connector with our own resolver, since glibc's does not work in a static binary. It races
/// the two families, and shares `limit` among the addresses of each, so a dead one hides no other.
pub fn connector(limit: Option<Duration>) -> HttpConnector<Lookup> {
    let resolver = Arc::new(Resolver::system());
    let lookup = service_fn(move |name| look_up(resolver.clone(), name));
    let mut connector = HttpConnector::new_with_resolver(Lookup::new(lookup));
    connector.enforce_http(false);
    connector.set_connect_timeout(limit);
    connector
}

async fn look_up(resolver: Arc<Resolver>, name: Name) -> io::Result<vec::IntoIter<SocketAddr>> {
    let found = resolver.addresses(name.as_str()).await;
    let found = found.map_err(io::Error::other)?.into_iter();
    Ok(Vec::from_iter(found.map(|ip| (ip, 0).into())).into_iter())
}

pub(super) async fn connect(url: &Uri, limit: Option<Duration>) -> io::Result<TcpStream> {
    let stream = connector(limit).oneshot(url.clone()).await;
    let stream = stream.map_err(|error| io::Error::other(explain(&error)))?;
    Ok(stream.into_inner())
}

async fn tunnel(proxy: &Proxy, url: &Uri, limit: Option<Duration>) -> io::Result<TcpStream> {
    let mut tunnel = Tunnel::new(proxy.url.clone(), connector(limit));
    if let Some(credentials) = &proxy.authorization {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    let stream = tunnel.oneshot(url.clone()).await.map_err(|error| {
        // hyper-util does not export the error's type.
        io::Error::other(match &*explain(&error) {
            "tunnel error: proxy authorization required" => "CONNECT gets 407",
            "tunnel error: unsuccessful" => "it refuses CONNECT",
            other => other,
        })
    })?;
    Ok(stream.into_inner())
}
