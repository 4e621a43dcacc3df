//! One request, on its way to the API server and back.

use std::{
    future::pending,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper::{
    Method, Request, Response, StatusCode, Uri, Version,
    body::{Body as _, Incoming},
    header::{self, HeaderValue},
};
use tokio::time::timeout;
use tower_http::timeout::TimeoutBody;

use super::{
    Body,
    audit::{Line, Slot, Stage},
    connection::{Busy, Connection},
    headers,
    identity::Identity,
    refusal::{HUNG_UP, Refusal},
    setup::Setup,
    state::{Count, Permit},
    stream, token, tunnel,
    upstream::UploadError,
    verb, watch,
};

/// A read that has no answer for this long gets a first audit line too.
const SLOW_READ: Duration = Duration::from_secs(1);
const NO_AUDIT: &str = "the audit log cannot be written, so no request is passed on";
const REFUSAL_BYTES: u64 = 1024;
const LOGGED_PATH_BYTES: usize = 2048;
const LOGGED_METHOD_BYTES: usize = 32;

/// What is known of a request so far. It is counted and logged when it is dropped, so also when
/// the caller does not wait.
struct Record {
    connection: Arc<Connection>,
    slot: Option<Slot>,
    /// Set once it has a first line.
    id: Option<String>,
    began: Instant,
    method: Method,
    uri: Uri,
    verb: &'static str,
    identity: Option<Arc<Identity>>,
    code: u16,
    refused: Option<String>,
}

/// The request is on record from this call on, even if the future is never polled.
pub fn answer(request: Request<Incoming>, busy: Busy) -> impl Future<Output = Response<Body>> {
    let record = Record {
        connection: busy.0.clone(),
        slot: busy.0.proxy.audit.reserve(),
        id: None,
        began: Instant::now(),
        method: request.method().clone(),
        uri: request.uri().clone(),
        verb: verb::of(request.method(), request.uri()),
        identity: None,
        code: HUNG_UP.as_u16(),
        refused: None,
    };
    respond(request, busy, record)
}

async fn respond(request: Request<Incoming>, busy: Busy, mut record: Record) -> Response<Body> {
    let version = request.version();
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
    let (connection, version) = (record.connection.clone(), request.version());
    let (proxy, setup) = (connection.proxy.clone(), connection.proxy.setup());
    let limits = setup.config.limits;
    let is_watch = record.verb == verb::WATCH;
    let is_log = verb::follows_log(&record.method, &record.uri);
    let caller = headers::upgrade(request.headers()).map(|_| hyper::upgrade::on(&mut request));
    let mut request = prepare(request, &setup, record)?;
    if is_watch || is_log {
        // The ends of compressed events could not be told.
        request.headers_mut().remove(header::ACCEPT_ENCODING);
    }
    let has_token = token::is_shown(request.headers());
    let permits = admit(record, has_token)?;
    let sent = send(request, &setup, record);
    let mut response = (proxy.exiting.run_until_cancelled(sent).await).ok_or_else(|| {
        let why = "the proxy is exiting; the API server may yet carry the request out";
        Refusal::new(StatusCode::GATEWAY_TIMEOUT, why)
    })??;
    // A short 401 holds no permit, however slowly it is read.
    let is_unknown = response.status() == StatusCode::UNAUTHORIZED;
    let is_short =
        (response.body().size_hint().upper()).is_some_and(|bytes| bytes <= REFUSAL_BYTES);
    let held = (busy, (!is_unknown || !is_short).then_some(permits));
    if has_token && !is_unknown {
        connection.mark_authenticated();
    }

    let revoked = connection.clone().until_revoked(record.identity.clone());
    let closing = async move {
        if is_watch || is_log {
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
        if !is_watch {
            record.verb = verb::CONNECT;
        }
        let session = tunnel::carry(caller, server, closing, limits.client_timeout);
        tokio::spawn(first_of(revoked, session).map(move |()| drop(held)));
        return Ok(response.map(|_| Body::default()));
    }
    let (mut head, body) = response.into_parts();
    headers::end_hop(&mut head.headers);
    if body.is_end_stream() {
        return Ok(Response::from_parts(head, Body::default()));
    }
    let body = match head.status {
        StatusCode::OK if is_watch => {
            watch::until(first_of(revoked, closing).boxed(), &head.headers, body)
        }
        StatusCode::OK if is_log => {
            stream::cut_at(revoked.boxed(), watch::log_until(closing.boxed(), body))
        }
        _ => stream::cut_at(revoked.boxed(), body.map_err(Into::into).boxed_unsync()),
    };
    // The closure lasts as long as the body does.
    let body = body.map_err(move |error| (&held, error).1).boxed_unsync();
    let body = match version {
        Version::HTTP_2 => {
            stream::while_read(body, limits.idle_timeout, move || connection.stall())
        }
        _ => body,
    };
    Ok(Response::from_parts(head, body))
}

/// Passes the request on. Unless it only reads, stdout has taken a line for it by then.
async fn send(
    request: Request<Body>,
    setup: &Setup,
    record: &mut Record,
) -> Result<Response<Incoming>, Refusal> {
    let is_read = request.method().is_safe() && headers::upgrade(request.headers()).is_none();
    let mut answer = pin!(setup.pool.value.send(request));
    if is_read {
        if let Ok(answer) = timeout(SLOW_READ, &mut answer).await {
            return answer;
        }
        record.log_received();
    } else if !record.log_received() || !record.connection.proxy.audit.flush().await {
        return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, NO_AUDIT));
    }
    answer.await
}

