//! A small HTTP/1 client. Every request has a connection of its own, which ends with its future.
//!
//! Only [`Request::send_by`] speaks HTTPS or uses a proxy. Probes must see the node's own routing,
//! so they never call it.

use std::{io, net::SocketAddr, pin::pin, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::{Method, Uri, body::Incoming, client::conn::http1, header};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use super::{
    dialer::{Dialer, connect},
    proxies::Proxy,
};

const EXCERPT_BYTES: usize = 8 << 10;
const EXCERPT_TIME: Duration = Duration::from_millis(250);

/// An answer of any status, with its whole body.
pub type Response = hyper::Response<Bytes>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the URL is not of the form http://HOST[:PORT]/PATH")]
    Url,
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("the TLS handshake failed: {}", super::tls::explain(.0))]
    Handshake(io::Error),
    #[error("the proxy {proxy}: {cause}")]
    Proxy { proxy: String, cause: String },
    #[error("no valid answer: {0}")]
    Exchange(Box<dyn std::error::Error + Send + Sync>),
    #[error("the answer is longer than {0} bytes")]
    TooLong(usize),
    #[error("no answer within {}", humantime::format_duration(*.0))]
    TimedOut(Duration),
}

/// By default it has no body and no time limit, and reads up to 1 MiB.
#[derive(Clone, Debug)]
pub struct Request {
    method: Method,
    url: Uri,
    json: Option<Bytes>,
    time_limit: Option<Duration>,
    reading: Reading,
    resets: bool,
}

/// How much of an answer's body is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reading {
    Nothing,
    ErrorBody,
    UpTo(usize),
}

impl Request {
    pub fn new(method: Method, url: Uri) -> Self {
        Self {
            method,
            url,
            json: None,
            time_limit: None,
            reading: Reading::UpTo(1 << 20),
            resets: false,
        }
    }

    pub fn get(url: Uri) -> Self {
        Self::new(Method::GET, url)
    }

    /// Gives it a body.
    pub fn json(mut self, body: &serde_json::Value) -> Self {
        self.json = Some(body.to_string().into());
        self
    }

    /// Bounds the whole request, from the lookup to the last byte.
    pub fn time_limit(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.time_limit = limit.into();
        self
    }

    /// A longer body is an error.
    pub fn body_limit(mut self, bytes: usize) -> Self {
        self.reading = Reading::UpTo(bytes);
        self
    }

    /// Returns once the headers are in, with an empty body, and resets the connection.
    pub fn headers_only(mut self) -> Self {
        self.reading = Reading::Nothing;
        self.then_reset()
    }

    /// Ends the connection with a reset. That holds no port in TIME_WAIT, and conntrack forgets
    /// it in 10 s instead of 120.
    pub fn then_reset(mut self) -> Self {
        self.resets = true;
        self
    }

    /// Reads no body of a success, and only the start of any other.
    pub fn error_body_only(mut self) -> Self {
        self.reading = Reading::ErrorBody;
        self
    }

    /// Sends it to the first address of the URL's host that accepts.
    pub async fn send(&self) -> Result<Response, Error> {
        host_and_port(&self.url)?;
        self.over(connect(&self.url, self.time_limit)).await
    }

    /// Sends it to `address`. The URL gives only the path and the `Host` header.
    pub async fn send_to(&self, address: SocketAddr) -> Result<Response, Error> {
        host_and_port(&self.url)?;
        self.over(TcpStream::connect(address)).await
    }

    /// Sends it to an `http` or `https` URL, through the proxy that `dialer` has for it, if any.
    pub async fn send_by(&self, dialer: &Dialer) -> Result<Response, Error> {
        self.in_time(async {
            let (stream, relay) = dialer.open(&self.url, self.time_limit).await?;
            self.exchange(stream, relay).await
        })
        .await
    }

    /// Sends it over a stream that already leads to the server.
    pub async fn send_over(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
    ) -> Result<Response, Error> {
        self.in_time(self.exchange(stream, None)).await
    }

