//! In a cloud, only the provider's API moves an address.
//!
//! The owner posts each address to a webhook, which makes that call and answers 2xx when it is done.

use std::{net::IpAddr, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use futures_util::future::join_all;
use hyper::{Method, Uri};
use serde_json::json;
use tokio::task::spawn_blocking;

use super::{Announcement, Outcome};
use crate::net::{
    dialer::Dialer,
    http::Request,
    proxies::{Proxies, is_loopback},
    tls::Trust,
};

/// For one try. A cloud's call may take a minute.
const TIME_LIMIT: Duration = Duration::from_secs(90);
const RETRY: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(2))
    .with_jitter()
    .without_max_times();

pub async fn announce(url: &Uri, announcement: &Announcement, report: &impl Fn(Outcome)) {
    let posts = announcement.addresses.iter().map(|link| {
        let address = link.address;
        (move || post(url, announcement, address))
            .retry(RETRY)
            .notify(move |cause, _| {
                report(Err(format!("the webhook has not moved {address}: {cause}")));
            })
    });
    let outcomes = join_all(posts).await;
    report(outcomes.into_iter().collect());
}

/// An error shows nothing of the URL, which may hold a token, nor the answer, which may repeat it.
async fn post(url: &Uri, announcement: &Announcement, address: IpAddr) -> Outcome {
    let body = json!({
        "address": address,
        "member": announcement.member,
        "node": announcement.node,
        "epoch": announcement.epoch,
    });
    let request = Request::new(Method::POST, url.clone())
        .json(&body)
        .time_limit(TIME_LIMIT)
        .headers_only();
    let dialer = dialer(url).await.map_err(|cause| cause.to_string())?;
    match request.send_by(&dialer).await {
        Ok(answer) if answer.status().is_success() => Ok(()),
        Ok(answer) => Err(format!("it answers {}", answer.status())),
        Err(cause) => Err(cause.to_string()),
    }
}

async fn dialer(url: &Uri) -> anyhow::Result<Dialer> {
    let mut dialer = Dialer::default();
    if !is_loopback(url) {
        dialer.proxies = Proxies::from_env()?;
    }
    if url.scheme_str() == Some("https") {
        dialer.trust = Some(spawn_blocking(Trust::system).await??);
    }
    Ok(dialer)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use serde_json::Value;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{TcpListener, TcpStream},
    };

    use super::*;
    use crate::model::floating::{AddressLink, Announce};

    async fn next_post(listener: &TcpListener) -> (TcpStream, Value) {
        let (mut stream, mut request) = (listener.accept().await.unwrap().0, String::new());
        while !request.ends_with('}') {
            request.push(stream.read_u8().await.unwrap().into());
        }
        let (head, body) = request.split_once("\r\n\r\n").unwrap();
        assert!(head.starts_with("POST /move?token=secret "), "{head}");
        assert!(head.contains("content-type: application/json"), "{head}");
        (stream, serde_json::from_str(body).unwrap())
    }

    async fn answer(mut stream: TcpStream, status: u16) {
        let head = format!("HTTP/1.1 {status} \r\ncontent-length: 0\r\n\r\n");
        stream.write_all(head.as_bytes()).await.unwrap();
    }

    #[tokio::test]
    async fn all_addresses_are_posted_at_once_and_only_a_refused_one_again() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!(
            "http://{}/move?token=secret",
            listener.local_addr().unwrap()
        );
        let url: Uri = url.parse().unwrap();
        let link = |address: &str| AddressLink {
            address: address.parse().unwrap(),
            interface: 1,
            mac: [0; 6],
        };
        let announcement = Announcement {
            how: Announce::Webhook { url: url.clone() },
            addresses: vec![link("192.0.2.50"), link("2001:db8::50")],
            member: [192, 0, 2, 11].into(),
            node: Some("a".into()),
            epoch: 7,
        };
        let reports = RefCell::new(Vec::new());
        let report = |outcome| reports.borrow_mut().push(outcome);
        let webhook = async {
            let mut posts = [next_post(&listener).await, next_post(&listener).await];
            posts.sort_by_key(|(_, body)| body["address"].to_string());
            let [(ipv4, _), (ipv6, _)] = posts;
            answer(ipv6, 204).await;
            answer(ipv4, 503).await;
            let (again, body) = next_post(&listener).await;
            answer(again, 200).await;
            body
        };
        let ((), body) = tokio::join!(announce(&url, &announcement, &report), webhook);
        let expected =
            json!({"address": "192.0.2.50", "member": "192.0.2.11", "node": "a", "epoch": 7});
        assert_eq!(body, expected);
        let refusal = "the webhook has not moved 192.0.2.50: it answers 503 Service Unavailable";
        assert_eq!(reports.into_inner(), [Err(refusal.into()), Ok(())]);
    }
}
