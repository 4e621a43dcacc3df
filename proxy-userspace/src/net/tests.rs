use std::{io, net::SocketAddr, time::Duration};

use hyper::Method;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    task::JoinHandle,
};

use super::http::{Error, Request};

/// Answers one request with `reply`. Gives the request, and how the client hung up.
async fn serve(reply: &'static str) -> (SocketAddr, JoinHandle<(String, io::Result<usize>)>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let server = tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await.unwrap();
        let mut request = Vec::new();
        while !request.ends_with(b"\r\n\r\n") {
            request.push(stream.read_u8().await.unwrap());
        }
        stream.write_all(reply.as_bytes()).await.unwrap();
        (
            String::from_utf8(request).unwrap(),
            stream.read(&mut [0]).await,
        )
    });
    (address, server)
}

fn get(address: SocketAddr) -> Request {
    Request::get(format!("http://{address}").parse().unwrap())
}

const HELLO: &str = "HTTP/1.1 503 No\r\ncontent-length: 5\r\nconnection: close\r\n\r\nhello";

#[tokio::test]
async fn a_request_to_an_address_names_the_host_of_its_url() {
    let (address, server) = serve(HELLO).await;
    let request = Request::new(
        Method::DELETE,
        "http://db.test:9002/drain?a=b".parse().unwrap(),
    );
    let response = request.send_to(address).await.unwrap();
    assert_eq!(
        (response.status().as_u16(), &response.body()[..]),
        (503, &b"hello"[..])
    );
    let (seen, _) = server.await.unwrap();
    assert!(
        seen.starts_with("DELETE /drain?a=b HTTP/1.1\r\nhost: db.test:9002\r\n"),
        "{seen}"
    );
}

#[tokio::test]
async fn a_long_body_a_silent_server_and_another_protocol_are_told_apart() {
    let error = get(serve(HELLO).await.0).body_limit(4).send().await;
    assert!(matches!(error, Err(Error::TooLong(4))), "{error:?}");

    let (address, server) = serve("").await;
    let error = get(address)
        .time_limit(Duration::from_millis(200))
        .send()
        .await;
    assert!(matches!(error, Err(Error::TimedOut(_))), "{error:?}");
    assert_eq!(
        server.await.unwrap().1.unwrap(),
        0,
        "the connection is left open"
    );

    let error = get(serve("SSH-2.0-x\r\n").await.0).send().await;
    assert!(matches!(error, Err(Error::Exchange(_))), "{error:?}");

    let error = Request::get("https://127.0.0.1/".parse().unwrap())
        .send()
        .await;
    assert!(matches!(error, Err(Error::Url)), "{error:?}");
}

#[tokio::test]
async fn a_request_for_headers_waits_for_no_body_and_resets_its_connection() {
    for reply in [
        "HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n",
        "HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n",
    ] {
        let (address, server) = serve(reply).await;
        assert_eq!(
            get(address).headers_only().send().await.unwrap().status(),
            200
        );
        let end = server.await.unwrap().1;
        assert_eq!(end.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    }
}
