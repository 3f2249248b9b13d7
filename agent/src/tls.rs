//! TLS settings for the connections that kube does not make.

use std::sync::Arc;

use anyhow::Result;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

pub fn client_trusting(roots: RootCertStore) -> Result<ClientConfig> {
    let builder =
        ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

/// A server with a new key, and the certificate that its clients must trust.
pub fn self_signed_server(name: &str) -> Result<(ServerConfig, CertificateDer<'static>)> {
    let own = rcgen::generate_simple_self_signed([name.to_owned()])?;
    let (certificate, key) =
        (own.cert.der().clone(), PrivatePkcs8KeyDer::from(own.signing_key.serialize_der()));
    let builder =
        ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    Ok((
        builder.with_no_client_auth().with_single_cert(vec![certificate.clone()], key.into())?,
        certificate,
    ))
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but kube and WireGuard use it already"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
