//! Which request gets which answer.

use std::sync::Arc;

use hyper::{Method, StatusCode, header::HeaderValue, http::request::Parts};
use serde::Serialize;
use tokio_util::sync::CancellationToken;

use super::{
    limit::ConcurrencyLimit,
    status_key::{self, Access},
};
use crate::{
    drain::{Hook, Run, Trigger},
    floating::MoveError,
    health::{self, Audience, Signature},
    model::{
        handover::ExitReport,
        status::{CALLER_HEADER, FlowQuery, MoveQuery},
    },
    net::server::{
        ConnectionSlot, Router,
        answer::{Answer, JSON, Refusal, answer, json, to_json},
    },
    proxy::{metrics::Format, state::Gateway, views},
};

/// kubelet reads 10,240 bytes of a hook's answer. One is left for the newline.
const HOOK_BYTES: usize = 10_239;

pub struct Routes {
    gateway: Arc<Gateway>,
    status_key: Option<String>,
    closing: CancellationToken,
    signature: Signature,
    /// Three limits, so that workloads hold up neither a scrape nor a person at the Pod's shell.
    loopback: ConcurrencyLimit,
    scrapes: ConcurrencyLimit,
    others: ConcurrencyLimit,
}

/// One request.
struct Call<'a> {
    method: &'a Method,
    query: &'a str,
    accept: Option<&'a HeaderValue>,
    slot: &'a ConnectionSlot,
    audience: Audience,
    access: Access,
    /// A key was asked of it.
    needs_key: bool,
}

impl Routes {
    /// Callers that still wait when `closing` is cancelled are told that the gateway exits.
    pub fn new(
        gateway: Arc<Gateway>,
        status_key: Option<String>,
        closing: CancellationToken,
    ) -> Self {
        Self {
            signature: Signature::new(gateway.pod.ips.clone()),
            gateway,
            status_key,
            closing,
            loopback: ConcurrencyLimit::new(1),
            scrapes: ConcurrencyLimit::new(2),
            others: ConcurrencyLimit::new(1),
        }
    }
}

impl Router for Routes {
    async fn answer(&self, request: &Parts, slot: &ConnectionSlot) -> Answer {
        let (peer, audience) = (slot.peer().to_canonical(), Audience::of(slot.peer()));
        let is_outside =
            || !audience.is_local() && !self.gateway.pod.own_addresses().contains(&peer);
        let key = self.status_key.as_deref().filter(|_| is_outside());
        let (access, query) = status_key::check(key, request.uri.query().unwrap_or_default());
        let call = Call {
            // hyper leaves the body out.
            method: match &request.method {
                &Method::HEAD => &Method::GET,
                method => method,
            },
            query: &query,
            accept: request.headers.get("accept"),
            slot,
            audience,
            access,
            needs_key: key.is_some(),
        };
        let result = self.route(request.uri.path(), &call).await;
        let answer = self.signature.sign(result, self.gateway.is_draining());
        name_caller(answer, slot)
    }
}

impl Routes {
    async fn route(&self, path: &str, call: &Call<'_>) -> Result<Answer, Refusal> {
        let audience = call.audience;
        match (path, call.method) {
            ("/status", &Method::GET) if call.access == Access::NoKey => {
                json(StatusCode::OK, &views::brief_status(&self.gateway))
            }
            ("/metrics" | "/status" | "/flows" | "/drain", &Method::GET)
                if call.access != Access::Granted =>
            {
                let cause = "this needs the status key, which under the chart and the operator is \
                             the Pod's UID; send it as ?key=, or give a command --key";
                Err(Refusal::new(StatusCode::FORBIDDEN, cause))
            }
            ("/metrics", &Method::GET) => self.metrics(call).await,
            ("/status", &Method::GET) => {
                let has_key = call.needs_key && call.access == Access::Granted;
                let view = move |gateway: &_| Ok(views::status(gateway, audience, has_key));
                self.show(call, view).await
            }
            ("/flows", &Method::GET) => self.flows(call).await,
            ("/flows", &Method::DELETE) => self.close_flows(call).await,
            ("/flows/refused", &Method::GET) => self.refused_flows(call).await,
            ("/preshutdown", &Method::GET) => self.preshutdown(call).await,
            ("/drain", &Method::GET) => self.show(call, |gateway| Ok(gateway.drain_status())).await,
            ("/drain", &Method::POST) => self.begin_drain(call).await,
            ("/drain", &Method::DELETE) => self.cancel_drain(call),
            ("/move", &Method::POST) => self.move_addresses(call).await,
            ("/move", _) => Err(Refusal::wrong_method("POST")),
            ("/metrics" | "/status" | "/preshutdown" | "/flows/refused", _) => {
                Err(Refusal::wrong_method("GET"))
            }
            ("/flows", _) => Err(Refusal::wrong_method("GET, DELETE")),
            ("/drain", _) => Err(Refusal::wrong_method("GET, POST, DELETE")),
            _ => health::route(call.method, path, call.query, |probe| {
                probe.checks(&self.gateway.facts(audience))
            }),
        }
    }

