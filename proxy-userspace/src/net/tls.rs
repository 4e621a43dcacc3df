//! Whom a TLS client trusts.

use std::{io, iter, sync::Arc};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::error::Elapsed,
};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        self, AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct,
        SignatureScheme,
        client::{
            ResolvesClientCert,
            danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
            verify_server_cert_signed_by_trust_anchor, verify_server_name,
        },
        crypto::{self, CryptoProvider, ring},
        pki_types::{CertificateDer, ServerName, UnixTime},
        server::ParsedCertificate,
    },
};

use super::{
    pem,
    roots::{Roots, validity},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Pem(&'static str),
    #[error("{0:?} is neither a DNS name nor an address")]
    Name(String),
    #[error("a certificate cannot be used: {0}")]
    Unusable(String),
    #[error("this system has no CA certificates")]
    NoSystemRoots,
}

/// A TLS client's settings. Clones share them.
#[derive(Clone)]
pub struct Trust {
    connector: TlsConnector,
    /// What the certificate must be for, if not for the host that is dialled.
    name: Option<ServerName<'static>>,
}

impl Trust {
    /// The system's authorities, or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    pub fn system() -> Result<Self, Error> {
        let mut roots = Roots::default();
        for certificate in rustls_native_certs::load_native_certs().certs {
            // One that cannot be read must not cost the others.
            let _ = roots.add(certificate);
        }
        if roots.is_empty() {
            return Err(Error::NoSystemRoots);
        }
        let listed = Vec::new();
        Self::by(Verifier::Roots { roots, listed })
    }

    /// Only the certificates in this PEM text, and what they have signed.
    pub fn only(pem: &[u8]) -> Result<Self, Error> {
        let listed = pem::certificates(pem).map_err(Error::Pem)?;
        let mut roots = Roots::default();
        for certificate in &listed {
            roots.add(certificate.clone()).map_err(unusable)?;
        }
        Self::by(Verifier::Roots { roots, listed })
    }

    /// Any server at all.
    pub fn anyone() -> Result<Self, Error> {
        Self::by(Verifier::Anyone)
    }

    fn by(verifier: Verifier) -> Result<Self, Error> {
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(unusable)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        Ok(Self {
            connector: Arc::new(config).into(),
            name: None,
        })
    }

    /// Expects a certificate for this name or address, whichever host is dialled.
    pub fn expecting(self, name: &str) -> Result<Self, Error> {
        let name = ServerName::try_from(name.to_owned()).map_err(|_| Error::Name(name.into()))?;
        Ok(Self {
            name: Some(name),
            ..self
        })
    }

    /// Shows a client certificate.
    pub fn showing(self, identity: Arc<dyn ResolvesClientCert>) -> Self {
        let mut config = self.config();
        config.client_auth_cert_resolver = identity;
        // A session that was begun without it would go on without it.
        config.resumption = rustls::client::Resumption::disabled();
        Self {
            connector: Arc::new(config).into(),
            ..self
        }
    }

    /// For a client that makes its own connections.
    pub fn config(&self) -> ClientConfig {
        ClientConfig::clone(self.connector.config())
    }

    pub(super) async fn secure<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &str,
        stream: S,
    ) -> io::Result<TlsStream<S>> {
        let name = match self.name.clone() {
            Some(name) => name,
            None => ServerName::try_from(host.to_owned()).map_err(io::Error::other)?,
        };
        self.connector.connect(name, stream).await
    }
}

/// The root cause of an error, in words where rustls has only a dump of its types.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    use CertificateError as E;
    // `io::Error::source` skips the error that it wraps.
    let causes = iter::successors(Some(error), |&cause| {
        match cause.downcast_ref::<io::Error>() {
            Some(io) => io.get_ref().map(|inner| inner as _),
            None => cause.source(),
        }
    });
    let (root, keys) = (causes.last().unwrap_or(error), pem::USABLE_KEYS);
    match root.downcast_ref() {
        Some(rustls::Error::InvalidCertificate(
            E::UnsupportedSignatureAlgorithmContext { .. }
            | E::UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
        )) => format!(
            "invalid peer certificate: it is signed in a way that is not supported, such as with \
             P-521 or SHA-1; use {keys}"
        ),
        Some(rustls::Error::InvalidCertificate(E::Other(cause))) => {
            let why = match &*cause.to_string() {
                "UnsupportedCertVersion" => "it is of X.509 version 1, and not 3".into(),
                "CaUsedAsEndEntity" => "it is a CA's own, and is not among those trusted".into(),
                "EndEntityUsedAsCa" => "its issuer is not a CA".into(),
                other => other.to_owned(),
            };
            format!("invalid peer certificate: {why}")
        }
        Some(rustls::Error::AlertReceived(AlertDescription::HandshakeFailure)) => format!(
            "the server refuses the handshake, as it does if its key is on P-521 and not {keys}"
        ),
        _ if root.is::<Elapsed>() => "timed out".into(),
        _ => root.to_string(),
    }
}

/// The cryptography of every TLS connection.
#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is what kube links"
)]
pub fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

pub fn algorithms() -> crypto::WebPkiSupportedAlgorithms {
    provider().signature_verification_algorithms
}

fn unusable(cause: impl ToString) -> Error {
    Error::Unusable(cause.to_string())
}

#[derive(Debug)]
enum Verifier {
    Anyone,
    Roots {
        roots: Roots,
        listed: Vec<CertificateDer<'static>>,
    },
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Self::Roots { roots, listed } = self else {
            return Ok(ServerCertVerified::assertion());
        };
        let parsed = ParsedCertificate::try_from(own)?;
        if listed.contains(own) {
            // As in Go, a certificate that is listed itself needs no issuer. webpki would look for
            // one, and would refuse the CA mark that `openssl req -x509` sets.
            let validity = validity(own).map_err(|_| CertificateError::BadEncoding)?;
            match now.as_secs().cast_signed() {
                now if now < *validity.start() => return Err(CertificateError::NotValidYet.into()),
                now if now > *validity.end() => return Err(CertificateError::Expired.into()),
                _ => {}
            }
        } else {
            let all = algorithms().all;
            roots.verify(now, |cas| {
                verify_server_cert_signed_by_trust_anchor(&parsed, &cas, intermediates, now, all)
            })?;
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self {
            Self::Anyone => Ok(HandshakeSignatureValid::assertion()),
            Self::Roots { .. } => {
                crypto::verify_tls12_signature(message, signer, signature, &algorithms())
            }
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self {
            Self::Anyone => Ok(HandshakeSignatureValid::assertion()),
            Self::Roots { .. } => {
                crypto::verify_tls13_signature(message, signer, signature, &algorithms())
            }
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let mut schemes = algorithms().supported_schemes();
        if matches!(self, Self::Anyone) {
            schemes.push(SignatureScheme::ECDSA_NISTP521_SHA512);
        }
        schemes
    }
}
