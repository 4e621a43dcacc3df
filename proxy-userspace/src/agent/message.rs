//! What the plugin and the agent say on the Unix socket: one line of JSON each way.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use super::sandbox::PodRef;

pub const MAX_BYTES: u64 = 16 * 1024;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Request {
    /// The sandbox has its record.
    Add { container_id: String, pod: PodRef },
    /// Its record is gone, and its interface is about to go.
    Delete { netns: PathBuf },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    /// Whatever the Pod needs is in force.
    Done,
    /// The agent cannot tell yet what the Pod needs.
    Later(String),
    /// The Pod needs programs, and did not get them.
    Failed(String),
}

impl Request {
    /// An agent that cannot be asked counts as one that cannot tell yet.
    pub fn ask(&self, socket: &Path, time_limit: Duration) -> Reply {
        self.exchange(socket, time_limit).unwrap_or_else(|cause| {
            let socket = socket.display();
            Reply::Later(format!("the agent does not answer at {socket} ({cause})"))
        })
    }

    fn exchange(&self, path: &Path, time_limit: Duration) -> io::Result<Reply> {
        let mut socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        // This one also bounds `connect`, which waits while the agent's backlog is full.
        socket.set_write_timeout(Some(time_limit))?;
        socket.set_read_timeout(Some(time_limit))?;
        socket.connect(&SockAddr::unix(path)?)?;
        socket.write_all((serde_json::to_string(self)? + "\n").as_bytes())?;
        let mut line = String::new();
        BufReader::new(socket.take(MAX_BYTES)).read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}
