//! What HTTPS clients need before their first use.

pub(crate) fn choose_provider() {
    // It fails only if there is a provider already.
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds far faster than aws-lc")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
