//! Lets members recognise each other by a shared secret, which can be replaced while they run.
//!
//! The key file has one or two secrets. A member proves itself with the first, and accepts both.
//! HKDF makes three keys of each: for the heartbeats' HMAC, for the tunnel's seals, and an Ed25519 key
//! for mutual TLS 1.3. All who have a secret thus derive the same pair, and trust its certificate.

use std::{
    fmt,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
};

use rcgen::{CertificateParams, KeyPair, PKCS_ED25519};
use ring::{hkdf, hmac};
use tokio::net::TcpStream;
use tokio_rustls::{
    TlsAcceptor, TlsConnector, TlsStream,
    rustls::{
        ClientConfig, RootCertStore, ServerConfig,
        client::Resumption,
        pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName},
        server::{NoServerSessionStorage, WebPkiClientVerifier},
        version::TLS13,
    },
};

use crate::net::tls::provider;

const MIN_SECRET_BYTES: usize = 32;
const MAX_FILE_BYTES: usize = 64 << 10;
/// The name in every member's certificate.
const NAME: &str = "member.outfall.invalid";
/// What precedes an Ed25519 seed in PKCS #8 (RFC 8410, section 7).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const CURE: &str = "make a key with `openssl rand -hex 32`, and give every member the same file";

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("cannot read the key file {}: {cause}; {CURE}", .path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("the key file {}: {cause}", .path.display())]
    InFile { path: PathBuf, cause: Box<Self> },
    #[error("it is not text of at most {MAX_FILE_BYTES} bytes; {CURE}")]
    NotText,
    #[error("it holds no key; {CURE}")]
    Empty,
    #[error("line {line} has {bytes} bytes, and a key needs {MIN_SECRET_BYTES} or more; {CURE}")]
    Short { line: usize, bytes: usize },
    #[error("line {0} is a comment, which would count as a key; remove it")]
    Comment(usize),
    #[error("line {0} is a third key; keep one, or two while you replace it")]
    TooMany(usize),
}

/// The keys of a key file.
#[derive(Clone, PartialEq)]
pub struct Keys {
    first: Key,
    second: Option<Key>,
}

#[derive(Clone, PartialEq)]
struct Key {
    hmac: [u8; 32],
    ed25519_seed: [u8; 32],
    tunnel: [u8; 16],
}

impl Keys {
    pub fn load(path: &Path) -> Result<Self, KeyError> {
        let (path, mut bytes) = (path.to_owned(), Vec::new());
        let read = File::open(&path)
            .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
        if let Err(cause) = read {
            return Err(KeyError::Unreadable { path, cause });
        }
        Self::from_bytes(&bytes).map_err(|cause| KeyError::InFile {
            path,
            cause: cause.into(),
        })
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, KeyError> {
        // It follows a byte order mark, also to UTF-16.
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        if is_malformed || bytes.len() > MAX_FILE_BYTES || text.contains('\0') {
            return Err(KeyError::NotText);
        }
        Self::from_lines(&text)
    }

    pub fn from_lines(text: &str) -> Result<Self, KeyError> {
        let is_padding = |character: char| character.is_whitespace() || character == '\u{feff}';
        let lines = text.lines().flat_map(|line| line.split('\r'));
        let mut keys = Vec::new();
        for (line, secret) in (1..).zip(lines.map(|line| line.trim_matches(is_padding))) {
            match secret.len() {
                0 => {}
                _ if secret.starts_with("# ") => return Err(KeyError::Comment(line)),
                bytes @ ..MIN_SECRET_BYTES => return Err(KeyError::Short { line, bytes }),
                _ if keys.len() == 2 => return Err(KeyError::TooMany(line)),
                _ => keys.push(Key::derive(secret)),
            }
        }
        let mut keys = keys.into_iter();
        Ok(Self {
            first: keys.next().ok_or(KeyError::Empty)?,
            second: keys.next(),
        })
    }

    /// HMAC-SHA256, by the first key.
    pub fn sign(&self, message: &[u8]) -> [u8; 32] {
        let mut tag = [0; 32];
        tag.copy_from_slice(hmac::sign(&self.first.hmac(), message).as_ref());
        tag
    }

    pub fn verify(&self, message: &[u8], tag: &[u8]) -> bool {
        (self.all()).any(|key| hmac::verify(&key.hmac(), message, tag).is_ok())
    }

    /// Agents seal with the first. With one secret in the file, both are the same.
    pub fn tunnel_keys(&self) -> [[u8; 16]; 2] {
        let second = self.second.as_ref().unwrap_or(&self.first);
        [self.first.tunnel, second.tunnel]
    }

    /// In TLS 1.3 the client is done first, so a server's refusal shows only at the first read.
    pub async fn connect(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let (certificate, key) = self.first.identity()?;
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .with_root_certificates(self.roots()?)
            .with_client_auth_cert(vec![certificate], key.into())
            .map_err(io::Error::other)?;
        config.resumption = Resumption::disabled();
        let name = ServerName::try_from(NAME).map_err(io::Error::other)?;
        let connector = TlsConnector::from(Arc::new(config));
        Ok(connector.connect(name, stream).await?.into())
    }

    pub async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let (certificate, key) = self.first.identity()?;
        let verifier = WebPkiClientVerifier::builder_with_provider(self.roots()?, provider());
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .with_client_cert_verifier(verifier.build().map_err(io::Error::other)?)
            .with_single_cert(vec![certificate], key.into())
            .map_err(io::Error::other)?;
        // A resumed session would outlast the key that began it.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        let acceptor = TlsAcceptor::from(Arc::new(config));
        Ok(acceptor.accept(stream).await?.into())
    }