    async fn metrics(&self, call: &Call<'_>) -> Result<Answer, Refusal> {
        let gateway = self.gateway.clone();
        let accept = call.accept.and_then(|value| value.to_str().ok());
        let format = Format::accepted(accept.unwrap_or_default());
        let work = move || match views::scrape(&gateway).into_text(format) {
            Ok(text) => Ok(text.into_bytes()),
            Err(error) => Err(Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error)),
        };
        let body = self.limit(call, &self.scrapes).render(call.slot, work);
        Ok(answer(StatusCode::OK, format.content_type(), body.await?))
    }

    async fn flows(&self, call: &Call<'_>) -> Result<Answer, Refusal> {
        let query = FlowQuery::parse(call.query).map_err(Refusal::bad_request)?;
        if query.client.is_some() {
            // The count alone would tell who the clients are.
            call.require_loopback("the client filter")?;
        }
        let audience = call.audience;
        let view = move |gateway: &_| {
            views::flows(gateway, &query, audience).map_err(|cause| unreadable(audience, cause))
        };
        self.show(call, view).await
    }

    async fn refused_flows(&self, call: &Call<'_>) -> Result<Answer, Refusal> {
        call.require_loopback("GET /flows/refused")?;
        let query = FlowQuery::parse(call.query).map_err(Refusal::bad_request)?;
        let view = move |gateway: &_| {
            views::refusals(gateway, &query).map_err(|cause| unreadable(Audience::Loopback, cause))
        };
        self.show(call, view).await
    }

    async fn close_flows(&self, call: &Call<'_>) -> Result<Answer, Refusal> {
        call.require_loopback("DELETE /flows")?;
        let query = FlowQuery::parse(call.query).map_err(Refusal::bad_request)?;
        if !query.has_filter() {
            let cause = "pick the flows to close, by service or client";
            return Err(Refusal::bad_request(cause));
        }
        let view = move |gateway: &_| {
            views::close_flows(gateway, &query).map_err(|e| unreadable(Audience::Loopback, e))
        };
        self.show(call, view).await
    }

    async fn preshutdown(&self, call: &Call<'_>) -> Result<Answer, Refusal> {
        Refusal::if_greedy(call.slot)?;
        let Gateway {
            cluster, drainer, ..
        } = &*self.gateway;
        let switch = call.switch(["observe", "hook"])?;
        let is_hook = switch == Some("hook");
        let _local = (is_hook && call.audience.is_local()).then(|| drainer.hook_waits(Hook::Local));
        match switch {
            Some("observe") => return self.report(call, drainer.observe()).await,
            Some(_) if let Some(answer) = self.hand_over().await => return answer,
            _ => {}
        }
        // Not before this point, or a workload could turn a handover into resets.
        let _remote = is_hook.then(|| drainer.hook_waits(Hook::Remote));
        // Any workload can call, so only a deletion in the API makes this a drain. The hook may
        // come before the watch shows that, and so it observes meanwhile.
        cluster.recheck_pod();
        tokio::select! {
            biased;
            _ = cluster.until(|facts| facts.pod_deleted) => {}
            answer = async { self.report(call, drainer.observe()).await } => return answer,
        }
        self.report(call, drainer.begin(Trigger::Hook)).await
    }

    async fn begin_drain(&self, call: &Call<'_>) -> Result<Answer, Refusal> {
        call.require_loopback("POST /drain")?;
        let switch = call.switch(["wait", "hook"])?;
        let hook = (switch == Some("hook")).then(|| self.gateway.drainer.hook_waits(Hook::Local));
        if hook.is_some()
            && let Some(answer) = self.hand_over().await
        {
            return answer;
        }
        let run = self.gateway.drain(Trigger::Hook);
        if switch.is_some() {
            self.report(call, run).await
        } else {
            json(StatusCode::ACCEPTED, &self.gateway.drain_status())
        }
    }

    /// A hook's answer if the data plane goes to the next process. It changes nothing: SIGTERM asks again.
    async fn hand_over(&self) -> Option<Result<Answer, Refusal>> {
        let next_process = self
            .gateway
            .drainer
            .handover()
            .next_process(Trigger::Hook)
            .await?;
        Some(json(StatusCode::OK, &ExitReport::to(next_process)))
    }

    fn cancel_drain(&self, call: &Call) -> Result<Answer, Refusal> {
        call.require_loopback("DELETE /drain")?;
        let cancelled = self.gateway.drainer.cancel();
        cancelled.map_err(|cause| Refusal::new(StatusCode::CONFLICT, cause))?;
        json(StatusCode::OK, &self.gateway.drain_status())
    }

    async fn move_addresses(&self, call: &Call<'_>) -> Result<Answer, Refusal> {
        call.require_loopback("POST /move")?;
        Refusal::if_greedy(call.slot)?;
        let query = MoveQuery::parse(call.query).map_err(Refusal::bad_request)?;
        match self.gateway.floating.move_addresses(query.to).await {
            Ok(status) => json(StatusCode::OK, &status),
            Err(cause @ MoveError::TimedOut) => {
                Err(Refusal::new(StatusCode::GATEWAY_TIMEOUT, cause))
            }
            Err(cause) => Err(Refusal::new(StatusCode::CONFLICT, cause)),
        }
    }

    async fn report(&self, call: &Call<'_>, run: Run) -> Result<Answer, Refusal> {
        // kubelet's hook has no key, and needs none of the lists that name Services.
        let bytes = if call.access == Access::Granted {
            HOOK_BYTES
        } else {
            0
        };
        tokio::select! {
            biased;
            report = run.wait() => json(StatusCode::OK, &report.abridged(bytes)),
            () = self.closing.cancelled() => Err(Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "the gateway is exiting, and leaves forwarding to its successor",
            )),
        }
    }

    /// Answers with a view as JSON.
    async fn show<T: Serialize>(
        &self,
        call: &Call<'_>,
        view: impl FnOnce(&Gateway) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<Answer, Refusal> {
        let gateway = self.gateway.clone();
        let work = move || to_json(&view(&gateway)?);
        let body = self.limit(call, &self.others).render(call.slot, work);
        Ok(answer(StatusCode::OK, JSON, body.await?))
    }

    fn limit<'a>(&'a self, call: &Call, remote: &'a ConcurrencyLimit) -> &'a ConcurrencyLimit {
        match call.audience {
            Audience::Loopback => &self.loopback,
            Audience::Anyone => remote,
        }
    }
}

