//! The router: sandboxes' links, the egress filter and DNS.
