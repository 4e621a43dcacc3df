//! The objects of the simulated API server: paged lists, watches, creation and deletion.
//!
//! Of selectors it knows only `metadata.name`.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
    net::TcpStream,
    sync::{Condvar, Mutex, MutexGuard},
    time::Instant,
};

use serde::Serialize;
use serde_json::{Value, json};

use super::{
    objects::PROXY,
    server::{Request, answer},
};

/// What the server was asked, but for Events and the proxy's reads of its Pod and Service proxy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Requests {
    pub pages: usize,
    pub watches: usize,
    pub writes: usize,
    pub bytes_served: usize,
}

impl Requests {
    pub fn total(self) -> usize {
        self.pages + self.watches + self.writes
    }
}

#[derive(Default)]
pub struct State {
    /// JSON by resource and name.
    objects: BTreeMap<String, BTreeMap<String, String>>,
    /// The resource, name and watch event of each change. The version is the length.
    log: Vec<(String, String, String)>,
    /// A watch from before this version is answered 410.
    oldest: usize,
    restarts: usize,
    pub requests: Requests,
    /// The resources that have been watched.
    pub watched: BTreeSet<String>,
    /// Methods and resources that are answered 403.
    pub forbidden: Vec<(&'static str, &'static str)>,
    /// While it is set, all is answered 429 with this `Retry-After`.
    pub retry_after: Option<u32>,
    /// When each of those answers was given.
    pub throttled: Vec<Instant>,
}

type Hook = Box<dyn Fn(&Value) + Send + Sync>;

pub struct Store {
    state: Mutex<State>,
    changed: Condvar,
    on_slice_created: Hook,
}

