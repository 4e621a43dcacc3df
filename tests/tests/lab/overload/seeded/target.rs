//! The far end of all calls, which echoes each tag after its call's delay. Nothing here blocks.

use std::{
    io::{Read, Write},
    net::TcpListener,
};

use super::*;

pub struct Target<'a> {
    calls: &'a [Call],
    listener: TcpListener,
    datagrams: UdpSocket,
    /// Connections on which a request or the client's FIN is still to come.
    reading: Vec<TcpStream>,
    replies: Vec<Reply>,
}

struct Reply {
    due: Instant,
    tag: Tag,
    ending: Ending,
    way: Way,
}

enum Way {
    Stream(TcpStream),
    Datagram(SocketAddr),
}

impl<'a> Target<'a> {
    pub fn new(host: &Host, calls: &'a [Call]) -> Self {
        let listener = host
            .run(|| TcpListener::bind(host.at(TARGET_PORT)))
            .unwrap();
        socket2::SockRef::from(&listener).listen(4096).unwrap();
        listener.set_nonblocking(true).unwrap();
        let datagrams = host.bind_udp(host.at(TARGET_PORT));
        datagrams.set_nonblocking(true).unwrap();
        Self {
            calls,
            listener,
            datagrams,
            reading: Vec::new(),
            replies: Vec::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.replies.is_empty()
    }

    /// Empties the UDP socket, whose buffer a burst would overflow.
    pub fn receive(&mut self) {
        let mut tag = Tag::default();
        while let Ok((_, source)) = self.datagrams.recv_from(&mut tag) {
            self.hold(tag, Way::Datagram(source));
        }
    }

    pub fn step(&mut self) {
        self.receive();
        while let Ok((stream, _)) = self.listener.accept() {
            stream.set_nonblocking(true).unwrap();
            self.reading.push(stream);
        }
        for mut stream in std::mem::take(&mut self.reading) {
            let mut tag = Tag::default();
            match stream.read_exact(&mut tag) {
                Ok(()) => self.hold(tag, Way::Stream(stream)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.reading.push(stream),
                Err(_) => {}
            }
        }
        let now = Instant::now();
        for reply in self.replies.extract_if(.., |reply| reply.due <= now) {
            match reply.way {
                Way::Datagram(source) => _ = self.datagrams.send_to(&reply.tag, source).unwrap(),
                // A failure shows at the client.
                Way::Stream(mut stream) => {
                    if stream.write_all(&reply.tag).is_ok() && reply.ending != Ending::TargetCloses
                    {
                        self.reading.push(stream);
                    }
                }
            }
        }
    }

    fn hold(&mut self, tag: Tag, way: Way) {
        let call = self.calls[u64::from_be_bytes(tag) as usize];
        self.replies.push(Reply {
            due: Instant::now() + call.reply_after,
            tag,
            ending: call.ending,
            way,
        });
    }
}
