//! Whom a TLS client trusts.

use std::{io, sync::Arc};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{
    TlsConnector,
    client::TlsStream,
    rustls::{
        self, CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore,
        SignatureScheme,
        client::{
            WebPkiServerVerifier,
            danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
            verify_server_name,
        },
        crypto::{CryptoProvider, ring},
        pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
        server::ParsedCertificate,
    },
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no certificate in it; it must be PEM")]
    Empty,
    #[error("a certificate cannot be used: {0}")]
    Unusable(String),
    #[error("this system has no CA certificates")]
    NoSystemRoots,
}

/// A TLS client's settings. Clones share them.
#[derive(Clone)]
pub struct Trust(TlsConnector);

impl Trust {
    /// The system's authorities, or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    pub fn system() -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if roots.is_empty() {
            return Err(Error::NoSystemRoots);
        }
        Self::in_roots(roots, Vec::new())
    }

    /// Only the certificates in this PEM text, and what they have signed.
    pub fn only(pem: &[u8]) -> Result<Self, Error> {
        let listed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
        let listed = listed.map_err(unusable)?;
        let mut roots = RootCertStore::empty();
        for certificate in &listed {
            roots.add(certificate.clone()).map_err(unusable)?;
        }
        if roots.is_empty() {
            return Err(Error::Empty);
        }
        Self::in_roots(roots, listed)
    }

    /// Any server at all.
    pub fn anyone() -> Result<Self, Error> {
        Self::by(Verifier::Anyone)
    }

    fn in_roots(roots: RootCertStore, listed: Vec<CertificateDer<'static>>) -> Result<Self, Error> {
        let chains = WebPkiServerVerifier::builder_with_provider(roots.into(), provider());
        let chains = chains.build().map_err(unusable)?;
        Self::by(Verifier::Roots { chains, listed })
    }

    fn by(verifier: Verifier) -> Result<Self, Error> {
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(unusable)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        Ok(Self(Arc::new(config).into()))
    }

    /// For a client that makes its own connections.
    pub fn config(&self) -> ClientConfig {
        ClientConfig::clone(self.0.config())
    }

    pub(super) async fn secure<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &str,
        stream: S,
    ) -> io::Result<TlsStream<S>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        self.0.connect(name, stream).await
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

fn unusable(cause: impl ToString) -> Error {
    Error::Unusable(cause.to_string())
}

#[derive(Debug)]
enum Verifier {
    Anyone,
    Roots {
        chains: Arc<WebPkiServerVerifier>,
        listed: Vec<CertificateDer<'static>>,
    },
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Self::Roots { chains, listed } = self else {
            return Ok(ServerCertVerified::assertion());
        };
        match chains.verify_server_cert(own, intermediates, name, ocsp, now) {
            // `openssl req -x509` marks a self-signed certificate as an authority, which webpki
            // refuses from a server. It has checked the dates by then, but not the name.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(cause)))
                if format!("{cause:?}").contains("CaUsedAsEndEntity") =>
            {
                if !listed.contains(own) {
                    return Err(CertificateError::UnknownIssuer.into());
                }
                verify_server_name(&ParsedCertificate::try_from(own)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        signer: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        match self {
            Self::Anyone => Ok(HandshakeSignatureValid::assertion()),
            Self::Roots { chains, .. } => chains.verify_tls12_signature(message, signer, signature),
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
            Self::Roots { chains, .. } => chains.verify_tls13_signature(message, signer, signature),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let algorithms = provider().signature_verification_algorithms;
        algorithms.supported_schemes()
    }
}
