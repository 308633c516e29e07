//! What a container uses, and how it gives that up while it is paused or idle. All of it blocks.

use dsec_linux::Result;

use crate::{Site, Usage};

impl Site {
    /// Reads four small files that the kernel makes up.
    pub fn usage(&self, id: &str) -> Result<Usage> {
        self.cgroups.usage(id)
    }
}
