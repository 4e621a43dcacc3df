//! Servers for a witness to dial.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use outfall_tests::Netns;

/// A server that answers by a function of the path and of how many requests came before.
pub struct StandIn {
    paths: Arc<Mutex<Vec<String>>>,
    open: Arc<AtomicBool>,
    thread: Option<thread::JoinHandle<()>>,
}

impl StandIn {
    pub fn new(
        host: &Netns,
        address: &str,
        head: impl Fn(&str, usize) -> String + Send + 'static,
    ) -> Self {
        let listener = mute(host, address);
        listener.set_nonblocking(true).unwrap();
        let (paths, open) = (
            Arc::<Mutex<Vec<_>>>::default(),
            Arc::new(AtomicBool::new(true)),
        );
        let (asked, is_open) = (paths.clone(), open.clone());
        let thread = thread::spawn(move || {
            while is_open.load(Ordering::Relaxed) {
                let Ok((mut stream, _)) = listener.accept() else {
                    thread::sleep(Duration::from_millis(1));
                    continue;
                };
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                if let Some(path) = lines.first().and_then(|line| line.split(' ').nth(1)) {
                    let mut asked = asked.lock().unwrap();
                    let head = head(path, asked.len());
                    asked.push(path.to_owned());
                    let answer = format!("HTTP/1.1 {head}\r\nContent-Length: 0\r\n\r\n");
                    let _ = stream.write_all(answer.as_bytes());
                }
            }
        });
        Self {
            paths,
            open,
            thread: Some(thread),
        }
    }

    pub fn paths(&self) -> Vec<String> {
        self.paths.lock().unwrap().clone()
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.open.store(false, Ordering::Relaxed);
        self.thread.take().map(thread::JoinHandle::join);
    }
}

/// It takes connections and never speaks.
pub fn mute(host: &Netns, address: &str) -> TcpListener {
    host.run(|| outfall_tests::when_free(|| TcpListener::bind(address)))
        .unwrap()
}
