//! Whether this node can run microVMs, and how.

use std::sync::{Arc, OnceLock};

use dsec_proto::{Code, Fault, Result};
use dsec_vmm::probe;
use dsec_vmm::spec::{Accelerator, Kernel};
use tracing::{info, warn};

use super::design::Design;
use super::templates;
use crate::config::Settings;
use crate::images::flights::Flights;

static FOUND: OnceLock<Result<Support>> = OnceLock::new();
static SEARCH: Flights<Support> = Flights::new("probes");

#[derive(Clone, Debug)]
pub struct Support {
    pub accelerator: Accelerator,
    pub kernel: Kernel,
}

impl Support {
    /// The first create of a microVM finds out, for the life of the engine.
    pub async fn get(settings: &Arc<Settings>) -> Result<Self> {
        if let Some(found) = FOUND.get() {
            return found.clone();
        }
        let settings = settings.clone();
        let find = move || {
            Self::find(&settings)
                .inspect(|support| info!(accelerator = ?support.accelerator, "microVMs can run"))
                .inspect_err(|fault| warn!("{}", fault.message))
        };
        SEARCH.join(String::new(), || FOUND.get_or_init(find).clone()).await
    }

    fn find(settings: &Arc<Settings>) -> Result<Self> {
        let config = &settings.microvm;
        let no_kernel = || refusal("it was started without a guest kernel; see `dsec serve --kernel`");
        let kernel = Kernel::at(config.kernel.as_deref().ok_or_else(no_kernel)?).map_err(refusal)?;
        let native = Self { accelerator: Accelerator::Kvm, kernel };
        // That /dev/kvm opens proves nothing. A guest that answers does.
        match probe::kvm().and_then(|()| templates::try_boot(settings, Design::smallest(&native))) {
            Ok(()) => Ok(native),
            Err(_) if config.allow_emulation => probe::emulator()
                .map(|()| Self { accelerator: Accelerator::Emulated, ..native })
                .map_err(refusal),
            Err(why) => Err(refusal(format!("{why}; `dsec serve --allow-emulation` does without it"))),
        }
    }
}

fn refusal(why: impl std::fmt::Display) -> Fault {
    Fault::new(Code::Unsupported, format!("this node cannot run microVMs: {why}"))
}