async fn first_of(one: impl Future<Output = ()>, other: impl Future<Output = ()>) {
    tokio::select! {
        biased;
        () = one => {}
        () = other => {}
    }
}

/// The request's permits under the concurrency limits. Callers with no credential share a quarter.
fn admit(record: &Record, has_token: bool) -> Result<(Permit, Option<Permit>), Refusal> {
    let proxy = &record.connection.proxy;
    let unavailable = |why| Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, why));
    if record.slot.is_none() {
        return unavailable(NO_AUDIT);
    }
    if proxy.exiting.is_cancelled() {
        return unavailable("the proxy is exiting");
    }
    let take = |count: &Count, limit: u32, kind: &str| {
        count.take(limit).ok_or_else(|| {
            let why = format!("the limit of {limit} {kind} in flight is reached");
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, why)
        })
    };
    let (traffic, limit) = (&proxy.traffic, proxy.limits().requests);
    let share = || {
        take(
            &traffic.anonymous_requests,
            limit.div_ceil(4),
            "anonymous requests",
        )
    };
    let share = (!has_token).then(share).transpose()?;
    Ok((take(&traffic.requests, limit, "requests")?, share))
}

/// The request as the API server is to see it, if it is to see it.
fn prepare(
    request: Request<Incoming>,
    setup: &Arc<Setup>,
    record: &mut Record,
) -> Result<Request<Body>, Refusal> {
    let (mut head, body) = request.into_parts();
    let connection = &record.connection;
    let impersonator = setup.auth();
    if let Some(impersonator) = impersonator {
        record.identity = Some(connection.identity(setup, impersonator)?);
        headers::refuse_impersonation(&head.headers)?;
    }
    headers::forward(&mut head.headers, connection.peer.ip());
    if let Some(((impersonator, _), identity)) = impersonator.zip(record.identity.as_ref()) {
        headers::impersonate(&mut head.headers, &impersonator.bearer.value, identity);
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
        false => {
            let limit = setup.config.limits.client_timeout;
            TimeoutBody::new(limit, body.map_err(UploadError)).boxed_unsync()
        }
    };
    Ok(Request::from_parts(head, body))
}

impl Record {
    /// False if the log has no room.
    fn log_received(&mut self) -> bool {
        let Some(slot) = self.connection.proxy.audit.reserve() else {
            return false;
        };
        self.id = Some(format!("{:016x}", fastrand::u64(..)));
        slot.fill(self.line(Stage::RECEIVED));
        true
    }

    fn line<'a>(&'a self, stage: Stage<'a>) -> Line<'a> {
        let (method, path) = (self.method.as_str(), self.uri.path());
        let identity = self.identity.as_deref();
        Line {
            id: self.id.as_deref(),
            client: self.connection.peer,
            user: identity.map(|identity| identity.user.as_str()),
            groups: identity.map(|identity| identity.groups.as_slice()),
            method: &method[..method.floor_char_boundary(LOGGED_METHOD_BYTES)],
            verb: self.verb,
            path: &path[..path.floor_char_boundary(LOGGED_PATH_BYTES)],
            stage,
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let took = self.began.elapsed();
        (self.connection.proxy.metrics).count_request(self.verb, self.code, took);
        if let Some(slot) = self.slot.take() {
            slot.fill(self.line(Stage::Answered {
                code: self.code,
                seconds: took.as_micros() as f64 / 1e6,
                refused: self.refused.as_deref(),
            }));
        }
    }
}
