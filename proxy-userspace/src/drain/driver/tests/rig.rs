//! A drainer with a health URL on loopback and a flow table in memory.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use crate::{
    drain::{Drainer, FlowTable, Run},
    k8s::Cluster,
    model::{
        ServiceName, Target,
        drain::{Reason, Report},
        settings::{Config, DrainSettings, Service},
        traffic::{ByDirection, Census, Flow, FlowProtocol, FlowState, Work},
    },
};

/// Only there so that a broken test ends.
const TIME_LIMIT: Duration = Duration::from_secs(30);

pub const HERE: &str = "200 OK\r\nPod-IPv4: 192.0.2.1";
pub const SUCCESSOR: &str = "200 OK\r\nPod-IPv4: 192.0.2.2";
pub const HANGS: &str = "";

fn service() -> ServiceName {
    ServiceName::new("db").unwrap()
}

/// How long each open connection has been idle, in seconds.
#[derive(Default)]
pub struct Table(pub Mutex<Vec<f64>>);

impl FlowTable for Table {
    fn census(&self, _: Duration) -> Result<Census, String> {
        let live_tcp = self.0.lock().unwrap().len() as u64;
        Ok([(
            service(),
            Work {
                live_tcp,
                ..Work::default()
            },
        )]
        .into())
    }

    fn close_idle(&self, pick: &dyn Fn(&Flow) -> bool) -> Result<usize, String> {
        let any = SocketAddr::from(([192, 0, 2, 9], 9));
        let flow = |idle_seconds| Flow {
            service: service(),
            protocol: FlowProtocol::Tcp,
            state: FlowState::Established,
            client: any,
            pod: None,
            listen: any,
            source: any,
            target: any,
            age_seconds: idle_seconds,
            silent_seconds: 0.0,
            idle_seconds,
            bytes: ByDirection::default(),
        };
        let mut flows = self.0.lock().unwrap();
        Ok(flows.extract_if(.., |idle| pick(&flow(*idle))).count())
    }
}

pub struct Rig {
    pub drainer: Drainer,
    pub config: Config,
    pub table: Arc<Table>,
    reply: Arc<Mutex<&'static str>>,
}

impl Rig {
    /// `reply` is the status and headers that the health URL gives.
    pub async fn new(reply: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/healthz", listener.local_addr().unwrap());
        let reply = Arc::new(Mutex::new(reply));
        tokio::spawn(serve(listener, reply.clone()));
        let config = Config {
            services: vec![Service {
                name: service(),
                target: Target::Address([192, 0, 2, 9].into()),
                ports: Vec::new(),
                health_check: Some(url.parse().unwrap()),
                allow_from: None,
                target_service: None,
                clients: None,
                refuse_after: None,
                allowed_targets: None,
                via: None,
                source_addresses: Vec::new(),
                max_connections: None,
                close_idle_after: Some(Duration::from_secs(60)),
            }],
            drain: DrainSettings {
                quiet_period: Duration::from_millis(100),
                give_up_after: Duration::from_millis(1500),
                ..DrainSettings::default()
            },
            ..Config::default()
        };
        let table = Arc::new(Table::default());
        let drainer = Drainer::new(
            table.clone(),
            vec![[192, 0, 2, 1].into()],
            (&config).into(),
            Cluster::new(Default::default()),
        );
        Self {
            drainer,
            config,
            table,
            reply,
        }
    }

    pub fn answer(&self, reply: &'static str) {
        *self.reply.lock().unwrap() = reply;
    }

    pub fn hold(&self, idle_seconds: &[f64]) {
        *self.table.0.lock().unwrap() = idle_seconds.to_vec();
    }

    /// Waits until the run waits for just these reasons.
    pub async fn waits_for(&self, reasons: &[Reason]) {
        until(|| {
            let state = self.drainer.state();
            let progress = state
                .progress
                .or(state.observation)
                .expect("the run has ended");
            progress.waiting.iter().map(|wait| &wait.reason).eq(reasons)
        })
        .await;
    }
}

pub async fn until(condition: impl Fn() -> bool) {
    let poll = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(TIME_LIMIT, poll)
        .await
        .expect("the condition never held");
}

pub async fn report(run: Run) -> Report {
    tokio::time::timeout(TIME_LIMIT, run.wait())
        .await
        .expect("the run never ended")
}

async fn serve(listener: TcpListener, reply: Arc<Mutex<&'static str>>) {
    while let Ok((stream, _)) = listener.accept().await {
        let reply = *reply.lock().unwrap();
        tokio::spawn(async move {
            let mut lines = BufReader::new(stream).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                if line.is_empty() && reply != HANGS {
                    let response = format!("HTTP/1.1 {reply}\r\ncontent-length: 0\r\n\r\n");
                    let _ = lines.get_mut().write_all(response.as_bytes()).await;
                }
            }
        });
    }
}
