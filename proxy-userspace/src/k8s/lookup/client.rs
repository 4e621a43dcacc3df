//! A client for a kubeconfig's context.
//!
//! kube adds the credentials to each request. The connections are `net`'s, since kube's own take
//! no client certificate of X.509 version 1 and no server certificate that is listed itself.

use std::{fs, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use hyper::Uri;
use hyper_util::{
    client::legacy::{
        self,
        connect::{Connected, Connection},
    },
    rt::{TokioExecutor, TokioIo},
};
use kube::{
    Client, Config,
    client::{AuthError, ConfigExt},
    config::{AuthInfo, Cluster, ExecAuthCluster},
};
use secrecy::ExposeSecret;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tower::{BoxError, ServiceBuilder, service_fn};

use super::kubeconfig::Context;
use crate::net::{
    dialer::{Dialer, Stream},
    pem,
    proxies::Proxies,
    tls::{self, Trust},
};

/// Within the default limit of a request.
const CONNECT_TIME: Duration = Duration::from_secs(4);

/// All that a client is made of. Its files have been read, and no credential plugin has run.
pub struct Settings {
    pub config: Config,
    dialer: Dialer,
}

impl Settings {
    /// `trust` takes the place of the cluster's own.
    pub fn new(context: Context, trust: Option<Trust>) -> Result<Self, String> {
        let Context { cluster, user, .. } = &context;
        let authority = content(
            "certificate-authority",
            cluster.certificate_authority_data.as_deref(),
            cluster.certificate_authority.as_deref(),
        )?;
        let mut dialer = Dialer::default();
        if context.server.scheme_str() == Some("https") {
            let trust = trust.map_or_else(|| own_trust(cluster, authority.as_deref()), Ok)?;
            dialer.trust = Some(match identity(user)? {
                Some(pair) => trust.showing(Arc::new(SingleCertAndKey::from(pair))),
                None => trust,
            });
            let proxy = cluster.proxy_url.as_deref();
            let proxies =
                proxy.map_or_else(Proxies::from_env, |url| Proxies::only("proxy-url", url));
            dialer.proxies = proxies.map_err(|error| error.to_string())?;
        }
        let mut config = Config::new(context.server);
        config.default_namespace = context.namespace.unwrap_or(config.default_namespace);
        config.auth_info = with_plain_token(context.user)?;
        if let Some(exec) = &mut config.auth_info.exec {
            exec.cluster = Some(ExecAuthCluster {
                certificate_authority_data: authority,
                ..ExecAuthCluster::try_from(&Cluster {
                    certificate_authority: None,
                    certificate_authority_data: None,
                    ..context.cluster
                })
                .map_err(|error| error.to_string())?
            });
        }
        Ok(Self { config, dialer })
    }

    /// With no proxy, whatever the variables say.
    pub fn direct(mut self) -> Self {
        self.dialer.proxies = Proxies::default();
        self
    }

    /// Runs the credential plugin, if there is one, and so may block.
    pub fn client(self) -> Result<Client, kube::Error> {
        let Self {
            mut config,
            mut dialer,
        } = self;
        let credentials = config.auth_layer()?;
        let user = &config.auth_info;
        let has_pair = user.client_certificate.is_some() || user.client_certificate_data.is_some();
        if user.exec.is_some() && credentials.is_none() && !has_pair {
            // The plugin has given no token, so it may give a certificate. No root is needed for it.
            config.root_cert = Some(Vec::new());
            let identity = config.rustls_client_config()?.client_auth_cert_resolver;
            dialer.trust = dialer.trust.map(|trust| trust.showing(identity));
        }
        let connector = service_fn(move |url: Uri| {
            let dialer = dialer.clone();
            Box::pin(async move {
                dialer
                    .open(&url, Some(CONNECT_TIME))
                    .await
                    .map(|opened| TokioIo::new(opened.0))
            })
        });
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(credentials)
            .layer(config.extra_headers_layer()?)
            .map_err(BoxError::from)
            .service(legacy::Client::builder(TokioExecutor::new()).build(connector));
        Ok(Client::new(service, config.default_namespace))
    }
}

impl Connection for Box<dyn Stream> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

/// kube's own words for these quote the plugin's output, which is where its token is.
pub fn plugin_fault(error: &kube::Error) -> Option<String> {
    let cause = match error {
        kube::Error::Auth(cause) => cause,
        kube::Error::Service(cause) => cause.downcast_ref()?,
        _ => return None,
    };
    Some(match cause {
        AuthError::AuthExecRun { out, .. } => {
            // An interactive plugin has written to the terminal itself.
            let (status, words) = (out.status, String::from_utf8_lossy(&out.stderr));
            format!("the credential plugin failed ({status}) {words}")
                .trim()
                .into()
        }
        AuthError::AuthExecParse(_) => "the credential plugin printed no ExecCredential".into(),
        AuthError::AuthExecStart(cause) => format!("cannot run the credential plugin: {cause}"),
        _ => return None,
    })
}

fn own_trust(cluster: &Cluster, authority: Option<&[u8]>) -> Result<Trust, String> {
    let trust = match authority {
        _ if cluster.insecure_skip_tls_verify == Some(true) => Trust::anyone(),
        Some(pem) => Trust::only(pem),
        None => Trust::system(),
    };
    let trust = trust.map_err(|cause| format!("certificate-authority: {cause}"))?;
    match &cluster.tls_server_name {
        Some(name) => (trust.expecting(name)).map_err(|cause| format!("tls-server-name: {cause}")),
        None => Ok(trust),
    }
}

/// rustls would parse the certificate to compare it with the key, and reads only version 3.
fn identity(user: &AuthInfo) -> Result<Option<CertifiedKey>, String> {
    let chain = content(
        "client-certificate",
        user.client_certificate_data.as_deref(),
        user.client_certificate.as_deref(),
    )?;
    let Some(chain) = chain else {
        return Ok(None);
    };
    let of_chain = |cause: &str| format!("client-certificate: {cause}");
    let chain = pem::certificates(&chain).map_err(of_chain)?;
    pem::check_key(&chain[0]).map_err(|cause| of_chain(&cause))?;
    let data = user
        .client_key_data
        .as_ref()
        .map(|data| data.expose_secret());
    let key = content("client-key", data, user.client_key.as_deref())?;
    let key = key.as_deref().and_then(pem::key);
    let key = key.and_then(|key| tls::provider().key_provider.load_private_key(key).ok());
    let key = key.ok_or("client-key: there is no private key in it; it must be plain PEM")?;
    let public = pem::parse(&chain[0])?.tbs_certificate.subject_pki.raw;
    if key.public_key().is_some_and(|own| *own != *public) {
        return Err("client-key: the key is not the certificate's".into());
    }
    Ok(Some(CertifiedKey::new(chain, key)))
}

/// Of `KEY-data`, else of the file at `KEY`. Go's base64 passes over line breaks.
fn content(key: &str, data: Option<&str>, path: Option<&str>) -> Result<Option<Vec<u8>>, String> {
    let decode = |text: &str| {
        let bytes = BASE64_STANDARD.decode(String::from_iter(text.split_whitespace()));
        bytes.map_err(|_| format!("{key}-data is not base64"))
    };
    // The path is left out, since it may be a key that was pasted in.
    let read =
        |path| fs::read(path).map_err(|cause| format!("{key}: cannot read the file: {cause}"));
    data.map(decode).or_else(|| path.map(read)).transpose()
}

/// kube sends a token with the white space around it, and panics if that makes no header.
fn with_plain_token(mut user: AuthInfo) -> Result<AuthInfo, String> {
    let text = match (
        content("tokenFile", None, user.token_file.as_deref()),
        user.token.take(),
    ) {
        (Ok(Some(bytes)), _) => String::from_utf8_lossy(&bytes).into_owned(),
        (_, Some(token)) => token.expose_secret().to_owned(),
        (Err(cause), None) => return Err(cause),
        (Ok(None), None) => return Ok(user),
    };
    let token = text.trim();
    if token.is_empty() || token.contains(char::is_control) {
        return Err("the token is empty, or has a line break or a control character in it".into());
    }
    // kube reads a file that it can use again each minute, as a Pod's token needs.
    let is_usable = |path: &String| fs::read(path).is_ok_and(|bytes| bytes == token.as_bytes());
    user.token_file = user.token_file.filter(is_usable);
    user.token = user.token_file.is_none().then(|| token.into());
    Ok(user)
}
