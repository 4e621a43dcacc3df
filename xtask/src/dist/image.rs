//! An OCI image archive. For each processor it has the binary and the authorities that it trusts.

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::archive::{Archive, gzip};
use crate::arch::Arch;

/// The chart's default `image.repository`.
const REPOSITORY: &str = "localhost/outfall";
/// Where TLS libraries look first.
const CA_FILE: &str = "etc/ssl/certs/ca-certificates.crt";

pub fn build(binaries: &[(Arch, Vec<u8>)], version: &str) -> Result<Vec<u8>> {
    let name = format!("{REPOSITORY}:{version}");
    let mut image = Archive::default();
    let (mut manifests, mut for_docker) = (Vec::new(), None);
    for (arch, binary) in binaries {
        let root = root(binary)?;
        let layer = blob(&mut image, "layer.v1.tar+gzip", &gzip(&root)?)?;
        let config = serde_json::to_vec(&config(*arch, &root, version))?;
        let config = blob(&mut image, "config.v1+json", &config)?;
        if for_docker.is_none() || *arch == Arch::HOST {
            let layers = [path(&layer)];
            for_docker =
                Some(json!([{"Config": path(&config), "RepoTags": [name], "Layers": layers}]));
        }
        let manifest = json!({"config": config, "layers": [layer]});
        let mut manifest = document(&mut image, "manifest.v1+json", manifest)?;
        manifest["platform"] = json!({"os": "linux", "architecture": arch.name()});
        manifests.push(manifest);
    }
    // The archive's own index lists images, so the one that lists platforms lies below it.
    let mut index = document(&mut image, "index.v1+json", json!({"manifests": manifests}))?;
    index["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": version});

    for (file, content) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        (
            "index.json",
            json!({"schemaVersion": 2, "manifests": [index]}),
        ),
        // What `docker load` reads. It has no room for a second platform.
        (
            "manifest.json",
            for_docker.context("an image needs a binary")?,
        ),
    ] {
        image.file(file, &serde_json::to_vec(&content)?)?;
    }
    image.finish()
}

fn root(binary: &[u8]) -> Result<Vec<u8>> {
    let mut root = Archive::default();
    root.program("outfall", binary)?;
    for directory in ["etc/", "etc/ssl/", "etc/ssl/certs/"] {
        root.directory(directory)?;
    }
    root.file(CA_FILE, authorities().as_bytes())?;
    root.finish()
}

/// Mozilla's, as PEM. The build machine's file may have private ones, which no image should trust.
fn authorities() -> String {
    let mut file = String::new();
    for certificate in webpki_root_certs::TLS_SERVER_ROOT_CERTS {
        file += "-----BEGIN CERTIFICATE-----\n";
        for line in certificate.chunks(48) {
            BASE64_STANDARD.encode_string(line, &mut file);
            file += "\n";
        }
        file += "-----END CERTIFICATE-----\n";
    }
    file
}

fn config(arch: Arch, root: &[u8], version: &str) -> Value {
    json!({
        "os": "linux",
        "architecture": arch.name(),
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", digest(root))]},
        "config": {
            "Entrypoint": ["/outfall"],
            "Env": ["PATH=/"],
            "Labels": {
                "org.opencontainers.image.title": "Outfall",
                "org.opencontainers.image.version": version,
                "org.opencontainers.image.licenses": env!("CARGO_PKG_LICENSE"),
            },
        },
    })
}

/// Adds a manifest or an index, and returns its descriptor.
fn document(image: &mut Archive, kind: &str, mut content: Value) -> Result<Value> {
    content["schemaVersion"] = json!(2);
    content["mediaType"] = json!(format!("application/vnd.oci.image.{kind}"));
    blob(image, kind, &serde_json::to_vec(&content)?)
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
    fn one_index_leads_to_each_processors_binary_and_the_authorities() {
        let binaries = Arch::ALL.map(|arch| (arch, arch.machine().as_bytes().to_vec()));
        let image = files(&build(&binaries, "1.2.3").unwrap()[..]);
        let read = |name: &str| serde_json::from_slice::<Value>(&image[name]).unwrap();
        let index = read(&path(&read("index.json")["manifests"][0]));
        for (place, (arch, binary)) in binaries.iter().enumerate() {
            let entry = &index["manifests"][place];
            assert_eq!(entry["platform"]["architecture"], arch.name());
            let manifest = read(&path(entry));
            assert_eq!(
                read(&path(&manifest["config"]))["architecture"],
                arch.name()
            );
            let layer = &image[&path(&manifest["layers"][0])];
            let root = files(flate2::read::GzDecoder::new(&layer[..]));
            assert_eq!(&root["outfall"], binary);
            assert_eq!(root[CA_FILE], authorities().as_bytes());
        }
        let for_docker = read(read("manifest.json")[0]["Config"].as_str().unwrap());
        assert_eq!(for_docker["architecture"], Arch::HOST.name());
    }

    #[test]
    fn the_ca_file_decodes_to_mozillas_certificates() {
        let file = authorities().replace("-----END CERTIFICATE-----", "");
        let blocks = file.split("-----BEGIN CERTIFICATE-----").skip(1);
        let decode = |block: &str| BASE64_STANDARD.decode(block.replace('\n', "")).unwrap();
        let roots = webpki_root_certs::TLS_SERVER_ROOT_CERTS;
        assert!(roots.len() > 100);
        assert!(
            blocks
                .map(decode)
                .eq(roots.iter().map(|root| root.to_vec()))
        );
    }
}
