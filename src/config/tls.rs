//! Loads the server's TLS certificate and key.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::{Flags, Origins};
use crate::files::read_text;

/// Returns `None` if neither file is given.
pub(super) fn read(flags: &Flags, origins: &Origins) -> anyhow::Result<Option<Arc<ServerConfig>>> {
    let (certificate_file, key_file) = match (&flags.tls_cert, &flags.tls_key) {
        (None, None) => return Ok(None),
        (Some(certificate), Some(key)) => (certificate, key),
        _ => bail!("TLS needs both --tls-cert and --tls-key; they can name the same file"),
    };
    let (certificate_name, key_name) = (certificate_file.display(), key_file.display());
    let no_certificate =
        || format!("{certificate_name} has no certificate in PEM form, which begins with BEGIN CERTIFICATE");
    let text = read_text(certificate_file).context(origins.name("tls_cert"))?;
    let chain: Vec<_> =
        CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<_, _>>().with_context(no_certificate)?;
    ensure!(!chain.is_empty(), no_certificate());
    // The parser's own error is not used, because it can quote a line of the key.
    let key = PrivateKeyDer::from_pem_slice(read_text(key_file).context(origins.name("tls_key"))?.as_bytes())
        .map_err(|_| anyhow!("{key_name} has no private key in PEM form without a passphrase"))?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let mut config = builder
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .with_context(|| format!("the key in {key_name} must belong to the first certificate in {certificate_name}"))?;
    // Prefer HTTP/1.1, over which a WebSocket can also be opened.
    config.alpn_protocols = vec![b"http/1.1".to_vec(), b"h2".to_vec()];
    Ok(Some(Arc::new(config)))
}
