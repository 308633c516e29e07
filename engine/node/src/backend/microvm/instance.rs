//! A sandbox that is a microVM. It has a monitor for each time that it is restored.

use std::cell::RefCell;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use async_trait::async_trait;
use dsec_container::checkpoint::Folder;
use dsec_image::Image;
use dsec_network::addresses::Slot;
use dsec_proto::guest::{ReadChanges, SetAddresses};
use dsec_proto::limits::{MAX_CHANGED_FILES, MAX_CHANGED_PATH_BYTES, within};
use dsec_proto::message::{ChangedFiles, Done, Exec, ListChanges};
use dsec_proto::{Fault, Result};
use dsec_sched::sandbox::{Freed, Rejoined};
use dsec_sched::stall::Sample;
use dsec_vmm::control::StartError;
use dsec_vmm::spec::Origin;
use futures_lite::future;
use tokio::sync::Mutex;

use super::design::{Design, Window};
use super::origin::{self, Snapshot};
use super::{templates, vm};
use crate::backend::context::Context;
use crate::backend::interface::{Cancellation, Exclusive, Instance, Interruption, Progress, Template};
use crate::backend::pack::Job;
use crate::backend::process_tree;
use crate::backend::vm::{Guest, Resources, with_stream};
use crate::host::Host;
use crate::layers::Held;
use crate::network::{Policy, Port};
use crate::runtime::offload;

/// A template may be damaged, or be pushed out by others just as it is wanted.
const TEMPLATE_ATTEMPTS: u32 = 3;

#[derive(Debug)]
pub struct MicroVm {
    pub guest: Guest,
    design: Design,
    /// Of a fork, until its launch.
    origin: RefCell<Option<Rc<Snapshot>>>,
    /// A guest takes one order at a time, and its link may be made again at any.
    orders: Mutex<()>,
}

pub fn template(
    host: Rc<Host>,
    image: Image,
    layers: Option<Rc<Held>>,
    design: Design,
    origin: Option<Rc<Snapshot>>,
) -> Template {
    let is_emulated = design.is_emulated();
    let instantiate = move |context: Rc<Context>| {
        let resources = Resources::of(&host.settings, &context.about);
        Ok(Rc::new(MicroVm::new(host.clone(), context, resources, design.clone(), origin.clone())) as _)
    };
    Template { image, layers, is_emulated, instantiate: Box::new(instantiate) }
}

impl MicroVm {
    pub fn new(
        host: Rc<Host>,
        context: Rc<Context>,
        resources: Arc<Resources>,
        design: Design,
        origin: Option<Rc<Snapshot>>,
    ) -> Self {
        Self {
            guest: Guest::new(host, context, resources),
            design,
            origin: origin.into(),
            orders: Mutex::new(()),
        }
    }

    async fn launch_from_template(&self, policy: Policy) -> Result<Vec<Exec>> {
        let guest @ Guest { host, context, .. } = &self.guest;
        for attempt in 1.. {
            let settings = host.settings.clone();
            let template =
                templates::get(&settings, &self.design).await.map_err(|fault| host.failure(fault))?;
            match self.start(template.folder.clone()).await? {
                Err(StartError::Refused(_)) if attempt < TEMPLATE_ATTEMPTS => {
                    offload(move || template.discard(&settings))
                        .await
                        .map_err(|error| host.failure(error))?;
                }
                started => {
                    started.map_err(|error| host.failure(error))?;
                    break;
                }
            }
        }
        guest.connect().await?;
        guest.wake().await?;
        let agent = context.agent();
        agent.ask::<Done>(self.design.assembly(&context.about.spec, self.window()?)).await?;
        let setup = agent.ask::<Done>(context.setup(host.settings.orphan_timeout_s));
        future::try_zip(setup, context.network.start(policy)).await.map(|_| Vec::new())
    }

    /// The commands that were running in the original run on here.
    async fn launch_fork(&self, snapshot: &Snapshot, policy: Policy) -> Result<Vec<Exec>> {
        let guest = &self.guest;
        self.start(snapshot.folder.clone()).await?.map_err(|error| guest.host.failure(error))?;
        guest.connect().await?;
        let inherited = guest.context.forget_steps(|step| snapshot.running.contains(&step)).await?;
        // It must not go on under the original's address.
        guest.tell(SetAddresses::default()).await?;
        guest.context.network.start(policy).await?;
        if !snapshot.is_checkpoint {
            guest.wake().await?;
        }
        Ok(inherited)
    }

    async fn start(&self, snapshot: PathBuf) -> Result<Result<(), StartError>> {
        let (design, layers) = (self.design.clone(), self.window()?.files);
        self.guest
            .on_thread(|resources| vm::start(resources, design, Origin::Restore { snapshot }, layers))
            .await
    }

    async fn save_now(&self) -> Result<Freed> {
        let save =
            async { self.guest.on_thread(vm::save).await?.map_err(|error| self.guest.host.failure(error)) };
        self.guest.save_with(save).await
    }

    async fn restore(&self) -> Result<()> {
        let guest @ Guest { host, context, .. } = &self.guest;
        let restore = async {
            let (design, layers) = (self.design.clone(), self.window()?.files);
            guest.on_thread(|resources| vm::restore(resources, design, layers)).await?.map_err(|error| {
                match error {
                    StartError::Refused(error) => context.lose(error.to_string()),
                    StartError::Failed(error) => host.failure(error),
                }
            })
        };
        // A tap lasts no longer than a monitor, and the router keeps the link meanwhile.
        if guest.restore_with(restore).await?
            && let Some(slot) = context.network.slot()
            && let Err(fault) = self.attach_tap(slot).await
        {
            context.network.note_break(fault);
        }
        Ok(())
    }

