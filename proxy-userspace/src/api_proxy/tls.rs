//! The proxy's own certificate, and the callers'.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        self, CertificateError, DigitallySignedStruct, DistinguishedName, ServerConfig,
        SignatureScheme,
        client::danger::HandshakeSignatureValid,
        crypto::{self, WebPkiSupportedAlgorithms},
        pki_types::{CertificateDer, UnixTime},
        server::{
            NoClientAuth, WebPkiClientVerifier,
            danger::{ClientCertVerified, ClientCertVerifier},
        },
    },
};
use x509_parser::{certificate::X509Certificate, x509::X509Version};

use crate::net::{
    pem::{self, certificates, parse},
    roots::{Roots, validity},
    tls::{algorithms, explain, provider},
};

/// The server's side of a handshake.
#[derive(Clone)]
pub struct ServerTls {
    asking: TlsAcceptor,
    plain: TlsAcceptor,
    /// When its certificate ends, in seconds of Unix time.
    pub expiry: i64,
}

impl ServerTls {
    pub fn new(chain: &[u8], key: &[u8]) -> Result<Self, String> {
        let chain = certificates(chain)?;
        pem::check_key(&chain[0])?;
        let key =
            pem::key(key).ok_or("there is no private key in keyFile; it must be plain PEM")?;
        let acceptor = |verifier: Arc<dyn ClientCertVerifier>| {
            let mut config = ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?
                .with_client_cert_verifier(verifier)
                .with_single_cert(chain.clone(), key.clone_key())?;
            config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            Ok(TlsAcceptor::from(Arc::new(config)))
        };
        let in_words = |error| match error {
            rustls::Error::InconsistentKeys(_) => "the key is not the certificate's".to_owned(),
            other => format!(
                "the certificate or its key cannot be used: {}",
                explain(&other)
            ),
        };
        let proof = ProofOfKey(algorithms());
        Ok(Self {
            asking: acceptor(Arc::new(proof)).map_err(in_words)?,
            plain: acceptor(Arc::new(NoClientAuth)).map_err(in_words)?,
            expiry: parse(&chain[0])?.validity().not_after.timestamp(),
        })
    }

    pub fn acceptor(&self, asks_for_certificate: bool) -> &TlsAcceptor {
        if asks_for_certificate {
            &self.asking
        } else {
            &self.plain
        }
    }
}

/// The CAs that callers' certificates must be from.
#[derive(Clone)]
pub struct ClientCas(Arc<Roots>);

impl ClientCas {
    pub fn new(pem: &[u8]) -> Result<Self, String> {
        let mut roots = Roots::default();
        for certificate in certificates(pem)? {
            pem::check_key(&certificate)?;
            let added = roots.add(certificate);
            added.map_err(|cause| format!("a certificate cannot be used: {cause}"))?;
        }
        Ok(Self(roots.into()))
    }

    /// The first of `chain`, if it is good now. An error is for the caller to read.
    pub fn verify<'a>(
        &self,
        chain: &'a [CertificateDer<'_>],
    ) -> Result<X509Certificate<'a>, String> {
        use CertificateError as E;
        use rustls::Error::InvalidCertificate as Invalid;
        let (own, intermediates) = chain
            .split_first()
            .ok_or("no client certificate was shown, and this proxy takes no token")?;
        let parsed = parse(own)?;
        let now = UnixTime::now();
        let verified = self.0.verify(now, |cas| {
            let verifier = WebPkiClientVerifier::builder_with_provider(cas.into(), provider());
            // It cannot be built with no CA.
            let verifier = verifier.build().map_err(|_| E::UnknownIssuer)?;
            verifier
                .verify_client_cert(own, intermediates, now)
                .map(drop)
        });
        let why = match verified {
            Ok(_) => return Ok(parsed),
            Err(_) if parsed.version() != X509Version::V3 => {
                "is not of X.509 version 3; issue it with extendedKeyUsage=clientAuth"
            }
            Err(error) => match &error {
                Invalid(E::Expired | E::ExpiredContext { .. }) => "has expired",
                Invalid(E::NotValidYet | E::NotValidYetContext { .. }) => "is not valid yet",
                Invalid(E::UnknownIssuer | E::BadSignature) => {
                    "is not from a CA that this proxy trusts"
                }
                Invalid(E::InvalidPurpose | E::InvalidPurposeContext { .. }) => {
                    "is not for clientAuth"
                }
                _ => {
                    chain.iter().try_for_each(pem::check_key)?;
                    return Err(format!(
                        "the client certificate is refused: {}",
                        explain(&error)
                    ));
                }
            },
        };
        Err(format!("the client certificate {why}"))
    }

    /// When the next certificate expires, of `chain` or of the CAs.
    pub fn next_expiry(&self, chain: &[CertificateDer<'_>], now: SystemTime) -> Option<SystemTime> {
        let ends = chain.iter().flat_map(validity).map(|dates| *dates.end());
        let ends = ends.chain(self.0.ends()).filter_map(|last_second| {
            UNIX_EPOCH.checked_add(Duration::from_secs(u64::try_from(last_second).ok()? + 1))
        });
        ends.filter(|end| *end > now).min()
    }
}

/// Asks for a certificate, and checks only that the caller holds its key. [`ClientCas`] verifies
/// it for each request instead: a connection can outlast a certificate or a CA, and a failed
/// handshake could not tell kubectl's user why.
#[derive(Debug)]
struct ProofOfKey(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for ProofOfKey {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, signer, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match parse(signer) {
            // rustls reads no such certificate. [`ClientCas`] refuses it, in words.
            Ok(old) if old.version() != X509Version::V3 => {
                let key = old.public_key().raw.into();
                crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.0)
            }
            _ => crypto::verify_tls13_signature(message, signer, signature, &self.0),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
