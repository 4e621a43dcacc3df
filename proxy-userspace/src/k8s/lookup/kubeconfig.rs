//! Finds and reads kubeconfigs by kubectl's rules, where kube's own differ.

use std::{
    env, fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use hyper::Uri;
use kube::config::{AuthInfo, Cluster, Kubeconfig};
use secrecy::ExposeSecret;

use super::yaml;
use crate::net::dialer::endpoint;

/// The cluster and the user of the current context.
pub struct Context {
    /// Has no user name and no password, so it can be shown.
    pub server: Uri,
    pub cluster: Cluster,
    pub user: AuthInfo,
    pub namespace: Option<String>,
}

/// Of `path`, else of those of `$KUBECONFIG`, or of `~/.kube/config`, that exist. `None` if there
/// is no file. `context` takes the place of the current one.
pub fn load(path: Option<&Path>, context: Option<&str>) -> Result<Option<Context>, String> {
    let mut merged: Option<Kubeconfig> = None;
    for file in path.map_or_else(usual_paths, |path| vec![path.into()]) {
        let in_file = |cause: String| format!("{}: {cause}", file.display());
        let bytes = match fs::read(&file) {
            Err(cause) if cause.kind() == ErrorKind::NotFound && path.is_none() => continue,
            read => read.map_err(|cause| in_file(cause.to_string()))?,
        };
        let next = parse(&bytes, file.parent().unwrap_or(Path::new(""))).map_err(in_file)?;
        let both = merged.unwrap_or_default().merge(next);
        merged = Some(both.map_err(|cause| in_file(cause.to_string()))?);
    }
    if let Some(name) = context {
        let file = merged.as_mut();
        let file = file.ok_or("--context needs a kubeconfig, and there is none")?;
        file.current_context = Some(name.into());
    }
    let context = merged.map(current).transpose();
    context.map_err(|cause| format!("the kubeconfig: {cause}"))
}

fn usual_paths() -> Vec<PathBuf> {
    match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => Vec::from_iter(env::home_dir().map(|home| home.join(".kube/config"))),
    }
}

/// Makes paths begin at `folder`. As in Go, an empty text is an absent one.
fn parse(bytes: &[u8], folder: &Path) -> Result<Kubeconfig, String> {
    // kube's types refuse a repeated key whatever the parser's policy, and a plain tree does not.
    let file = yaml::first_document::<Kubeconfig>(bytes).or_else(|fault| {
        let tree = yaml::first_document(bytes).ok().flatten();
        (tree.and_then(|tree| serde_json::from_value(tree).ok())).ok_or(fault)
    });
    let file = file.map_err(|fault| format!("it is not a valid kubeconfig{}", fault.place()))?;
    let mut file = file.unwrap_or_default();
    let tidy = |text: &mut Option<String>| *text = text.take().filter(|text| !text.is_empty());
    let anchor = |path: &mut Option<String>| {
        tidy(path);
        *path = path
            .take()
            .map(|relative| folder.join(relative).to_string_lossy().into());
    };
    tidy(&mut file.current_context);
    for cluster in file
        .clusters
        .iter_mut()
        .flat_map(|named| &mut named.cluster)
    {
        anchor(&mut cluster.certificate_authority);
        tidy(&mut cluster.certificate_authority_data);
        tidy(&mut cluster.tls_server_name);
        tidy(&mut cluster.proxy_url);
    }
    for user in file
        .auth_infos
        .iter_mut()
        .flat_map(|named| &mut named.auth_info)
    {
        anchor(&mut user.client_certificate);
        anchor(&mut user.client_key);
        anchor(&mut user.token_file);
        tidy(&mut user.client_certificate_data);
        tidy(&mut user.username);
        tidy(&mut user.impersonate);
        for secret in [&mut user.token, &mut user.client_key_data] {
            secret.take_if(|secret| secret.expose_secret().is_empty());
        }
        // A bare name is looked for in PATH.
        let command = user.exec.as_mut().map(|exec| &mut exec.command);
        if let Some(command) =
            command.filter(|command| command.iter().any(|path| path.contains('/')))
        {
            anchor(command);
        }
    }
    Ok(file)
}

fn current(file: Kubeconfig) -> Result<Context, String> {
    let name = file.current_context.ok_or("it has no current-context")?;
    let context = file.contexts.into_iter().find(|named| named.name == name);
    let context = context.and_then(|named| named.context);
    let context = context.ok_or_else(|| format!("it has no context {name:?}"))?;
    let cluster = (file.clusters.into_iter()).find(|named| named.name == context.cluster);
    let cluster = cluster.and_then(|named| named.cluster);
    let cluster = cluster.ok_or_else(|| format!("it has no cluster {:?}", context.cluster))?;
    let user =
        (file.auth_infos.into_iter()).find(|named| Some(&named.name) == context.user.as_ref());
    let mut user = user.and_then(|named| named.auth_info).unwrap_or_default();

    let text = cluster.server.as_deref().unwrap_or_default();
    let (scheme, rest) = text.split_once("://").unwrap_or_else(|| {
        let is_secure = cluster.certificate_authority.is_some()
            || cluster.certificate_authority_data.is_some()
            || cluster.insecure_skip_tls_verify == Some(true)
            || user.client_certificate.is_some()
            || user.client_certificate_data.is_some();
        if is_secure {
            return ("https", text);
        }
        // Nobody has asked for them to be sent in the clear.
        user = AuthInfo::default();
        ("http", text)
    });
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let host = authority.rsplit('@').next().unwrap_or(authority);
    let server = format!("{scheme}://{host}{path}").parse().ok();
    let server = server.filter(|url| endpoint(url).is_some());
    Ok(Context {
        server: server.ok_or("its server is not of the form https://HOST[:PORT]")?,
        namespace: context.namespace.filter(|namespace| !namespace.is_empty()),
        cluster,
        user,
    })
}
