//! One HTTP request on one connection, as kubelet and Prometheus make them.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    os::fd::AsFd,
};

use httparse::Status;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::Netns;

/// A request that has been sent. Dropping it hangs up.
pub struct Call(TcpStream);

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

impl Netns {
    /// Sends a request from this namespace, and does not wait for the answer.
    pub fn call(&self, method: &str, to: SocketAddr, path: &str) -> io::Result<Call> {
        let mut stream = self.try_connect(to)?;
        let request =
            format!("{method} {path} HTTP/1.1\r\nHost: {to}\r\nConnection: close\r\n\r\n");
        stream.write_all(request.as_bytes())?;
        Ok(Call(stream))
    }

    /// Makes a request from this namespace that must be answered.
    #[track_caller]
    pub fn http(&self, method: &str, to: SocketAddr, path: &str) -> Response {
        match self.call(method, to, path).and_then(Call::try_response) {
            Ok(response) => response,
            Err(error) => panic!("no answer to {method} http://{to}{path}: {error}"),
        }
    }
}

impl Call {
    /// Whether anything has come back, be it only the end of the connection.
    pub fn is_answered(&self) -> bool {
        let mut watched = [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)];
        poll(&mut watched, PollTimeout::ZERO).expect("poll a socket") > 0
    }

    /// Waits for an answer that must come.
    #[track_caller]
    pub fn response(self) -> Response {
        self.try_response().expect("an HTTP response")
    }

    pub fn try_response(mut self) -> io::Result<Response> {
        let mut bytes = Vec::new();
        self.0.read_to_end(&mut bytes)?;
        Response::parse(&bytes).ok_or_else(|| {
            io::Error::other(format!(
                "not a whole response: {:?}",
                String::from_utf8_lossy(&bytes)
            ))
        })
    }
}

impl Response {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Response::new(&mut headers);
        let Ok(Status::Complete(length)) = head.parse(bytes) else {
            return None;
        };
        let mut response = Self {
            status: head.code?,
            headers: head
                .headers
                .iter()
                .map(|h| (h.name.to_owned(), text(h.value)))
                .collect(),
            body: text(&bytes[length..]),
        };
        if response.header("transfer-encoding") == Some("chunked") {
            response.body = text(&join_chunks(&bytes[length..])?);
        }
        Some(response)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let found = self
            .headers
            .iter()
            .find(|(key, _)| key.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.body)
            .unwrap_or_else(|error| panic!("not JSON ({error}): {self:?}"))
    }
}

fn join_chunks(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut body = Vec::new();
    while let Ok(Status::Complete((start, size))) = httparse::parse_chunk_size(rest) {
        if size == 0 {
            return Some(body);
        }
        let end = start + size as usize;
        body.extend(rest.get(start..end)?);
        rest = rest.get(end + "\r\n".len()..)?;
    }
    None
}
