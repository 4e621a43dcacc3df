//! The certificate that the operator issues. Its CA is the group's own and outlives it, so a
//! kubeconfig stays good through renewals.

use std::{
    collections::{BTreeMap, HashSet},
    error::Error,
    time::{Duration, SystemTime},
};

use k8s_openapi::ByteString;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use tokio_rustls::rustls::{
    RootCertStore,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use x509_parser::parse_x509_certificate;

use crate::net::tls::provider;

const DAY: Duration = Duration::from_secs(86_400);
const CA_DAYS: u32 = 3650;
const DAYS: u32 = 365;
/// Either is renewed when it has less left than this.
const RENEWAL_DAYS: u32 = 120;
/// The keys of the Secret, in the order of the fields of [`Issued`].
const KEYS: [&str; 4] = ["ca.crt", "ca.key", "tls.crt", "tls.key"];

type Failure = Box<dyn Error + Send + Sync>;

/// All as PEM. Any of it may be missing, or edited by hand.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Issued {
    ca: String,
    ca_key: String,
    certificate: String,
    key: String,
}

impl Issued {
    pub fn read(value_of: impl Fn(&str) -> String) -> Self {
        let [ca, ca_key, certificate, key] = KEYS.map(value_of);
        Self {
            ca,
            ca_key,
            certificate,
            key,
        }
    }

    pub fn data(self) -> BTreeMap<&'static str, ByteString> {
        let values = [self.ca, self.ca_key, self.certificate, self.key];
        KEYS.into_iter()
            .zip(values.map(|pem| ByteString(pem.into())))
            .collect()
    }

    /// Good for just these `hosts`, with as little changed as can be.
    pub fn renewed(mut self, hosts: &[String], now: SystemTime) -> Result<Self, Failure> {
        let now = now.duration_since(SystemTime::UNIX_EPOCH)?;
        let name = |host: &String| {
            let parsed = ServerName::try_from(host.clone());
            parsed.map_err(|_| format!("{host:?} is neither a DNS name nor an address"))
        };
        let names = Result::<HashSet<_>, _>::from_iter(hosts.iter().map(name))?;
        let later = now + RENEWAL_DAYS * DAY;
        if !is_pair(&self.ca, &self.ca_key, later) {
            let key = KeyPair::generate()?;
            self.ca = authority(now).self_signed(&key)?.pem();
            self.ca_key = key.serialize_pem();
        }
        if !is_pair(&self.certificate, &self.key, later) || self.verify(&names, now).is_err() {
            let hosts = Vec::from_iter(names.iter().map(|name| name.to_str().into_owned()));
            let mut params = dated(CertificateParams::new(hosts)?, "API proxy", now, DAYS);
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            params.use_authority_key_identifier_extension = true;
            let issuer = Issuer::new(authority(now), KeyPair::from_pem(&self.ca_key)?);
            let key = KeyPair::generate()?;
            self.certificate = params.signed_by(&key, &issuer)?.pem();
            self.key = key.serialize_pem();
            // What would not pass now would be issued again in every reconcile.
            self.verify(&names, now)?;
        }
        Ok(self)
    }

    /// As a client would, and with no name to spare.
    fn verify(&self, names: &HashSet<ServerName<'_>>, now: Duration) -> Result<(), Failure> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.ca.as_bytes())?)?;
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider());
        let (verifier, now) = (verifier.build()?, UnixTime::since_unix_epoch(now));
        let own = CertificateDer::from_pem_slice(self.certificate.as_bytes())?;
        for name in names {
            verifier.verify_server_cert(&own, &[], name, &[], now)?;
        }
        let (_, parsed) = parse_x509_certificate(&own)?;
        match parsed.subject_alternative_name()? {
            Some(listed) if listed.value.general_names.len() == names.len() => Ok(()),
            _ => Err("the certificate has other names too".into()),
        }
    }
}

/// Whether the key is the certificate's, and that lasts `until` then.
fn is_pair(certificate: &str, key: &str, until: Duration) -> bool {
    let check = || {
        let der = CertificateDer::from_pem_slice(certificate.as_bytes()).ok()?;
        let (key, (_, parsed)) = (
            KeyPair::from_pem(key).ok()?,
            parse_x509_certificate(&der).ok()?,
        );
        let end = u64::try_from(parsed.validity().not_after.timestamp()).ok()?;
        Some(parsed.public_key().raw == key.subject_public_key_info() && end > until.as_secs())
    };
    check() == Some(true)
}

fn authority(now: Duration) -> CertificateParams {
    let mut params = dated(CertificateParams::default(), "API proxy CA", now, CA_DAYS);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn dated(mut params: CertificateParams, name: &str, now: Duration, days: u32) -> CertificateParams {
    let now = rcgen::date_time_ymd(1970, 1, 1) + now;
    // A caller's clock may be behind.
    (params.not_before, params.not_after) = (now - DAY, now + days * DAY);
    (params.distinguished_name).push(DnType::CommonName, format!("Outfall {name}"));
    params
}

#[cfg(test)]
mod tests {
    use super::*;

    fn renew(issued: &Issued, hosts: &[&str], day: u32) -> Result<Issued, Failure> {
        let hosts = Vec::from_iter(hosts.iter().map(|&host| host.to_owned()));
        let now = SystemTime::UNIX_EPOCH + (20_000 + day) * DAY;
        issued.clone().renewed(&hosts, now)
    }

    #[test]
    fn only_what_is_due_or_broken_is_made_anew() {
        let hosts = ["api.example", "192.0.2.1", "api.example"];
        let first = renew(&Issued::default(), &hosts, 0).unwrap();
        let changes = |before: &Issued, hosts: &[&str], day| {
            let after = renew(before, hosts, day).unwrap();
            assert_eq!(renew(&after, hosts, day).unwrap(), after);
            (after.ca != first.ca, after.certificate != first.certificate)
        };
        assert_eq!(changes(&first, &hosts, 240), (false, false));
        assert_eq!(changes(&first, &hosts, 250), (false, true));
        assert_eq!(changes(&first, &hosts, 3600), (true, true));
        assert_eq!(changes(&first, &hosts[..1], 0), (false, true));
        assert_eq!(
            changes(&first, &["api.example", "2001:db8::1"], 0),
            (false, true)
        );
        let mut swapped = first.clone();
        swapped.key = first.ca_key.clone();
        assert_eq!(changes(&swapped, &hosts, 0), (false, true));
        swapped.ca_key = first.key.clone();
        assert_eq!(changes(&swapped, &hosts, 0), (true, true));
    }

    #[test]
    fn a_name_that_no_certificate_can_hold_is_refused() {
        let error = renew(&Issued::default(), &["a..b"], 0).unwrap_err();
        assert!(error.to_string().contains("\"a..b\" is neither"), "{error}");
    }
}
