//! One call from the container runtime. It runs for each Pod, so it starts no thread and no log.

use std::{
    env,
    io::{self, Write},
    path::Path,
    process::ExitCode,
    thread,
    time::{Duration, Instant, SystemTime},
};

use serde::Deserialize;
use serde_json::json;

use super::{Entry, VERSIONS, spans};
use crate::agent::{
    message::{Reply, Request},
    sandbox::{Netns, Origin, PodRef, Records, Sandbox, as_mounted},
    waiting::Waiting,
};

/// After that kubelet makes a new sandbox and asks again, and the Pod's Events say why.
pub const DEFAULT_WAIT_SECONDS: u16 = 30;
/// The time that the agent gets where a Pod need not wait for it.
const COURTESY: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(100);

/// The specification's error codes.
#[derive(Clone, Copy)]
enum Code {
    Version = 1,
    Environment = 4,
    Io = 5,
    Decoding = 6,
    Config = 7,
    TryAgain = 11,
}

struct Failure(Code, String);

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    name: String,
    #[serde(flatten)]
    entry: Entry,
    #[serde(rename = "cni.dev/valid-attachments")]
    valid_attachments: Option<Vec<Attachment>>,
}

#[derive(Deserialize)]
struct Attachment {
    #[serde(rename = "containerID")]
    container_id: String,
}

/// Whether a runtime has started this process. It passes no arguments.
pub fn is_called() -> bool {
    env::var_os("CNI_COMMAND").is_some() && env::args_os().len() <= 1
}

pub fn main() -> ExitCode {
    let input = io::read_to_string(io::stdin()).unwrap_or_default();
    let version = serde_json::from_str::<serde_json::Value>(&input).ok();
    let version = version
        .as_ref()
        .and_then(|config| config["cniVersion"].as_str());
    let spoken = version.unwrap_or(VERSIONS[VERSIONS.len() - 1]);
    let config = || read_config(&input, version);
    let result = variable("CNI_COMMAND").and_then(|command| match command.as_str() {
        "ADD" => add(&config()?, &input).map(String::from),
        "CHECK" => check(&config()?).map(|()| String::new()),
        "GC" => collect_garbage(&config()?).map(|()| String::new()),
        "DEL" => {
            // A failure would leave the Pod terminating for ever, and the agent finds stale records.
            let _ = config().and_then(|config| delete(&config));
            Ok(String::new())
        }
        // An agent that is down must not make the whole node unready.
        "STATUS" => Ok(String::new()),
        "VERSION" => Ok(json!({"cniVersion": spoken, "supportedVersions": VERSIONS}).to_string()),
        other => Err(Failure(
            Code::Environment,
            format!("CNI_COMMAND {other:?} is unknown"),
        )),
    });
    let (output, status) = match result {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(Failure(code, message)) => {
            let error = json!({"cniVersion": spoken, "code": code as u8, "msg": message});
            (error.to_string(), ExitCode::FAILURE)
        }
    };
    let mut stdout = io::stdout();
    let written = stdout.write_all(output.as_bytes()).and(stdout.flush());
    written.map_or(ExitCode::FAILURE, |()| status)
}

fn read_config(input: &str, version: Option<&str>) -> Result<Config, Failure> {
    let config = serde_json::from_str(input).map_err(|cause| {
        let code = match cause.is_data() {
            true => Code::Config,
            false => Code::Decoding,
        };
        Failure(code, format!("bad network config: {cause}"))
    })?;
    match version.unwrap_or_default() {
        known if VERSIONS.contains(&known) => Ok(config),
        other => Err(Failure(
            Code::Version,
            format!("cniVersion {other:?} is none of {}", VERSIONS.join(", ")),
        )),
    }
}

fn variable(name: &str) -> Result<String, Failure> {
    let value = env::var(name).ok().filter(|value| !value.is_empty());
    value.ok_or_else(|| Failure(Code::Environment, format!("{name} is not set")))
}

fn container_id() -> Result<String, Failure> {
    let id = variable("CNI_CONTAINERID")?;
    let why = format!("CNI_CONTAINERID {id:?} is no container id");
    (Records::is_id(&id).then_some(id)).ok_or(Failure(Code::Environment, why))
}

/// `None` for a container that is no Pod.
fn pod() -> Option<PodRef> {
    let arguments = env::var("CNI_ARGS").ok()?;
    let value = |key: &str| {
        let mut pairs = arguments.split(';').filter_map(|pair| pair.split_once('='));
        let (_, value) = pairs.find(|(name, value)| *name == key && !value.is_empty())?;
        Some(value.to_owned())
    };
    Some(PodRef {
        namespace: value("K8S_POD_NAMESPACE")?,
        name: value("K8S_POD_NAME")?,
        uid: value("K8S_POD_UID"),
    })
}

