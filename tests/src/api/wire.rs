//! HTTP/1.1 as it stands on the wire, so that a scenario decides every byte.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
    sync::Arc,
};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned, crypto::CryptoProvider,
    pki_types::ServerName,
};

use super::{Credential, pki::certificates};
use crate::{Netns, http::Response};

trait Stream: Read + Write + Send {}
impl<S: Read + Write + Send> Stream for S {}

/// Either end of a connection.
pub struct Wire(BufReader<Box<dyn Stream>>);

/// Of a request or a response. Names are in lower case.
#[derive(Clone, Debug)]
pub struct Head {
    pub line: String,
    pub headers: Vec<(String, String)>,
}

/// A TLS client.
#[derive(Clone)]
pub struct Caller {
    config: Arc<ClientConfig>,
    name: Option<ServerName<'static>>,
}

#[expect(deprecated, reason = "ring is what the product links")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

impl Caller {
    /// `ca` is PEM.
    pub fn new(ca: &str, credential: Option<&Credential>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(ca));
        let config = ClientConfig::builder_with_provider(provider());
        let config = config.with_safe_default_protocol_versions().expect("TLS");
        let config = config.with_root_certificates(roots);
        let mut config = match credential.map(Credential::der) {
            Some((chain, key)) => config.with_client_auth_cert(chain, key).expect("a pair"),
            None => config.with_no_client_auth(),
        };
        config.resumption = rustls::client::Resumption::disabled();
        Self {
            config: config.into(),
            name: None,
        }
    }

    /// Expects this name in the certificate, and not the address.
    pub fn expecting(mut self, name: &str) -> Self {
        self.name = Some(name.to_owned().try_into().expect("a DNS name"));
        self
    }

    pub fn try_connect(&self, from: &Netns, to: SocketAddr) -> io::Result<Wire> {
        let mut socket = from.try_connect(to)?;
        socket.set_nodelay(true)?;
        let name = self.name.clone().unwrap_or(to.ip().into());
        let mut tls = ClientConnection::new(self.config.clone(), name).map_err(io::Error::other)?;
        tls.complete_io(&mut socket)?;
        Ok(Wire::over(StreamOwned::<_, TcpStream>::new(tls, socket)))
    }

    #[track_caller]
    pub fn connect(&self, from: &Netns, to: SocketAddr) -> Wire {
        self.try_connect(from, to).expect("a TLS connection")
    }
}

impl Wire {
    pub fn over(stream: impl Read + Write + Send + 'static) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    pub fn try_send(&mut self, text: &str) -> io::Result<()> {
        self.0.get_mut().write_all(text.as_bytes())?;
        self.0.get_mut().flush()
    }

    #[track_caller]
    pub fn send(&mut self, text: &str) {
        self.try_send(text).expect("send");
    }

    #[track_caller]
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        let stream = self.0.get_mut();
        (stream.write_all(bytes).and_then(|()| stream.flush())).expect("send");
    }

    #[track_caller]
    pub fn send_chunk(&mut self, text: &str) {
        self.send(&format!("{:x}\r\n{text}\r\n", text.len()));
    }

    /// Sends a request's head. `line` is as in `GET /version`.
    pub fn ask(&mut self, line: &str, headers: &[&str]) -> io::Result<()> {
        let headers = String::from_iter(headers.iter().map(|header| format!("{header}\r\n")));
        self.try_send(&format!(
            "{line} HTTP/1.1\r\nHost: 127.0.0.1\r\n{headers}\r\n"
        ))
    }

    /// A request that must be answered.
    #[track_caller]
    pub fn call(&mut self, line: &str, headers: &[&str]) -> Response {
        let answer = self.ask(line, headers).and_then(|()| self.response());
        answer.expect("an answer")
    }

    /// Without its line break.
    pub fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        match self.0.read_line(&mut line)? {
            0 => Err(ErrorKind::UnexpectedEof.into()),
            _ => Ok(line.trim_end_matches(['\r', '\n']).to_owned()),
        }
    }

    pub fn head(&mut self) -> io::Result<Head> {
        let (line, mut headers) = (self.line()?, Vec::new());
        while let Some((name, value)) = self.line()?.split_once(':') {
            headers.push((name.to_lowercase(), value.trim().to_owned()));
        }
        Ok(Head { line, headers })
    }

    /// Of a chunked body. The last is empty.
    pub fn chunk(&mut self) -> io::Result<String> {
        let size = usize::from_str_radix(&self.line()?, 16).map_err(io::Error::other)?;
        let chunk = self.exactly(size)?;
        self.line().map(|_| chunk)
    }

    pub fn body(&mut self, head: &Head) -> io::Result<String> {
        if head.all("transfer-encoding") == ["chunked"] {
            let chunks = std::iter::repeat_with(|| self.chunk());
            return chunks
                .take_while(|line| !line.as_ref().is_ok_and(String::is_empty))
                .collect();
        }
        let length = head
            .all("content-length")
            .first()
            .map_or(Ok(0), |length| length.parse());
        self.exactly(length.map_err(io::Error::other)?)
    }

    pub fn response(&mut self) -> io::Result<Response> {
        let head = self.head()?;
        let status = head
            .line
            .split(' ')
            .nth(1)
            .and_then(|code| code.parse().ok());
        Ok(Response {
            status: status.ok_or(ErrorKind::InvalidData)?,
            body: self.body(&head)?,
            headers: head.headers,
        })
    }

    /// Whether the other end closes without another byte.
    pub fn ends(&mut self) -> bool {
        match self.0.fill_buf() {
            Ok(rest) => rest.is_empty(),
            Err(error) => !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut),
        }
    }

    fn exactly(&mut self, length: usize) -> io::Result<String> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

impl Head {
    pub fn all(&self, name: &str) -> Vec<&str> {
        let named = self.headers.iter().filter(|(key, _)| key == name);
        named.map(|(_, value)| value.as_str()).collect()
    }
}