    async fn over(
        &self,
        connect: impl Future<Output = io::Result<TcpStream>>,
    ) -> Result<Response, Error> {
        self.in_time(async {
            let stream = connect.await.map_err(Error::Connect)?;
            if self.resets {
                socket2::SockRef::from(&stream)
                    .set_linger(Some(Duration::ZERO))
                    .map_err(Error::Connect)?;
            }
            self.exchange(stream, None).await
        })
        .await
    }

    async fn in_time(
        &self,
        whole: impl Future<Output = Result<Response, Error>>,
    ) -> Result<Response, Error> {
        match self.time_limit {
            Some(limit) => tokio::time::timeout(limit, whole)
                .await
                .unwrap_or(Err(Error::TimedOut(limit))),
            None => whole.await,
        }
    }

    /// `relay` is the proxy at the stream's other end, if the request is to be passed on.
    async fn exchange(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        relay: Option<&Proxy>,
    ) -> Result<Response, Error> {
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream))
            .await
            .map_err(broken)?;
        let mut answer = pin!(async {
            let response = sender
                .send_request(self.message(relay)?)
                .await
                .map_err(broken)?;
            let (parts, body) = response.into_parts();
            let limit = match self.reading {
                Reading::UpTo(limit) => limit,
                Reading::ErrorBody if !parts.status.is_success() => {
                    return Ok(Response::from_parts(parts, excerpt(body).await));
                }
                _ => return Ok(Response::from_parts(parts, Bytes::new())),
            };
            match Limited::new(body, limit).collect().await {
                Ok(body) => Ok(Response::from_parts(parts, body.to_bytes())),
                Err(error) if error.is::<LengthLimitError>() => Err(Error::TooLong(limit)),
                Err(error) => Err(Error::Exchange(error)),
            }
        });
        // The connection is driven here, not in a task, so that nothing outlives the request.
        tokio::select! {
            result = &mut answer => return result,
            _ = connection => {}
        }
        // An ended connection has handed over its last bytes, or its error.
        answer.await
    }

    fn message(&self, relay: Option<&Proxy>) -> Result<hyper::Request<Full<Bytes>>, Error> {
        let authority = self.url.authority().ok_or(Error::Url)?.as_str();
        let host = authority.rsplit('@').next().unwrap_or(authority);
        let target = match self.url.query() {
            Some(query) => format!("{}?{query}", self.url.path()),
            None => self.url.path().to_owned(),
        };
        let mut head = hyper::Request::builder().uri(match relay {
            Some(_) => format!("http://{host}{target}"),
            None => target,
        });
        if let Some(credentials) = relay.and_then(|proxy| proxy.authorization.as_ref()) {
            head = head.header(header::PROXY_AUTHORIZATION, credentials);
        }
        if self.json.is_some() {
            head = head.header(header::CONTENT_TYPE, "application/json");
        }
        head.method(&self.method)
            .header(header::HOST, host)
            .header(
                header::USER_AGENT,
                concat!("outfall/", env!("CARGO_PKG_VERSION")),
            )
            .body(Full::new(self.json.clone().unwrap_or_default()))
            .map_err(|_| Error::Url)
    }
}

/// The start of a body. The status is the answer, so a body that stalls or breaks is no error.
async fn excerpt(mut body: Incoming) -> Bytes {
    let mut start = Vec::new();
    let read = async {
        while start.len() < EXCERPT_BYTES
            && let Some(Ok(frame)) = body.frame().await
        {
            start.extend(frame.into_data().unwrap_or_default());
        }
    };
    let _ = tokio::time::timeout(EXCERPT_TIME, read).await;
    start.into()
}

fn broken(error: hyper::Error) -> Error {
    Error::Exchange(error.into())
}

/// The host of an `http` URL, with no brackets around an IPv6 address, and its port.
pub fn host_and_port(url: &Uri) -> Result<(&str, u16), Error> {
    match (url.scheme_str(), url.host()) {
        (Some("http"), Some(host)) => {
            Ok((host.trim_matches(['[', ']']), url.port_u16().unwrap_or(80)))
        }
        _ => Err(Error::Url),
    }
}