impl Call<'_> {
    /// Reads the query of a route that takes at most one of two switches.
    fn switch(&self, names: [&'static str; 2]) -> Result<Option<&'static str>, Refusal> {
        let is_set =
            |name: &&str| matches!(self.query.strip_prefix(name), Some("" | "=" | "=true"));
        match names.into_iter().find(is_set) {
            None if !self.query.is_empty() => Err(Refusal::bad_request(format!(
                "the only parameter is `{}`, or else `{}`",
                names[0], names[1]
            ))),
            name => Ok(name),
        }
    }

    fn require_loopback(&self, what: &str) -> Result<(), Refusal> {
        if !self.audience.is_local() {
            let cause = format!("{what} is for loopback only; call from inside the Pod");
            return Err(Refusal::new(StatusCode::FORBIDDEN, cause));
        }
        Ok(())
    }
}

/// Tells a caller the address from which it is seen to come.
pub(super) fn name_caller(mut answer: Answer, slot: &ConnectionSlot) -> Answer {
    if let Ok(peer) = HeaderValue::try_from(slot.peer().to_canonical().to_string()) {
        answer.headers_mut().insert(CALLER_HEADER, peer);
    }
    answer
}

fn unreadable(audience: Audience, cause: impl std::fmt::Display) -> Refusal {
    let cause = audience.tell("the flow table cannot be read", cause);
    Refusal::new(StatusCode::SERVICE_UNAVAILABLE, cause)
}
