//! `outfall kubeconfig`

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, anyhow};
use base64::{Engine, prelude::BASE64_STANDARD};
use hyper::Uri;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    client::{API_TIME, Cluster, block_on, object_name},
    output::print,
};
use crate::{
    operator::{
        api::{ApiMode, Condition, GroupType, ProxyGroup},
        inspect::Found,
    },
    wait::BadInput,
};

#[derive(clap::Args)]
pub struct Args {
    /// The ProxyGroup's name
    #[arg(value_parser = object_name)]
    group: String,
    /// The caller's certificate, which is copied in, for a group in mode auth
    #[arg(long, value_name = "FILE", requires = "client_key")]
    client_certificate: Option<PathBuf>,
    /// The key of that certificate, which is copied in too
    #[arg(long, value_name = "FILE", requires = "client_certificate")]
    client_key: Option<PathBuf>,
    /// The caller's token, which is copied in, for a group in mode noauth
    #[arg(long, value_name = "FILE", conflicts_with = "client_certificate")]
    token_file: Option<PathBuf>,
    /// Where callers reach the group [default: its status.url]
    #[arg(long, value_name = "URL", value_parser = server)]
    server: Option<String>,
    #[command(flatten)]
    cluster: Cluster,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let group = block_on(async {
        let pods = args.cluster.open().await?;
        let found = timeout(API_TIME, Found::read(&pods, &args.group)).await;
        Ok(found.context("the API server does not answer")??.group)
    })?;
    let (user, cluster, name) = (user(&args, &group)?, cluster(&args, group)?, &args.group);
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name,
    });
    print(serde_saphyr::to_string(&config)?.trim_end())?;
    Ok(ExitCode::SUCCESS)
}

fn cluster(args: &Args, group: ProxyGroup) -> anyhow::Result<Value> {
    let status = group.status.unwrap_or_default();
    let url = status.url.ok_or_else(|| {
        let why = Condition::find(&status.conditions, Condition::READY)
            .map_or("", |ready| &ready.message);
        anyhow!("ProxyGroup {} has no address yet: {why}", args.group)
    });
    let mut cluster = json!({"server": args.server.clone().map_or(url, Ok)?});
    if let Some(pem) = status.ca_bundle {
        cluster["certificate-authority-data"] = BASE64_STANDARD.encode(pem).into();
    }
    if let Some(name) = status.server_name {
        cluster["tls-server-name"] = name.into();
    }
    Ok(cluster)
}

fn user(args: &Args, group: &ProxyGroup) -> Result<Value, BadInput> {
    let refuse = |why: &str| Err(BadInput(format!("ProxyGroup {} {why}", args.group)));
    if group.spec.r#type != GroupType::KubeApiserver {
        return refuse("is not of type kube-apiserver");
    }
    let pair = args
        .client_certificate
        .as_ref()
        .zip(args.client_key.as_ref());
    match (group.spec.api_server().mode, pair, &args.token_file) {
        (ApiMode::Auth, Some((certificate, key)), _) => Ok(json!({
            "client-certificate-data": BASE64_STANDARD.encode(read(certificate)?),
            "client-key-data": BASE64_STANDARD.encode(read(key)?),
        })),
        (ApiMode::Noauth, _, Some(file)) => Ok(json!({"token": read(file)?.trim()})),
        (ApiMode::Auth, _, Some(_)) => refuse("takes no token; give --client-certificate"),
        (ApiMode::Noauth, Some(_), _) => refuse("takes no certificate; give --token-file"),
        _ => {
            tracing::info!("it has no credentials; add them with `kubectl config set-credentials`");
            Ok(json!({}))
        }
    }
}

fn read(path: &Path) -> Result<String, BadInput> {
    fs::read_to_string(path)
        .map_err(|cause| BadInput(format!("cannot read {}: {cause}", path.display())))
}

fn server(text: &str) -> Result<String, &'static str> {
    let is_secure = text
        .parse()
        .is_ok_and(|url: Uri| url.scheme_str() == Some("https"));
    is_secure
        .then(|| text.to_owned())
        .ok_or("write https://HOST[:PORT]")
}
