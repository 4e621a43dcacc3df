//! Trusted CAs, each only while its own certificate is valid.
//!
//! rustls keeps a CA's name and key, and not its dates. Go, and so Kubernetes, checks them.

use std::{ops::RangeInclusive, sync::Arc};

use tokio_rustls::rustls::{
    self, CertificateError, OtherError, RootCertStore,
    pki_types::{CertificateDer, UnixTime},
};

use super::pem;

#[derive(Debug, thiserror::Error)]
#[error("its CA has expired, or is not valid yet")]
struct InvalidCa;

#[derive(Debug)]
pub struct Roots {
    all: RootCertStore,
    /// Of each of `all`, in seconds of Unix time.
    validity: Vec<RangeInclusive<i64>>,
}

impl Default for Roots {
    fn default() -> Self {
        Self {
            all: RootCertStore::empty(),
            validity: Vec::new(),
        }
    }
}

impl Roots {
    pub fn add(&mut self, certificate: CertificateDer<'_>) -> Result<(), String> {
        let validity = validity(&certificate)?;
        let added = self.all.add(certificate);
        added.map_err(|cause| cause.to_string())?;
        self.validity.push(validity);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// The last second of each CA.
    pub fn ends(&self) -> impl Iterator<Item = i64> {
        self.validity.iter().map(|validity| *validity.end())
    }

    /// Runs `verify` with the CAs that are valid at `now`.
    pub fn verify(
        &self,
        now: UnixTime,
        verify: impl Fn(RootCertStore) -> Result<(), rustls::Error>,
    ) -> Result<(), rustls::Error> {
        let roots = self.all.roots.iter().zip(&self.validity);
        let valid = roots.filter(|(_, validity)| validity.contains(&now.as_secs().cast_signed()));
        verify(valid.map(|(root, _)| root.clone()).collect()).map_err(|error| {
            match verify(self.all.clone()) {
                Ok(()) => CertificateError::Other(OtherError(Arc::new(InvalidCa))).into(),
                Err(_) => error,
            }
        })
    }
}

/// From a certificate's first second to its last, in Unix time.
pub fn validity(certificate: &CertificateDer<'_>) -> Result<RangeInclusive<i64>, &'static str> {
    let dates = pem::parse(certificate)?.tbs_certificate.validity;
    Ok(dates.not_before.timestamp()..=dates.not_after.timestamp())
}