    async fn attach_tap(&self, slot: Slot) -> Result<()> {
        let guest = &self.guest;
        let tap = guest.context.network.make_tap().await?;
        let attached = guest.on_thread(move |resources| vm::attach_tap(resources, tap.as_fd())).await?;
        attached.map_err(|error| guest.host.failure(error))?;
        guest.tell(SetAddresses { addresses: vec![slot.v4().to_string(), slot.v6().to_string()] }).await
    }

    fn window(&self) -> Result<Window> {
        let context = &self.guest.context;
        Window::new(&context.about.image.layers, context.layers().expect("they are held before it starts"))
    }

    async fn in_order<T>(&self, work: impl Future<Output = T>) -> T {
        let _order = self.orders.lock().await;
        work.await
    }
}

#[async_trait(?Send)]
impl Instance for MicroVm {
    async fn launch(&self, policy: Policy, _: &Progress) -> Result<Vec<Exec>> {
        let (guest @ Guest { host, context, .. }, origin) = (&self.guest, self.origin.take());
        let (design, limits) =
            (self.design.clone(), self.design.host_limits(&host.settings, Some(&context.about.spec)));
        let launch = async {
            let created = guest.on_thread(move |resources| vm::create(resources, &design, limits)).await?;
            created.map_err(|error| host.failure(error))?;
            match origin {
                Some(snapshot) => self.launch_fork(&snapshot, policy).await,
                None => self.launch_from_template(policy).await,
            }
        };
        context.unless_ended(launch).await
    }

    async fn carry(&self) -> String {
        self.guest.cause_of_loss(self.guest.carry_agent().await).await
    }

    async fn rejoin(&self, may_stay_saved: bool) -> Result<Rejoined> {
        match self.in_order(self.guest.reach_agent(may_stay_saved, || self.restore())).await? {
            true => self.guest.context.held_steps().await.map(Rejoined::Holding),
            false => Ok(Rejoined::Saved),
        }
    }

    async fn settle(&self, is_paused: bool) -> Result<bool> {
        self.in_order(self.guest.settle_with(is_paused, self.save_now())).await
    }

    async fn freeze(&self) -> Result<()> {
        self.in_order(self.guest.suspend()).await
    }

    async fn thaw(&self) -> Result<()> {
        self.in_order(self.guest.wake()).await
    }

    async fn reclaim(&self, interruption: Interruption) -> Result<Freed> {
        process_tree::reclaim(&self.guest.host, &self.guest.context, interruption).await
    }

    async fn save(&self) -> Option<Result<Freed>> {
        Some(self.in_order(self.save_now()).await)
    }

    async fn load(&self) -> Result<()> {
        process_tree::prefetch(&self.guest.host, &self.guest.context).await;
        self.in_order(self.restore()).await
    }

    async fn remove(&self) -> Result<()> {
        self.guest.on_thread(Resources::remove).await?.map_err(Fault::internal)
    }

    /// The guest's commands stand still meanwhile.
    async fn pack(&self, job: Job, _exclusive: Exclusive) -> Result<Image> {
        let Guest { host, context, .. } = &self.guest;
        let (paths, workdir) =
            (job.paths.clone().map(|(paths, _)| paths), context.about.image.config.workdir.clone());
        let (request, store) =
            (ReadChanges { paths, workdir, max_bytes: job.max_bytes }, host.images.store().clone());
        let read = async {
            with_stream(&context.stillness, context.agent().call(request).await?, move |tar| {
                job.publish(&store, tar)
            })
            .await
        };
        self.in_order(read).await
    }

    async fn changes(&self) -> Result<ChangedFiles> {
        let call = self.guest.context.agent().call(ListChanges::default()).await?;
        let changes: ChangedFiles = call.expect().await?;
        within("the number of changed files", changes.files.len(), 0..=MAX_CHANGED_FILES)?;
        let path_bytes = changes.files.iter().map(|file| file.path.len()).sum();
        within("the size of changed paths", path_bytes, 0..=MAX_CHANGED_PATH_BYTES).map(|_| changes)
    }

    fn has_files_in_guest(&self) -> bool {
        true
    }

    async fn snapshot(&self, _exclusive: Exclusive, _: Cancellation) -> Result<Template> {
        let Guest { host, context, .. } = &self.guest;
        let origin = Some(self.in_order(context.stillness.during(Snapshot::take(&self.guest))).await?.into());
        Ok(template(
            host.clone(),
            context.about.image.clone(),
            context.layers.get().cloned(),
            self.design.clone(),
            origin,
        ))
    }

    async fn save_state(&self, to: &Folder) -> Result<bool> {
        self.in_order(origin::save(&self.guest, to.state(), Some(self.design.clone()))).await.map(|()| true)
    }

    fn is_saved(&self) -> bool {
        self.guest.is_saved.get()
    }

    async fn sample(&self) -> Result<Sample> {
        crate::backend::vm::sample(&self.guest.host, &self.guest.context).await
    }
}

#[async_trait(?Send)]
impl Port for MicroVm {
    async fn namespace(&self) -> Result<Option<OwnedFd>> {
        Ok(None)
    }

    /// One that is saved gets its tap when it is restored.
    async fn plug_in(&self, slot: Slot) -> Result<()> {
        self.in_order(async { if self.is_saved() { Ok(()) } else { self.attach_tap(slot).await } }).await
    }
}
