//! Private networks that containers join and leave while they run. The kernel keeps all that there is to know of them.

use std::os::fd::AsFd;
use std::str::FromStr;

use dsec_network::private::{self, Cable, Station};
use dsec_proto::journal::Shared;
use dsec_proto::limits::{MAX_NEIGHBOURS, within};
use dsec_proto::message::{Backend, Done, Neighbour, Plug, Unplug};
use dsec_proto::{Fault, Result, SandboxId};
use dsec_sched::sandbox::{Access, Event};

use super::Sandboxes;
use crate::borrowed::Handle;
use crate::host::unavailable;
use crate::runtime::offload;

/// Of one container on one switch.
const MAX_ADDRESSES: usize = 16;

impl Sandboxes {
    pub async fn open_container(&self, id: &str) -> Result<Handle> {
        let sandbox = self.find(id)?;
        self.state.access(sandbox.id(), Access::Ready).await?;
        let about = &sandbox.context.about;
        let process = match about.spec.backend {
            Backend::Container if about.spec.group.is_none() => sandbox.instance.namespace().await?,
            _ => None,
        };
        let process = process
            .ok_or_else(|| Fault::invalid("only containers outside groups use switches and holders"))?;
        if self.state.index().history(sandbox.id()).is_some_and(|history| !history.is_shared()) {
            self.state.send(Event::Record(Shared { sandbox: about.name.clone() }.into()));
        }
        Ok(Handle { process, project: about.project.clone() })
    }

    pub async fn plug(&self, request: Plug, switch: Handle) -> Result<Done> {
        let (own, switch_id) =
            (self.open_container(&request.sandbox).await?, request.switch.parse::<SandboxId>()?);
        if own.project != switch.project {
            return Err(switch_id.unknown());
        }
        let stations = |all: &[Neighbour]| {
            within("the number of neighbours", all.len(), 0..=MAX_NEIGHBOURS)?;
            all.iter().map(|one| station(&one.addresses, &one.mac)).collect::<Result<_>>()
        };
        let cable = Cable {
            switch: switch_id.short(),
            container: request.sandbox.parse::<SandboxId>()?.short(),
            own: station(&request.addresses, &request.mac)?,
            joined: stations(&request.joined)?,
            left: stations(&request.left)?,
        };
        let plug = move || private::plug(switch.process.as_fd(), own.process.as_fd(), &cable);
        offload(plug).await.map(|()| Done {}).map_err(unavailable)
    }

    pub(super) async fn unplug(&self, request: Unplug) -> Result<Done> {
        let (own, switch) =
            (self.open_container(&request.sandbox).await?, request.switch.parse::<SandboxId>()?);
        let unplug = move || private::unplug(own.process.as_fd(), switch.short());
        offload(unplug).await.map(|()| Done {}).map_err(unavailable)
    }
}

fn station<A: FromStr>(addresses: &[String], mac: &[u8]) -> Result<Station<A>> {
    within("the number of addresses", addresses.len(), 1..=MAX_ADDRESSES)?;
    let parse =
        |text: &String| text.parse().map_err(|_| Fault::invalid(format!("'{text:.64}' is no address")));
    let mac = mac.try_into().map_err(|_| Fault::invalid("a MAC address has six bytes"))?;
    Ok(Station { addresses: addresses.iter().map(parse).collect::<Result<_>>()?, mac })
}
