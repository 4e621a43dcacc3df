//! Authorities, and what they issue.

use std::{fs, path::Path};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, as PEM.
#[derive(Clone)]
pub struct Credential {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn new(name: &str) -> Self {
        Self::of(subject(name, &[]))
    }

    pub fn until(name: &str, end: std::time::SystemTime) -> Self {
        let mut params = subject(name, &[]);
        params.not_after = end.into();
        Self::of(params)
    }

    fn of(mut params: CertificateParams) -> Self {
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, key()).expect("make a CA"))
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// For a server at 127.0.0.1.
    pub fn server(&self) -> Credential {
        self.server_named(&["127.0.0.1"])
    }

    pub fn server_named(&self, names: &[&str]) -> Credential {
        let names = Vec::from_iter(names.iter().map(ToString::to_string));
        self.issue(CertificateParams::new(names).expect("names or addresses"))
    }

    /// With at most two groups.
    pub fn user(&self, name: &str, groups: &[&str]) -> Credential {
        self.issue(subject(name, groups))
    }

    /// One that ends when its parameters say so.
    pub fn user_until(&self, name: &str, end: std::time::SystemTime) -> Credential {
        let mut params = subject(name, &[]);
        params.not_after = end.into();
        self.issue(params)
    }

    fn issue(&self, params: CertificateParams) -> Credential {
        let key = key();
        Credential {
            certificate: params.signed_by(&key, &self.0).expect("sign").pem(),
            key: key.serialize_pem(),
        }
    }
}

fn key() -> KeyPair {
    KeyPair::generate().expect("make a key")
}

fn subject(name: &str, groups: &[&str]) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // rcgen keeps one value for each type, so the second O goes by its number.
    let types = [
        DnType::OrganizationName,
        DnType::CustomDnType(vec![2, 5, 4, 10]),
    ];
    assert!(groups.len() <= types.len(), "too many groups");
    for (kind, group) in types.into_iter().zip(groups) {
        params.distinguished_name.push(kind, *group);
    }
    params
}

impl Credential {
    /// Writes `STEM.crt` and `STEM.key`.
    pub fn store(&self, folder: &Path, stem: &str) {
        for (kind, text) in [("crt", &self.certificate), ("key", &self.key)] {
            fs::write(folder.join(format!("{stem}.{kind}")), text).expect("store a credential");
        }
    }

    pub(crate) fn der(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes());
        (certificates(&self.certificate), key.expect("a key"))
    }
}

pub(super) fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    let all = CertificateDer::pem_slice_iter(pem.as_bytes());
    Result::from_iter(all).expect("certificates")
}