impl Store {
    pub(super) fn new(on_slice_created: Hook) -> Self {
        Self {
            state: Mutex::default(),
            changed: Condvar::new(),
            on_slice_created,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder has panicked")
    }

    pub fn put(&self, resource: &str, object: Value) {
        self.change(resource, object, true);
    }

    pub fn remove(&self, resource: &str, name: &str) {
        self.change(resource, json!({"metadata": {"name": name}}), false);
    }

    pub fn names(&self, resource: &str) -> Vec<String> {
        let state = self.state();
        let objects = state.objects.get(resource).into_iter().flatten();
        objects.map(|(name, _)| name.clone()).collect()
    }

    pub fn get(&self, resource: &str, name: &str) -> Option<Value> {
        serde_json::from_str(self.state().objects.get(resource)?.get(name)?).ok()
    }

    /// Ends every watch, and forgets the changes that one could be resumed with.
    pub fn restart(&self) {
        let mut state = self.state();
        state.log.push(Default::default());
        state.oldest = state.log.len();
        state.restarts += 1;
        self.changed.notify_all();
    }

    fn change(&self, resource: &str, mut object: Value, exists: bool) {
        let mut state = self.state();
        object["metadata"]["resourceVersion"] = (state.log.len() + 1).to_string().into();
        let name = object["metadata"]["name"].as_str().expect("a name");
        let (objects, text) = (
            state.objects.entry(resource.into()).or_default(),
            object.to_string(),
        );
        let kind = match exists {
            true => (objects.insert(name.into(), text.clone())).map_or("ADDED", |_| "MODIFIED"),
            false if objects.remove(name).is_some() => "DELETED",
            false => return,
        };
        let event = format!("{{\"type\":\"{kind}\",\"object\":{text}}}\n");
        state.log.push((resource.into(), name.into(), event));
        self.changed.notify_all();
    }

    pub(super) fn handle(&self, request: Request, to: &TcpStream) -> io::Result<()> {
        let retry_after = self.state().retry_after;
        if let Some(seconds) = retry_after {
            self.state().throttled.push(Instant::now());
            // As API Priority and Fairness does, it gives the pause in the header alone.
            let header = format!("Retry-After: {seconds}\r\n");
            return answer(to, 429, &header, "Too many requests");
        }
        let mut parts = request.path.rsplit('/');
        let name = (request.method == "DELETE").then(|| parts.next()).flatten();
        let (method, resource) = (&*request.method, parts.next().unwrap_or_default());
        if let ("GET", Some(kind @ ("pods" | "nodes"))) = (method, parts.next()) {
            let object =
                (self.state().objects.get(kind)).and_then(|all| all.get(resource).cloned());
            return match object {
                Some(object) => answer(to, 200, "", &object),
                None => answer(to, 404, "", &status(404, "not found").to_string()),
            };
        }
        if self.state().forbidden.contains(&(method, resource)) {
            return answer(to, 403, "", &status(403, "forbidden").to_string());
        }
        let only = (request.parameter("fieldSelector"))
            .and_then(|selector| selector.strip_prefix("metadata.name%3D"));
        match (method, name) {
            ("GET", _) if request.parameter("watch").is_some() => {
                return self.watch(&request, resource, only, to);
            }
            ("GET", _) => return answer(to, 200, "", &self.page(&request, resource, only)),
            _ if resource == "events" => return answer(to, 201, "", "{}"),
            (_, Some(name)) => self.remove(resource, name),
            (_, None) => {
                let slice = serde_json::from_slice(&request.body)?;
                (self.on_slice_created)(&slice);
                self.put(resource, slice);
            }
        }
        self.state().requests.writes += 1;
        answer(to, 200, "", "{}")
    }

    /// A page gives the version of the first one, so that a watch makes up for changes between.
    fn page(&self, request: &Request, resource: &str, only: Option<&str>) -> String {
        let mut state = self.state();
        let now = state.log.len().to_string();
        let place = request
            .parameter("continue")
            .and_then(|token| token.split_once('_'));
        let (version, from) = place.unwrap_or((&now, ""));
        let limit = request
            .parameter("limit")
            .and_then(|number| number.parse().ok());
        let mut rest = (state.objects.get(resource).into_iter())
            .flat_map(|all| all.range(from.to_owned()..))
            .filter(|(name, _)| only.is_none_or(|only| only == *name));
        let items = rest.by_ref().take(limit.unwrap_or(usize::MAX));
        let items = items.map(|(_, text)| &**text).collect::<Vec<_>>().join(",");
        let next = rest.next().map(|(name, _)| format!("{version}_{name}"));
        let metadata = json!({"resourceVersion": version, "continue": next});
        let is_routine = matches!(only, Some(PROXY | "cilium" | "kube-router"));
        state.requests.pages += usize::from(!is_routine);
        state.requests.bytes_served += items.len();
        format!("{{\"metadata\":{metadata},\"items\":[{items}]}}")
    }

    fn watch(
        &self,
        request: &Request,
        resource: &str,
        only: Option<&str>,
        mut to: &TcpStream,
    ) -> io::Result<()> {
        let version = request
            .parameter("resourceVersion")
            .and_then(|number| number.parse().ok());
        let mut sent: usize = version.expect("a watch from a version");
        to.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")?;
        let mut send = |text: &str| write!(to, "{:x}\r\n{text}\r\n", text.len());
        let mut state = self.state();
        state.requests.watches += usize::from(only != Some(PROXY));
        state.watched.insert(resource.into());
        let restarts = state.restarts;
        if sent < state.oldest {
            send(&format!(
                "{}\n",
                json!({"type": "ERROR", "object": status(410, "too old")})
            ))?;
            return send("");
        }
        loop {
            let is_idle = |it: &mut State| it.log.len() == sent && it.restarts == restarts;
            state = (self.changed.wait_while(state, is_idle)).expect("no holder has panicked");
            if state.restarts != restarts {
                return send("");
            }
            let events: String = (state.log[sent..].iter())
                .filter(|(of, name, _)| of == resource && only.is_none_or(|only| only == name))
                .map(|(.., event)| &**event)
                .collect();
            sent = state.log.len();
            state.requests.bytes_served += events.len();
            drop(state);
            if !events.is_empty() {
                send(&events)?;
            }
            state = self.state();
        }
    }
}

fn status(code: u16, message: &str) -> Value {
    json!({"kind": "Status", "status": "Failure", "code": code, "message": message})
}
