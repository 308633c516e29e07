//! MicroVMs: a kernel for each sandbox, restored from a template, with the image's layers in a window of its memory.

mod design;
mod instance;
mod origin;
mod support;
mod templates;
mod vm;

use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;
use dsec_proto::message::{self, Create};
use dsec_proto::{Fault, Result};
use dsec_sched::spec::SandboxSpec;

use self::design::{Design, Window};
use self::instance::{MicroVm, template};
use self::origin::Snapshot;
use self::support::Support;
use super::context::Context;
use super::interface::{Backend, Found, Instance, Kind, Progress, Saved, Template, refuse_boot};
use super::process_tree::hold_image;
use super::vm::{Resources, runs_guests};
use crate::host::Host;
use crate::images::Requester;

pub const KIND: Kind = Kind {
    id: message::Backend::MicroVm,
    is_available: |settings| settings.microvm.kernel.is_some() && runs_guests(settings),
    find: |settings, sandbox| {
        let resources = Resources::of(settings, sandbox);
        let (design, is_saved) = vm::find(&resources)?;
        Ok(Box::new(Survivor { resources, design, is_saved }))
    },
    start: |host| Rc::new(MicroVms(host)),
};

#[derive(Debug)]
struct MicroVms(Rc<Host>);

#[async_trait(?Send)]
impl Backend for MicroVms {
    fn check(&self, request: &Create) -> Result<()> {
        if request.worker {
            Err(Fault::invalid("a microVM cannot be a worker"))
        } else {
            refuse_boot(request)
        }
    }

    async fn prepare(
        &self,
        requester: Requester<'_>,
        spec: &SandboxSpec,
        progress: &Progress,
    ) -> Result<Template> {
        let Self(host) = self;
        progress.set("KVM was still being tried");
        let support = Support::get(&host.settings).await?;
        let (image, layers) = hold_image(host, requester, spec, progress).await?;
        let design = Design::new(&host.settings, &support, spec, &Window::new(&image.layers, &layers)?)?;
        Ok(template(host.clone(), image, Some(layers.into()), design, None))
    }

    async fn recall(&self, saved: Saved) -> Result<Template> {
        let (image, layers) = (saved.image.clone(), saved.layers.clone());
        let (snapshot, design) = Snapshot::recall(&self.0, saved).await?;
        Ok(template(self.0.clone(), image, Some(layers), design, Some(snapshot.into())))
    }
}

#[derive(Debug)]
struct Survivor {
    resources: Arc<Resources>,
    design: Design,
    is_saved: bool,
}

impl Found for Survivor {
    fn adopt(self: Box<Self>, host: Rc<Host>, context: Rc<Context>) -> Result<Rc<dyn Instance>> {
        let vm = MicroVm::new(host, context, self.resources, self.design, None);
        vm.guest.is_saved.set(self.is_saved);
        Ok(Rc::new(vm))
    }
}
