//! Containers: the launcher makes one, and its agent is its first process.

mod checkpoint;
mod instance;

use std::os::unix::net::UnixStream;
use std::rc::Rc;

use async_trait::async_trait;
use dsec_proto::{Result, message};
use dsec_sched::spec::SandboxSpec;
use rustix::process::Pid;

use self::checkpoint::Origin;
use self::instance::{Sandbox, template};
use super::context::Context;
use super::interface::{Backend, Found, Instance, Kind, Progress, Saved, Template};
use super::process_tree::hold_image;
use crate::host::Host;
use crate::images::Requester;
use crate::launcher::{AgentUser, Container};

pub const KIND: Kind = Kind {
    id: message::Backend::Container,
    is_available: |_| true,
    find: |settings, sandbox| {
        let (socket, agent) = settings.containers.connect_agent(&sandbox.name)?;
        Ok(Box::new(Survivor { socket, agent: agent.pid, user: AgentUser::keep(agent.uid.as_raw()) }))
    },
    start: |host| Rc::new(Containers(host)),
};

#[derive(Debug)]
struct Containers(Rc<Host>);

#[async_trait(?Send)]
impl Backend for Containers {
    async fn prepare(
        &self,
        requester: Requester<'_>,
        spec: &SandboxSpec,
        progress: &Progress,
    ) -> Result<Template> {
        self.0.gpus.check_count(spec.gpus)?;
        let (image, layers) = hold_image(&self.0, requester, spec, progress).await?;
        Ok(template(self.0.clone(), image, layers.into(), None))
    }

    async fn recall(&self, saved: Saved) -> Result<Template> {
        let (image, layers) = (saved.image.clone(), saved.layers.clone());
        Ok(template(self.0.clone(), image, layers, Some(Origin::check(saved).await?.into())))
    }
}

#[derive(Debug)]
struct Survivor {
    socket: UnixStream,
    agent: Pid,
    user: AgentUser,
}

impl Found for Survivor {
    fn agent(&self) -> Option<Pid> {
        Some(self.agent)
    }

    fn adopt(self: Box<Self>, host: Rc<Host>, context: Rc<Context>) -> Result<Rc<dyn Instance>> {
        Ok(Rc::new(Sandbox::adopted(host, context, self.socket, Container::adopted(self.agent, self.user))))
    }
}
