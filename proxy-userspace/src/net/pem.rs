//! Certificates and keys in PEM, and which keys the TLS library can work with.

use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use x509_parser::{
    certificate::X509Certificate,
    oid_registry::{
        OID_EC_P256, OID_KEY_TYPE_EC_PUBLIC_KEY, OID_NIST_EC_P384, OID_NIST_EC_P521,
        OID_PKCS1_RSAENCRYPTION, OID_SIG_ED25519,
    },
};

pub const USABLE_KEYS: &str = "RSA of 2,048 to 8,192 bits, P-256, P-384 or Ed25519";

/// At least one. No error quotes the text, which may be a key.
pub fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, &'static str> {
    let all = Result::<Vec<_>, _>::from_iter(CertificateDer::pem_slice_iter(&unmarked(pem)));
    match all {
        Ok(all) if all.is_empty() => Err("there is no certificate in it; it must be PEM"),
        Ok(all) if all.iter().all(|der| parse(der).is_ok()) => Ok(all),
        _ => Err("a certificate in it is damaged or cut short"),
    }
}

pub fn key(pem: &[u8]) -> Option<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(&unmarked(pem)).ok()
}

/// A byte order mark hides the section behind it, and `cat` leaves one in mid-file.
fn unmarked(pem: &[u8]) -> Vec<u8> {
    String::from_utf8_lossy(pem).replace('\u{feff}', "").into()
}

pub fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, &'static str> {
    let parsed = x509_parser::parse_x509_certificate(der);
    Ok(parsed.map_err(|_| "the certificate cannot be read")?.1)
}

/// An error names the certificate and its kind of key.
pub fn check_key(der: &CertificateDer<'_>) -> Result<(), String> {
    let certificate = parse(der)?;
    let key = certificate.public_key();
    let (algorithm, parameters) = (&key.algorithm.algorithm, &key.algorithm.parameters);
    let kind = if *algorithm == OID_KEY_TYPE_EC_PUBLIC_KEY {
        match parameters.as_ref().and_then(|curve| curve.as_oid().ok()) {
            Some(curve) if curve == OID_EC_P256 || curve == OID_NIST_EC_P384 => return Ok(()),
            Some(curve) if curve == OID_NIST_EC_P521 => "on the curve P-521".to_owned(),
            Some(curve) => format!("on the curve {curve}"),
            None => "on a curve with no name".to_owned(),
        }
    } else if *algorithm == OID_PKCS1_RSAENCRYPTION {
        match key.parsed().map_or(0, |key| key.key_size()) {
            // The size leaves out a first byte that is not full.
            2040..=8192 => return Ok(()),
            bits => format!("of {bits} bits"),
        }
    } else if *algorithm == OID_SIG_ED25519 {
        return Ok(());
    } else {
        format!("of the type {algorithm}")
    };
    let subject = certificate.subject().to_string();
    Err(format!(
        "the certificate {subject:?} has a key {kind}, which is not supported; use {USABLE_KEYS}"
    ))
}
