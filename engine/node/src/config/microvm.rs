//! The `microvm` table of the node's configuration.

use std::path::PathBuf;

use dsec_linux::Context;
use dsec_proto::Result;
use dsec_vmm::spec::LayersOn;
use serde::{Deserialize, Serialize};

use dsec_proto::limits::within;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The guests' `vmlinux`. Without one, the node runs no microVMs.
    pub kernel: Option<PathBuf>,
    /// Use QEMU's TCG where KVM does not work.
    pub allow_emulation: bool,
    pub layers_on: LayersOn,
    /// Whether guests drop cold files from their caches, and give their free pages back.
    pub reclaim: bool,
    pub max_templates: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            kernel: None,
            allow_emulation: false,
            layers_on: LayersOn::Pmem,
            reclaim: true,
            max_templates: 32,
        }
    }
}

impl Config {
    pub fn check(&self) -> Result<()> {
        within("microvm.max_templates", self.max_templates, 1..=1024).map(drop)
    }

    /// Makes the kernel's path absolute.
    pub fn resolve(self) -> dsec_linux::Result<Self> {
        let find = |path: PathBuf| path.canonicalize().step(format_args!("find the guest kernel {path:?}"));
        Ok(Self { kernel: self.kernel.map(find).transpose()?, ..self })
    }
}
