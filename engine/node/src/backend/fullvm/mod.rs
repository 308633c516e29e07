//! Full VMs: a stock disk under QEMU, with a screen, a keyboard and perhaps an agent.

mod instance;
mod machine;

use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;
use dsec_proto::Result;
use dsec_proto::message::{self, Create};
use dsec_sched::spec::SandboxSpec;
use dsec_vmm::probe;

use self::instance::{FullVm, template};
use super::context::Context;
use super::interface::{Backend, Found, Instance, Kind, Progress, Template};
use super::process_tree::hold_image;
use super::vm::{Resources, runs_guests};
use crate::host::Host;
use crate::images::Requester;

pub use self::machine::sweep_devices;

pub const KIND: Kind = Kind {
    id: message::Backend::FullVm,
    is_available: |settings| runs_guests(settings) && probe::emulator().is_ok(),
    find: |settings, sandbox| {
        let resources = Resources::of(settings, sandbox);
        resources.adopt().map(|()| Box::new(Survivor(resources)) as _)
    },
    start: |host| Rc::new(FullVms(host)),
};

#[derive(Debug)]
struct FullVms(Rc<Host>);

#[async_trait(?Send)]
impl Backend for FullVms {
    fn check(&self, request: &Create) -> Result<()> {
        machine::check(request)
    }

    async fn prepare(
        &self,
        requester: Requester<'_>,
        spec: &SandboxSpec,
        progress: &Progress,
    ) -> Result<Template> {
        template(self.0.clone(), spec, hold_image(&self.0, requester, spec, progress).await?).await
    }
}

#[derive(Debug)]
struct Survivor(Arc<Resources>);

impl Found for Survivor {
    fn adopt(self: Box<Self>, host: Rc<Host>, context: Rc<Context>) -> Result<Rc<dyn Instance>> {
        Ok(Rc::new(FullVm::new(host, context, self.0, None)?))
    }
}
