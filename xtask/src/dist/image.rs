//! An OCI image archive with one file in it. `Containerfile` describes the same image.

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::archive::{Archive, gzip};

/// The chart's default `image.repository`.
const REPOSITORY: &str = "localhost/outfall";

pub fn build(binary: &[u8], arch: &str, version: &str) -> Result<Vec<u8>> {
    let mut root = Archive::default();
    root.program("outfall", binary)?;
    let root = root.finish()?;

    let mut image = Archive::default();
    let layer = blob(&mut image, "layer.v1.tar+gzip", &gzip(&root)?)?;
    let config = json!({
        "os": "linux",
        "architecture": arch,
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", digest(&root))]},
        "config": {
            "Entrypoint": ["/outfall"],
            "Env": ["PATH=/"],
            "Labels": {
                "org.opencontainers.image.title": "Outfall",
                "org.opencontainers.image.version": version,
                "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
            },
        },
    });
    let config = blob(&mut image, "config.v1+json", &serde_json::to_vec(&config)?)?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": config,
        "layers": [layer],
    });
    let mut manifest = blob(
        &mut image,
        "manifest.v1+json",
        &serde_json::to_vec(&manifest)?,
    )?;
    let name = format!("{REPOSITORY}:{version}");
    manifest["platform"] = json!({"os": "linux", "architecture": arch});
    manifest["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": version});

    for (file, content) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        (
            "index.json",
            json!({"schemaVersion": 2, "manifests": [manifest]}),
        ),
        // What `docker load` reads.
        (
            "manifest.json",
            json!([{"Config": path(&config), "RepoTags": [name], "Layers": [path(&layer)]}]),
        ),
    ] {
        image.file(file, &serde_json::to_vec(&content)?)?;
    }
    image.finish()
}

/// Adds a blob, and returns its descriptor.
fn blob(image: &mut Archive, kind: &str, content: &[u8]) -> Result<Value> {
    let descriptor = json!({
        "mediaType": format!("application/vnd.oci.image.{kind}"),
        "digest": format!("sha256:{}", digest(content)),
        "size": content.len(),
    });
    image.file(path(&descriptor), content)?;
    Ok(descriptor)
}

fn path(descriptor: &Value) -> String {
    format!(
        "blobs/{}",
        descriptor["digest"]
            .as_str()
            .unwrap_or_default()
            .replace(':', "/")
    )
}

fn digest(bytes: &[u8]) -> String {
    Sha256::digest(bytes)
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, io::Read};

    use super::*;

    fn files(archive: impl Read) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::new();
        for entry in tar::Archive::new(archive).entries().unwrap() {
            let (mut entry, mut content) = (entry.unwrap(), Vec::new());
            entry.read_to_end(&mut content).unwrap();
            files.insert(entry.path().unwrap().display().to_string(), content);
        }
        files
    }

    #[test]
    fn the_index_leads_to_one_layer_that_holds_only_the_binary() {
        let image = files(&build(b"program", "arm64", "1.2.3").unwrap()[..]);
        let read = |name: &str| serde_json::from_slice::<Value>(&image[name]).unwrap();
        let manifest = read(&path(&read("index.json")["manifests"][0]));
        assert_eq!(read(&path(&manifest["config"]))["architecture"], "arm64");
        let layer = flate2::read::GzDecoder::new(&image[&path(&manifest["layers"][0])][..]);
        assert_eq!(
            files(layer),
            [("outfall".into(), b"program".to_vec())].into()
        );
    }
}
