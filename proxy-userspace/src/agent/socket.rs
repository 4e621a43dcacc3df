//! Answers the plugin. What the watches have yet to bring is fetched here, so that the reconciler
//! never waits for the API.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::{Arc, mpsc},
    time::Duration,
};

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::{oneshot, watch},
    time::{sleep, timeout},
};
use tracing::debug;

use super::{
    files::{self, FileError, cannot},
    health::Health,
    members::Known,
    message::{MAX_BYTES, Reply, Request},
    reconciler::{Job, Start},
    sandbox::PodRef,
    view::{Pod, PodObject, View},
};
use crate::{k8s::api, net::outage::Outage};

const REQUEST_TIME: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Server {
    pub client: Client,
    pub view: watch::Receiver<View>,
    pub jobs: mpsc::Sender<Job>,
    pub health: Arc<Health>,
}

/// The caller has claimed the directory, so a socket there is a dead agent's.
pub fn bind(path: &Path) -> Result<UnixListener, FileError> {
    files::remove(path)?;
    let listener = UnixListener::bind(path).map_err(cannot("listen on", path))?;
    fs::set_permissions(path, Permissions::from_mode(0o600)).map_err(cannot("protect", path))?;
    Ok(listener)
}

impl Server {
    pub async fn serve(self, listener: UnixListener) {
        let mut outage = Outage::of("accept a call of the plugin".into(), "new Pods wait");
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    outage.worked();
                    let server = self.clone();
                    tokio::spawn(async move {
                        if let Err(cause) = server.converse(stream).await {
                            debug!("a call of the plugin was cut short: {cause}");
                        }
                    });
                }
                Err(cause) => {
                    outage.failed(&cause);
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn converse(&self, mut stream: UnixStream) -> io::Result<()> {
        let (mut line, mut reader) = (String::new(), BufReader::new((&mut stream).take(MAX_BYTES)));
        timeout(REQUEST_TIME, reader.read_line(&mut line)).await??;
        let reply = match serde_json::from_str(&line) {
            Ok(Request::Add { container_id, pod }) => self.add(container_id, pod).await,
            Ok(Request::Delete { netns }) => self.run(|reply| Job::End(netns, reply)).await,
            Err(cause) => Reply::Later(format!("the agent cannot read the request: {cause}")),
        };
        stream
            .write_all((serde_json::to_string(&reply)? + "\n").as_bytes())
            .await
    }

    async fn add(&self, container_id: String, pod: PodRef) -> Reply {
        let reply = match self.identify(&pod).await {
            Ok(known) => {
                let start = Start {
                    container_id,
                    pod,
                    known,
                };
                self.run(|reply| Job::Start(start, reply)).await
            }
            Err(why) => Reply::Later(why),
        };
        self.health.metrics.count_cni_request(match reply {
            Reply::Done => "done",
            Reply::Later(_) => "later",
            Reply::Failed(_) => "failed",
        });
        reply
    }

    async fn run(&self, job: impl FnOnce(oneshot::Sender<Reply>) -> Job) -> Reply {
        let (sender, reply) = oneshot::channel();
        // A job that is not taken drops its sender.
        let _ = self.jobs.send(job(sender));
        (reply.await).unwrap_or_else(|_| Reply::Later("the agent is stopping".into()))
    }

    async fn identify(&self, named: &PodRef) -> Result<Known, String> {
        let PodRef {
            namespace, name, ..
        } = named;
        let view = self.view.borrow().clone();
        view.check_whole()?;
        let unread = |what: &str, cause: kube::Error| {
            format!("the agent cannot read {what}: {}", api::Error::from(cause))
        };
        let pod = match view.pods.get(namespace, name).filter(|pod| pod.is(named)) {
            Some(pod) => pod.clone(),
            None => {
                let pods = Api::<PodObject>::namespaced(self.client.clone(), namespace);
                let pod = pods
                    .get(name)
                    .await
                    .map_err(|cause| unread("the Pod", cause))?;
                let pod = Pod::of(pod).filter(|pod| pod.is(named));
                pod.ok_or("the API shows another Pod of this name")?.into()
            }
        };
        let labels = match view.namespaces.get("", namespace) {
            Some(labels) => labels.clone(),
            None => {
                let namespaces = Api::<Namespace>::all(self.client.clone());
                let object = namespaces.get(namespace).await;
                let object = object.map_err(|cause| unread("the namespace", cause))?;
                object.metadata.labels.unwrap_or_default().into()
            }
        };
        Ok(Known {
            pod: Some(pod),
            namespace_labels: Some(labels),
        })
    }
}
