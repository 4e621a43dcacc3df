//! A scripted HTTP server on loopback, in the gateway's place.

use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener},
    process::Command,
    sync::{Arc, Mutex},
    thread,
};

use serde_json::Value;

pub struct StandIn {
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<String>>>,
}

impl StandIn {
    /// `answer` is given a request such as `GET /status`, and may block.
    pub fn new(answer: impl Fn(&str) -> (u16, Value) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let this = Self {
            address: listener.local_addr().unwrap(),
            requests: Arc::default(),
        };
        let shared = Arc::new((answer, Arc::clone(&this.requests)));
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let shared = Arc::clone(&shared);
                thread::spawn(move || {
                    let (answer, requests) = &*shared;
                    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                    let request = head.first()?.strip_suffix(" HTTP/1.1")?;
                    requests.lock().unwrap().push(request.to_owned());
                    let (status, body) = answer(request);
                    write!(
                        stream,
                        "HTTP/1.1 {status} \r\nConnection: close\r\n\r\n{body}"
                    )
                    .ok()
                });
            }
        });
        this
    }

    pub fn always(status: u16, body: Value) -> Self {
        Self::new(move |_| (status, body.clone()))
    }

    /// The command, aimed at this server.
    pub fn outfall(&self, args: &[&str]) -> Command {
        let mut command = crate::outfall(args);
        command.arg(format!("--address={}", self.address));
        command
    }

    pub fn requests(&self) -> Vec<String> {
        self.requests.lock().unwrap().clone()
    }
}
