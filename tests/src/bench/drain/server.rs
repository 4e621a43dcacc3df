//! Just enough of an HTTP server for the simulated parts.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use socket2::SockRef;

use crate::Netns;

pub struct Request {
    pub method: String,
    pub path: String,
    query: String,
    pub body: Vec<u8>,
}

impl Request {
    fn read(from: &mut impl BufRead) -> io::Result<Option<Self>> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if from.read_line(&mut head)? == 0 {
                return Ok(None);
            }
        }
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut parsed = httparse::Request::new(&mut headers);
        parsed.parse(head.as_bytes()).map_err(io::Error::other)?;
        let length = (parsed.headers.iter())
            .find(|header| header.name.eq_ignore_ascii_case("content-length"))
            .and_then(|header| str::from_utf8(header.value).ok()?.parse().ok());
        let mut body = Vec::new();
        from.take(length.unwrap_or(0)).read_to_end(&mut body)?;
        let target = parsed.path.unwrap_or_default();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        Ok(Some(Self {
            method: parsed.method.unwrap_or_default().into(),
            path: path.into(),
            query: query.into(),
            body,
        }))
    }

    /// Still percent-encoded.
    pub fn parameter(&self, name: &str) -> Option<&str> {
        (self.query.split('&')).find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }
}

/// Each of `headers` ends its own line.
pub fn answer(mut to: &TcpStream, status: u16, headers: &str, body: &str) -> io::Result<()> {
    let length = body.len();
    let text = format!("HTTP/1.1 {status} -\r\n{headers}Content-Length: {length}\r\n\r\n{body}");
    to.write_all(text.as_bytes())
}

/// Serves a port at every address of a namespace. Dropping it stops the accepting.
pub struct Server(Arc<TcpListener>);

impl Server {
    pub fn start(
        netns: &Netns,
        port: u16,
        handle: impl Fn(Request, &TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let listener = netns.run(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)));
        let listener = Arc::new(listener.expect("listen"));
        SockRef::from(&*listener)
            .listen(4096)
            .expect("lengthen the queue");
        let (accepting, handle) = (listener.clone(), Arc::new(handle));
        netns.spawn(move || {
            while let Ok((stream, _)) = accepting.accept() {
                let handle = handle.clone();
                thread::spawn(move || {
                    stream.set_nodelay(true)?;
                    let mut reader = BufReader::new(&stream);
                    while let Some(request) = Request::read(&mut reader)? {
                        handle(request, &stream)?;
                    }
                    io::Result::Ok(())
                });
            }
        });
        Self(listener)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = SockRef::from(&*self.0).shutdown(Shutdown::Both);
    }
}
