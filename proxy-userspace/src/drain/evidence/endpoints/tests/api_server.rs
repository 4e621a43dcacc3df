//! An API server in memory, whose watches can die in silence.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, Mutex, MutexGuard},
};

use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use http_body_util::StreamBody;
use hyper::{Method, Request, Response, body::Frame};
use kube::{Client, client::Body};
use serde_json::{Value, json};
use tokio::sync::mpsc;

type Chunks = BoxStream<'static, Result<Frame<Bytes>, Infallible>>;

#[derive(Clone, Default)]
pub struct ApiServer(Arc<Mutex<State>>);

#[derive(Default)]
pub struct State {
    /// By resource and name.
    objects: BTreeMap<String, BTreeMap<String, Value>>,
    watches: BTreeMap<String, mpsc::UnboundedSender<Value>>,
    /// What the dead watches have missed, by resource.
    missed: BTreeMap<String, Vec<Value>>,
    /// Such as "DELETE endpointslices". A watch counts as WATCH.
    pub requests: Vec<String>,
    pub forbidden: Option<&'static str>,
}

impl ApiServer {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn client(&self) -> Client {
        let server = self.clone();
        let service = tower::service_fn(move |request: Request<Body>| {
            let server = server.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect_bytes().await?;
                let (status, values) = server.state().answer(&head.method, &head.uri, &body);
                let line = |value: Value| Ok(Frame::data(Bytes::from(format!("{value}\n"))));
                let chunks: Chunks = values.map(line).boxed();
                let response = Response::builder().status(status);
                kube::Result::<_>::Ok(response.body(StreamBody::new(chunks)).unwrap())
            }
        });
        Client::new(service, "egress")
    }
}

impl State {
    pub fn put(&mut self, resource: &str, mut object: Value) {
        object["metadata"]["resourceVersion"] = "1".into();
        let name = object["metadata"]["name"].as_str().unwrap().to_owned();
        self.objects
            .entry(resource.into())
            .or_default()
            .insert(name, object.clone());
        self.send(resource, json!({"type": "MODIFIED", "object": object}));
    }

    /// The open watch of `resource` stays open, and delivers nothing more.
    pub fn silence(&mut self, resource: &str) {
        self.missed.insert(resource.into(), Vec::new());
    }

    pub fn catch_up(&mut self, resource: &str) {
        for event in self.missed.remove(resource).unwrap() {
            self.send(resource, event);
        }
    }

    pub fn end_watch(&mut self, resource: &str) {
        self.watches.remove(resource);
    }

    fn send(&mut self, resource: &str, event: Value) {
        if let Some(missed) = self.missed.get_mut(resource) {
            missed.push(event);
        } else if let Some(watch) = self.watches.get(resource) {
            let _ = watch.send(event);
        }
    }

    fn answer(
        &mut self,
        method: &Method,
        uri: &hyper::Uri,
        body: &[u8],
    ) -> (u16, BoxStream<'static, Value>) {
        let mut path = uri.path().rsplit('/');
        let name = (method == Method::DELETE).then(|| path.next().unwrap());
        let resource = path.next().unwrap();
        let is_watch = uri
            .query()
            .is_some_and(|query| query.contains("watch=true"));
        let verb = if is_watch { "WATCH" } else { method.as_str() };
        self.requests.push(format!("{verb} {resource}"));
        let objects = self.objects.entry(resource.into()).or_default();
        let (status, answer) = match verb {
            _ if self.forbidden == Some(verb) => {
                (403, json!({"code": 403, "message": "forbidden"}))
            }
            "WATCH" => {
                let (sender, mut events) = mpsc::unbounded_channel();
                self.watches.insert(resource.into(), sender);
                self.missed.remove(resource);
                return (
                    200,
                    stream::poll_fn(move |context| events.poll_recv(context)).boxed(),
                );
            }
            "GET" => {
                let items = Vec::from_iter(objects.values());
                (
                    200,
                    json!({"metadata": {"resourceVersion": "1"}, "items": items}),
                )
            }
            "DELETE" => {
                let object = objects.remove(name.unwrap()).unwrap();
                self.send(resource, json!({"type": "DELETED", "object": object}));
                (200, json!({}))
            }
            _ => {
                self.put(resource, serde_json::from_slice(body).unwrap());
                (201, json!({}))
            }
        };
        (status, stream::iter([answer]).boxed())
    }
}
