//! Opens a connection for an `http` or `https` URL, directly or through a proxy.

use std::{io, net::SocketAddr, time::Duration};

use futures_util::future::select_ok;
use hyper::Uri;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    dns::Resolver,
    http::Error,
    proxies::{Proxies, Proxy},
    tls::Trust,
};

/// The head start of each of a name's addresses over the next, so that a dead one hides no other.
const HEAD_START: Duration = Duration::from_millis(250);
const TUNNEL_HEAD_BYTES: usize = 16 << 10;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// By default it uses no proxy and speaks no TLS.
#[derive(Clone, Default)]
pub struct Dialer {
    pub proxies: Proxies,
    pub trust: Option<Trust>,
}

impl Dialer {
    /// Also gives the proxy, if the stream ends there and not at the URL's host.
    pub async fn open(&self, url: &Uri) -> Result<(Box<dyn Stream>, Option<&Proxy>), Error> {
        let (host, port) = endpoint(url).ok_or(Error::Url)?;
        let is_secure = url.scheme_str() == Some("https");
        let proxy = self.proxies.to(url);
        let stream = match proxy {
            None => connect(host, port).await.map_err(Error::Connect)?,
            Some(proxy) => {
                let tunnel_to = url.host().filter(|_| is_secure);
                let tunnel_to = tunnel_to.map(|host| format!("{host}:{port}"));
                let entered = enter(proxy, tunnel_to).await;
                entered.map_err(|cause| Error::Proxy {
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

async fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let found = Resolver::system().addresses(host).await;
    let tries = found.map_err(io::Error::other)?.into_iter().zip(0..);
    let tries = tries.map(|(ip, rank)| {
        Box::pin(async move {
            tokio::time::sleep(HEAD_START * rank).await;
            TcpStream::connect(SocketAddr::new(ip, port)).await
        })
    });
    Ok(select_ok(tries).await?.0)
}

async fn enter(proxy: &Proxy, tunnel_to: Option<String>) -> io::Result<TcpStream> {
    let mut stream = connect(&proxy.host, proxy.port).await?;
    let Some(target) = tunnel_to else {
        return Ok(stream);
    };
    let credentials = proxy.authorization();
    let credentials = credentials.map(|it| format!("Proxy-Authorization: {it}\r\n"));
    let credentials = credentials.unwrap_or_default();
    let request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{credentials}\r\n");
    stream.write_all(request.as_bytes()).await?;

    // Byte by byte, since all that follows the head is the tunnel's.
    let mut head = Vec::new();
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
        if head.len() == TUNNEL_HEAD_BYTES {
            return Err(io::Error::other("its answer to CONNECT has no end"));
        }
        head.push(stream.read_u8().await?);
    }
    let head = String::from_utf8_lossy(&head);
    match head.lines().next().and_then(|line| line.split_once(' ')) {
        Some((_, status)) if status.starts_with('2') => Ok(stream),
        Some((_, status)) => Err(io::Error::other(format!("CONNECT gets {status}"))),
        None => Err(io::Error::other("its answer to CONNECT is not HTTP")),
    }
}