    fn all(&self) -> impl Iterator<Item = &Key> {
        [&self.first].into_iter().chain(&self.second)
    }

    fn roots(&self) -> io::Result<Arc<RootCertStore>> {
        let mut roots = RootCertStore::empty();
        for key in self.all() {
            roots.add(key.identity()?.0).map_err(io::Error::other)?;
        }
        Ok(roots.into())
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}

impl Key {
    /// The labels are part of the protocol: members of two releases must derive the same keys.
    fn derive(secret: &str) -> Self {
        let salt = hkdf::Salt::new(hkdf::HKDF_SHA256, b"outfall floating");
        let master = salt.extract(secret.as_bytes());
        let expand = |label: &[u8]| {
            let mut key = [0; 32];
            (master.expand(&[label], hkdf::HKDF_SHA256))
                .and_then(|output| output.fill(&mut key))
                .expect("SHA-256 gives 32 bytes");
            key
        };
        Self {
            hmac: expand(b"heartbeat"),
            ed25519_seed: expand(b"replication"),
            tunnel: bytemuck::cast::<_, [[u8; 16]; 2]>(expand(b"tunnel"))[0],
        }
    }

    fn hmac(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.hmac)
    }

    /// The certificate is valid from 1975 to 4096, so the members' clocks do not matter.
    fn identity(&self) -> io::Result<(CertificateDer<'static>, PrivatePkcs8KeyDer<'static>)> {
        let key = PrivatePkcs8KeyDer::from([PKCS8_PREFIX, &self.ed25519_seed].concat());
        let certificate = KeyPair::from_pkcs8_der_and_sign_algo(&key, &PKCS_ED25519)
            .and_then(|pair| CertificateParams::new([NAME.to_owned()])?.self_signed(&pair))
            .map_err(io::Error::other)?;
        Ok((certificate.into(), key))
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    const OLD: &str = "0123456789abcdef0123456789abcdef";
    const NEW: &str = "fedcba9876543210fedcba9876543210";

    fn keys(lines: &[&str]) -> Keys {
        Keys::from_lines(&lines.join("\n")).unwrap()
    }

    fn load(bytes: impl AsRef<[u8]>) -> Result<Keys, String> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        std::fs::write(&path, bytes).unwrap();
        Keys::load(&path).map_err(|error| error.to_string())
    }

    async fn shake_hands(client: &Keys, server: &Keys) -> bool {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let dialled = TcpStream::connect(listener.local_addr().unwrap()).await;
        let (accepted, _) = listener.accept().await.unwrap();
        let (client, server) =
            tokio::join!(client.connect(dialled.unwrap()), server.accept(accepted));
        client.is_ok() && server.is_ok()
    }

    #[test]
    fn a_file_gives_the_same_keys_however_it_was_saved() {
        let windows = format!("\u{feff}\r\n  {OLD}\t\r\n\r\n{NEW} \r\n");
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [windows.into(), utf16, format!("{OLD}\r{NEW}").into()] {
            assert_eq!(load(bytes), Ok(keys(&[OLD, NEW])));
        }
        assert_ne!(keys(&[OLD, NEW]), keys(&[NEW, OLD]));
    }

    #[test]
    fn a_bad_file_is_named_with_its_line_and_without_its_secret() {
        for (bytes, words) in [
            (b" \n".into(), "it holds no key"),
            (vec![0x80; 32], "it is not text"),
            (vec![b'a'; MAX_FILE_BYTES + 1], "it is not text"),
            (format!("\n{}", &OLD[..31]).into(), "line 2 has 31 bytes"),
            (format!("# {NEW}\n{OLD}").into(), "line 1 is a comment"),
            ([OLD, NEW, OLD].join("\n").into(), "line 3 is a third key"),
        ] {
            let error = load(bytes).unwrap_err();
            assert!(error.contains(&format!("/key: {words}")), "{error}");
            assert!(!error.contains(&OLD[..16]), "{error}");
        }
    }

    /// The value is from Python's `hmac`, following RFC 5869.
    #[test]
    fn a_tag_is_the_same_in_every_release_and_covers_the_message() {
        let (keys, message) = (keys(&[OLD]), b"hello");
        let tag = keys.sign(message);
        let hex = tag.map(|byte| format!("{byte:02x}")).concat();
        assert_eq!(
            hex,
            "08957e970f3d35c07b0dd725597b737a5b12b87839b92d2d17388d936029ee5e"
        );
        assert!(!keys.verify(b"hellO", &tag) && !keys.verify(message, &tag[..31]));
    }

    /// The value is from Python's `hmac` too.
    #[test]
    fn the_tunnel_keys_are_the_same_in_every_release_and_follow_the_lines() {
        let old = 0x165475fd095f190ef6b298fbd0580094_u128.to_be_bytes();
        let [new, _] = keys(&[NEW]).tunnel_keys();
        assert_ne!(new, old);
        assert_eq!(keys(&[OLD]).tunnel_keys(), [old, old]);
        assert_eq!(keys(&[NEW, OLD]).tunnel_keys(), [new, old]);
    }

    #[tokio::test]
    async fn members_meet_at_each_step_of_a_rotation_but_not_across_two() {
        let steps = [&[OLD][..], &[OLD, NEW], &[NEW, OLD], &[NEW]].map(keys);
        for (step, ours) in steps.iter().enumerate() {
            for (other_step, theirs) in steps.iter().enumerate() {
                let expected = step.abs_diff(other_step) <= 1;
                let hear =
                    ours.verify(b"", &theirs.sign(b"")) && theirs.verify(b"", &ours.sign(b""));
                let connect = shake_hands(ours, theirs).await;
                assert_eq!((hear, connect), (expected, expected), "{step} {other_step}");
            }
        }
    }
}
