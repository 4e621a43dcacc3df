//! Calls to witnesses. Whatever is not a well-formed answer is no evidence.

use std::{net::SocketAddr, time::Duration};

use hyper::{StatusCode, Uri};
use serde::de::DeserializeOwned;

use crate::{
    drain::decision::{Call, WitnessAnswer, WitnessInfo},
    model::{
        status::Problem,
        witness::{KubeProxy, KubeProxyState, MAX_REPLY_BYTES, MarkerReply},
    },
    net::http::Request,
};

/// The most characters of a witness's own words that go into a report.
const MOST_CHARS: usize = 253;

#[derive(Debug, thiserror::Error)]
pub(super) enum NoEvidence {
    #[error("its witness is at its rate limit")]
    Busy,
    #[error("its witness does not answer: {0}")]
    Unreachable(String),
    #[error("its witness answers {0}{1}")]
    Refused(u16, String),
    #[error("the answer is not a witness's")]
    Malformed,
}

/// Asks a node's witness whether it has seen the marker.
pub async fn ask_for_marker(call: &Call) -> WitnessAnswer {
    let reply = get::<MarkerReply>(call.address, &call.query.path(), call.time_limit).await;
    match reply {
        Err(cause) => WitnessAnswer::Silent(cause.to_string()),
        // The node list can be behind, and the address another Pod's by now.
        Ok(reply) if !reply.node.is_empty() && *reply.node != *call.node => {
            let other = plain(&reply.node);
            WitnessAnswer::Silent(format!("the witness of {other} answers at its address"))
        }
        Ok(reply) if reply.seen => {
            match reply.ipvs || reply.kube_proxy.state == KubeProxyState::Absent {
                true => WitnessAnswer::SeenMidSync,
                false => WitnessAnswer::Seen,
            }
        }
        Ok(reply) => {
            let mut why = info(&reply.node, &reply.kube_proxy).kube_proxy;
            if let Some(error) = &reply.error {
                why += &format!("; the last dial of the marker: {}", plain(error));
            }
            WitnessAnswer::Unseen(why)
        }
    }
}

pub(super) async fn get<T: DeserializeOwned>(
    address: SocketAddr,
    path: &str,
    time_limit: Duration,
) -> Result<T, NoEvidence> {
    let unreachable = |cause: &dyn ToString| NoEvidence::Unreachable(cause.to_string());
    let url = format!("http://{address}{path}").parse::<Uri>();
    let request = Request::get(url.map_err(|cause| unreachable(&cause))?);
    let request = request.time_limit(time_limit).body_limit(MAX_REPLY_BYTES);
    let response = request.then_reset().send_to(address).await;
    let response = response.map_err(|cause| unreachable(&cause))?;
    match response.status() {
        StatusCode::OK => serde_json::from_slice(response.body()).or(Err(NoEvidence::Malformed)),
        StatusCode::TOO_MANY_REQUESTS => Err(NoEvidence::Busy),
        status => {
            let problem = serde_json::from_slice::<Problem>(response.body());
            let cause = problem.map(|problem| format!(": {}", plain(&problem.error)));
            Err(NoEvidence::Refused(
                status.as_u16(),
                cause.unwrap_or_default(),
            ))
        }
    }
}

pub(super) fn info(node: &str, kube_proxy: &KubeProxy) -> WitnessInfo {
    WitnessInfo {
        node: plain(node),
        kube_proxy: plain(&kube_proxy.to_string()),
    }
}

/// Another process's words, made fit for a terminal and a short report.
pub(super) fn plain(text: &str) -> String {
    let printable = text.chars().map(|c| if c.is_control() { ' ' } else { c });
    printable.take(MOST_CHARS).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;
    use crate::{
        drain::decision::CallId,
        model::{
            Family,
            witness::{MarkerQuery, Token},
        },
    };

    async fn answer(status: u16, body: impl ToString) -> WitnessAnswer {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let call = Call {
            id: CallId(1),
            node: "a".into(),
            address: listener.local_addr().unwrap(),
            query: MarkerQuery {
                token: Token(1),
                family: Family::V4,
            },
            time_limit: Duration::from_secs(20),
        };
        let answer = format!("HTTP/1.1 {status} X\r\n\r\n{}", body.to_string());
        tokio::spawn(async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            assert_ne!(stream.read(&mut [0; 1024]).await.unwrap(), 0);
            stream.write_all(answer.as_bytes()).await.unwrap();
        });
        ask_for_marker(&call).await
    }

    #[tokio::test]
    async fn only_the_right_nodes_own_yes_confirms_it() {
        let reply = |node, seen, state| json!({"node": node, "seen": seen, "kubeProxy": {"state": state, "detail": "a\nb"}});
        assert_eq!(
            answer(200, reply("a", true, "unhealthy")).await,
            WitnessAnswer::Seen
        );
        assert_eq!(
            answer(200, reply("a", false, "healthy")).await,
            WitnessAnswer::Unseen("kube-proxy is healthy (a b)".into())
        );
        let mut ipvs = reply("a", true, "healthy");
        ipvs["ipvs"] = true.into();
        for body in [ipvs, reply("a", true, "absent")] {
            assert_eq!(answer(200, body).await, WitnessAnswer::SeenMidSync);
        }
        for (status, body) in [
            (200, reply("b", true, "healthy")),
            (429, reply("a", true, "healthy")),
            (404, json!({"error": "no marker"})),
            (200, json!({"seen": true})),
            (200, json!("x".repeat(MAX_REPLY_BYTES))),
        ] {
            let given = answer(status, &body).await;
            assert!(matches!(given, WitnessAnswer::Silent(_)), "{status} {body}");
        }
    }
}
