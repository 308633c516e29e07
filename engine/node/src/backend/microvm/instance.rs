//! What only a microVM has: templates, a window of layers, and a monitor for each time that it is restored.

use std::path::PathBuf;
use std::sync::Arc;

use dsec_proto::Result;
use dsec_proto::message::Done;
use dsec_vmm::control::StartError;
use dsec_vmm::spec::Origin;

use super::{Guest, Kind};
use crate::microvm::{Vm, Window, templates};
use crate::runtime::offload;
use crate::sandbox::Sandbox;
use crate::shard::Shard;

/// A template may be damaged, or be pushed out by others just as it is wanted.
const TEMPLATE_ATTEMPTS: u32 = 3;

/// A sandbox that is a microVM.
#[derive(Clone, Copy, Debug)]
pub struct MicroGuest<'a> {
    pub(super) guest: Guest<'a>,
    pub(super) vm: &'a Arc<Vm>,
}

impl<'a> MicroGuest<'a> {
    pub fn of(shard: &'a Shard, sandbox: &'a Sandbox) -> Option<Self> {
        let guest = Guest::of(shard, sandbox)?;
        let Kind::Micro(vm) = &guest.machine.kind else { return None };
        Some(Self { guest, vm })
    }

    /// From a fork's snapshot, or else from a template.
    pub(super) async fn launch(self, snapshot: Option<PathBuf>) -> Result<()> {
        let (guest @ Guest { shard, sandbox, .. }, design) = (self.guest, &self.vm.design);
        let limits = design.host_limits(&shard.settings, Some(&sandbox.description));
        self.blocking(move |vm| vm.furnish(limits)).await?.map_err(|error| guest.failure(error))?;
        if let Some(snapshot) = snapshot {
            self.start(snapshot).await?.map_err(|error| guest.failure(error))?;
            return guest.connect().await;
        }
        self.start_from_template().await?;
        guest.connect().await?;
        guest.wake().await?;
        sandbox.agent().ask::<Done>(design.assembly(&sandbox.description, self.window()?)).await.map(drop)
    }

    pub(super) async fn save(self) -> Result<()> {
        self.blocking(|vm| vm.save()).await?.map_err(|error| self.guest.failure(error))
    }

    pub(super) async fn restore(self) -> Result<()> {
        let layers = self.window()?.files;
        self.blocking(|vm| vm.restore(layers)).await?.map_err(|error| match error {
            StartError::Refused(error) => self.guest.lose(error.to_string()),
            StartError::Failed(error) => self.guest.failure(error),
        })
    }

    pub(super) async fn blocking<T: Send + 'static>(
        self,
        work: impl FnOnce(&Vm) -> T + Send + 'static,
    ) -> Result<T> {
        let vm = self.vm.clone();
        super::on_thread(self.guest.shard, move || work(&vm)).await
    }

    async fn start_from_template(self) -> Result<()> {
        let (guest, mut attempts) = (self.guest, 0);
        loop {
            let settings = guest.shard.settings.clone();
            let template = templates::get(&settings, &self.vm.design).await;
            let template = template.map_err(|fault| guest.failure(fault.message))?;
            attempts += 1;
            match self.start(template.folder.clone()).await? {
                Err(StartError::Refused(_)) if attempts < TEMPLATE_ATTEMPTS => {
                    offload(move || template.discard(&settings))
                        .await
                        .map_err(|error| guest.failure(error))?;
                }
                started => return started.map_err(|error| guest.failure(error)),
            }
        }
    }

    async fn start(self, snapshot: PathBuf) -> Result<Result<(), StartError>> {
        let layers = self.window()?.files;
        self.blocking(|vm| vm.start(Origin::Restore { snapshot }, layers)).await
    }

    fn window(self) -> Result<Window> {
        Window::new(&self.guest.sandbox.image.layers, self.guest.sandbox.layers())
    }
}
