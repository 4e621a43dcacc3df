//! One request, on its way to the API server and back.

use std::{future::pending, sync::Arc, time::Instant};

use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::{
    Method, Request, Response, StatusCode, Uri, Version,
    body::{Body as _, Incoming},
    header::{self, HeaderValue},
};
use tower_http::timeout::TimeoutBody;

use super::{
    Body,
    audit::{Line, Slot},
    connection::{Busy, Connection},
    headers,
    identity::Identity,
    refusal::Refusal,
    setup::Setup,
    tunnel, verb, watch,
};

/// For a caller that hung up before its answer, as other proxies have it.
const HUNG_UP: u16 = 499;
const LOGGED_PATH_BYTES: usize = 2048;

/// What is known of a request so far. It is counted and logged when it is dropped, so also when
/// the caller does not wait.
struct Record {
    connection: Arc<Connection>,
    slot: Option<Slot>,
    began: Instant,
    uri: Uri,
    verb: &'static str,
    identity: Option<Arc<Identity>>,
    code: u16,
    refused: Option<String>,
}

pub async fn answer(request: Request<Incoming>, busy: Busy) -> Response<Body> {
    let (connection, version) = (busy.0.clone(), request.version());
    let is_upgrade = headers::upgrade(request.headers()).is_some();
    let mut record = Record {
        slot: connection.proxy.audit.reserve(),
        began: Instant::now(),
        uri: request.uri().clone(),
        verb: verb::of(request.method(), request.uri(), is_upgrade),
        identity: None,
        code: HUNG_UP,
        refused: None,
        connection,
    };
    let mut response = relay(request, busy, &mut record)
        .await
        .unwrap_or_else(|refusal| {
            let response = refusal.response();
            record.refused = Some(refusal.message);
            response
        });
    record.code = response.status().as_u16();
    // HTTP/1.1 cannot say "no more" between requests, and a close could cross the next one.
    let stays_http1 = version < Version::HTTP_2 && !response.status().is_informational();
    if stays_http1 && record.connection.proxy.signalled.get() {
        let close = HeaderValue::from_static("close");
        response.headers_mut().insert(header::CONNECTION, close);
    }
    response
}

async fn relay(
    mut request: Request<Incoming>,
    busy: Busy,
    record: &mut Record,
) -> Result<Response<Body>, Refusal> {
    let proxy = record.connection.proxy.clone();
    let (setup, is_watch) = (proxy.setup(), record.verb == verb::WATCH);
    let limits = setup.config.limits;
    let caller = headers::upgrade(request.headers()).map(|_| hyper::upgrade::on(&mut request));
    let request = prepare(request, &setup, record)?;
    if record.slot.is_none() {
        let why = "the audit log cannot be written, so no request is passed on";
        return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, why));
    }
    let place = proxy
        .traffic
        .requests
        .take(limits.requests)
        .ok_or_else(|| {
            let why = format!(
                "the limit of {} requests in flight is reached",
                limits.requests
            );
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, why)
        })?;
    let held = (busy, place);
    let mut response = setup.pool.value.send(request).await?;

    let stop = async move {
        if is_watch {
            proxy.until_closing().await
        } else {
            pending().await
        }
    };
    // Before the API server has agreed, a tunnel would let the caller write requests of its own.
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let unasked = || Refusal::new(StatusCode::BAD_GATEWAY, "the API server switched protocols");
        let (caller, server) = (
            caller.ok_or_else(unasked)?,
            hyper::upgrade::on(&mut response),
        );
        let session = tunnel::carry(caller, server, stop, limits.client_timeout);
        tokio::spawn(session.map(move |()| drop(held)));
        return Ok(response.map(|_| Body::default()));
    }
    let (mut head, body) = response.into_parts();
    headers::end_hop(&mut head.headers);
    let body = match is_watch && head.status == StatusCode::OK {
        true => watch::until(stop.boxed(), &head.headers, body),
        false => body.map_err(Into::into).boxed_unsync(),
    };
    // The closure lasts as long as the body does.
    let body = body.map_err(move |error| (&held, error).1);
    Ok(Response::from_parts(head, body.boxed_unsync()))
}

/// The request as the API server is to see it, if it is to see it.
fn prepare(
    request: Request<Incoming>,
    setup: &Arc<Setup>,
    record: &mut Record,
) -> Result<Request<Body>, Refusal> {
    let (mut head, body) = request.into_parts();
    let connection = &record.connection;
    let agent = setup.agent.as_ref().zip(setup.config.auth.as_ref());
    if let Some(agent) = agent {
        record.identity = Some(connection.identity(setup, agent)?);
        headers::refuse_impersonation(&head.headers)?;
    }
    headers::forward(&mut head.headers, connection.peer.ip());
    if let Some(((agent, _), identity)) = agent.zip(record.identity.as_ref()) {
        headers::impersonate(&mut head.headers, &agent.bearer.value, identity);
    }
    if record.verb == verb::WATCH {
        // The ends of compressed events could not be told.
        head.headers.remove(header::ACCEPT_ENCODING);
    }

    // Only the path is the caller's, whatever host it has named.
    let mut target = setup.upstream.clone().into_parts();
    target.path_and_query = head.uri.path_and_query().cloned();
    let is_plain = head.method != Method::CONNECT && head.uri.path().starts_with('/');
    head.uri = (Uri::from_parts(target).ok().filter(|_| is_plain)).ok_or_else(|| {
        let why = "this is no forward proxy; give its URL as the cluster's `server`";
        Refusal::new(StatusCode::BAD_REQUEST, why)
    })?;
    head.version = Version::HTTP_11;
    head.extensions.clear();
    let body = match body.is_end_stream() {
        true => Body::default(),
        false => TimeoutBody::new(setup.config.limits.client_timeout, body).boxed_unsync(),
    };
    Ok(Request::from_parts(head, body))
}

impl Drop for Record {
    fn drop(&mut self) {
        let (took, path) = (self.began.elapsed(), self.uri.path());
        (self.connection.proxy.metrics).count_request(self.verb, self.code, took);
        if let Some(slot) = self.slot.take() {
            slot.fill(Line {
                client: self.connection.peer,
                user: self.identity.as_ref().map(|it| it.user.as_str()),
                groups: self.identity.as_ref().map(|it| it.groups.as_slice()),
                verb: self.verb,
                path: &path[..path.floor_char_boundary(LOGGED_PATH_BYTES)],
                code: self.code,
                seconds: took.as_micros() as f64 / 1e6,
                refused: self.refused.as_deref(),
            });
        }
    }
}
