//! The key by which the members of a group know each other.
//!
//! kubelet can take a minute to bring a Secret into a running Pod, and a new volume takes a new
//! Pod. So every group on the host's network has its key from the start, with or without floating
//! addresses, and adding those is an edit of the config alone.

use k8s_openapi::ByteString;
use kube::ResourceExt;
use ring::rand::{self, SystemRandom};
use serde_json::{Value, json};

use crate::operator::{
    Context,
    api::{NotReady, ProxyGroup},
    names::{self, KEY},
};

/// The sources of the config's folder.
pub fn files(group: &ProxyGroup) -> Value {
    let (name, item) = (
        group.name_any(),
        json!({"key": KEY, "path": KEY, "mode": 0o400}),
    );
    json!({"sources": [
        {"configMap": {"name": names::of_group(&name)}},
        {"secret": {"name": names::suffixed(&name, KEY), "items": [item]}},
    ]})
}

/// Makes the Secret unless it exists. One that was deleted gets its `last` key back, since members
/// that have different keys do not hear each other.
pub async fn supply(
    context: &Context,
    group: &ProxyGroup,
    last: &mut Option<ByteString>,
) -> Result<(), NotReady> {
    let namespace = &context.settings.namespace;
    let name = names::suffixed(&group.name_any(), KEY);
    if let Some(secret) = context.secrets.get(namespace, &name) {
        let key = secret.data.as_ref().and_then(|data| data.get(KEY));
        let why = || format!("Secret {namespace}/{name} has no entry {KEY}; delete it");
        *last = Some(
            key.ok_or_else(|| NotReady::new("SecretNotFound", why()))?
                .clone(),
        );
        return Ok(());
    }
    let failed =
        |cause: String| NotReady::new("WriteFailed", format!("cannot make Secret {name}: {cause}"));
    let key = last.clone().or_else(generate);
    let key = key.ok_or_else(|| failed("the kernel gives no random bytes".into()))?;
    let metadata = names::suffixed_metadata(group, namespace, KEY);
    let secret = json!({"metadata": metadata, "data": {KEY: key}});
    match context.secrets.apply(&secret).await {
        Err(error) if !error.is_stale() => Err(failed(error.to_string())),
        _ => Ok(()),
    }
}

/// One line of hexadecimal digits.
fn generate() -> Option<ByteString> {
    let bytes: [u8; 32] = rand::generate(&SystemRandom::new()).ok()?.expose();
    Some(ByteString((names::digest(bytes) + "\n").into()))
}