/// Returns the previous plugin's result as it came.
fn add<'a>(config: &Config, input: &'a str) -> Result<&'a str, Failure> {
    let result = spans::member(input, "prevResult").map(|span| &input[span]);
    let result = result.filter(|json| json.starts_with('{')).ok_or_else(|| {
        let why = "there is no prevResult; this plugin must follow another in a conflist";
        Failure(Code::Config, why.into())
    })?;
    let (id, interface) = (container_id()?, variable("CNI_IFNAME")?);
    let netns = variable("CNI_NETNS")?;
    let netns = Netns::at(netns.as_ref())
        .map_err(|cause| Failure(Code::Environment, format!("CNI_NETNS {netns}: {cause}")))?;
    let (dirs, Some(pod)) = (&config.entry.dirs, pod()) else {
        return Ok(result);
    };
    let records = Records::of(dirs);
    // A Pod's second interface is not captured.
    if (records.get(&id)).is_some_and(|first| first.interface != interface && first.netns == netns)
    {
        return Ok(result);
    }
    let sandbox = Sandbox {
        pod: pod.clone(),
        netns,
        interface,
        origin: Origin::Network(config.name.clone()),
        recorded: SystemTime::now(),
    };
    match records.put(&id, &sandbox) {
        Ok(()) => wait_for_agent(&config.entry, id, pod)?,
        Err(cause) if Waiting::load(dirs).includes(&pod.namespace) => {
            return Err(Failure(Code::Io, cause.to_string()));
        }
        // Should a policy come, the agent finds the Pod by its address.
        Err(_) => {}
    }
    Ok(result)
}

fn wait_for_agent(entry: &Entry, container_id: String, pod: PodRef) -> Result<(), Failure> {
    let wait = entry.wait_seconds.unwrap_or(DEFAULT_WAIT_SECONDS);
    let deadline = Instant::now() + Duration::from_secs(wait.into());
    let namespace = pod.namespace.clone();
    let must_wait = || Waiting::load(&entry.dirs).includes(&namespace);
    let request = Request::Add { container_id, pod };
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        let time_limit = if must_wait() {
            left.max(COURTESY)
        } else {
            COURTESY
        };
        let why = match request.ask(&entry.dirs.socket(), time_limit) {
            Reply::Done => return Ok(()),
            Reply::Failed(why) => why,
            Reply::Later(_) if !must_wait() => return Ok(()),
            Reply::Later(why) if Instant::now() >= deadline => format!(
                "{why}, and egress policies may select Pods of namespace {namespace}; if Outfall \
                 has been removed, run this plugin's file on the node with `agent --uninstall`"
            ),
            Reply::Later(_) => {
                thread::sleep(RETRY);
                continue;
            }
        };
        return Err(Failure(Code::TryAgain, why));
    }
}

/// The programs outlive the agent, so only an agent that knows of a fault fails the check.
fn check(config: &Config) -> Result<(), Failure> {
    let (dirs, container_id) = (&config.entry.dirs, container_id()?);
    let Some(Sandbox { pod, .. }) = Records::of(dirs).get(&container_id) else {
        return Ok(());
    };
    match (Request::Add { container_id, pod }).ask(&dirs.socket(), COURTESY) {
        Reply::Failed(why) => Err(Failure(Code::TryAgain, why)),
        Reply::Done | Reply::Later(_) => Ok(()),
    }
}

/// A chain is deleted from its end, so the Pod still has its interface and its address.
fn delete(config: &Config) -> Result<(), Failure> {
    let (dirs, id) = (&config.entry.dirs, container_id()?);
    let records = Records::of(dirs);
    let netns = match records.get(&id) {
        Some(sandbox) if sandbox.interface != variable("CNI_IFNAME")? => return Ok(()),
        Some(sandbox) => sandbox.netns.path,
        None => as_mounted(Path::new(&variable("CNI_NETNS")?)),
    };
    let removed = records.remove(&id);
    Request::Delete { netns }.ask(&dirs.socket(), COURTESY);
    removed.map_err(|cause| Failure(Code::Io, cause.to_string()))
}

fn collect_garbage(config: &Config) -> Result<(), Failure> {
    let Some(valid) = &config.valid_attachments else {
        return Ok(());
    };
    let (records, network) = (
        Records::of(&config.entry.dirs),
        Origin::Network(config.name.clone()),
    );
    let is_garbage = |id: &&String| {
        valid
            .iter()
            .all(|attachment| attachment.container_id != **id)
            && records
                .get(id)
                .is_some_and(|sandbox| sandbox.origin == network)
    };
    let removed = (records.ids()).and_then(|ids| {
        ids.iter()
            .filter(is_garbage)
            .try_for_each(|id| records.remove(id))
    });
    removed.map_err(|cause| Failure(Code::Io, cause.to_string()))
}
