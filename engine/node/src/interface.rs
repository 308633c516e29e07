//! What passes between the keeper and its children, which after an upgrade are of another build.
//!
//! That is their arguments, the messages on their standard input ([`Settings`](crate::node::Settings) with all
//! that it holds, the front's own, and [`Farewell`]), the cache's [link](dsec_cache::message), the router's
//! [requests](dsec_network::control), and the layout of the [site](dsec_container::containers) and its cgroups.
//!
//! A field may be added if it has a `#[serde(default)]` that does for an older keeper, and readers skip those
//! that they do not know. Only a table of the configuration is refused for a key that would go unheeded.
//! Any other change needs a new [`VERSION`], and a node crosses that only by a restart.

use dsec_linux::{Error, Result};
use serde::{Deserialize, Serialize};

pub const VERSION: &str = "1";

/// It comes in the environment, so that it is read before anything that it governs.
pub const VARIABLE: &str = "DSEC_KEEPER_INTERFACE";

/// Tells the engine that the sandboxes are about to end. If the keeper just hangs up, they wait for another engine.
#[derive(Debug, Serialize, Deserialize)]
pub struct Farewell {}

/// For a child, before it listens to its keeper.
pub fn check() -> Result<()> {
    match std::env::var(VARIABLE).unwrap_or_default() {
        theirs if theirs == VERSION => Ok(()),
        theirs => Err(Error::new(
            "work for this keeper",
            format!(
                "its interface has version '{theirs}' and ours {VERSION}; restart the node to upgrade it"
            ),
        )),
    }
}
