//! A backend with no host: its sandboxes are values, and their agent is a task. It serves tests of the shard, and
//! measures what the engine itself costs.
//!
//! | Script | Does |
//! |---|---|
//! | `wait` | Runs until it is cancelled |
//! | `die` | Kills the agent |
//! | `count` | Prints how many commands the sandbox has run, its original's included |
//! | any other | Prints itself |
//!
//! The image `missing` is not found, and one of `broken` fails its launch.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use async_trait::async_trait;
use dsec_image::{Config, Image};
use dsec_proto::guest::{Body, Call, Link, Refusals};
use dsec_proto::message::{Done, Exec, Exit, Stream};
use dsec_proto::mux::Mux;
use dsec_proto::{Code, Fault, Result};
use dsec_sched::sandbox::{Freed, Rejoined};
use dsec_sched::spec::SandboxSpec;
use futures_lite::future;
use tokio::sync::{SetOnce, watch};

use super::context::Context;
use super::interface::{Backend, Cancellation, Exclusive, Instance, Interruption, Progress, Template};
use super::pack::Job;
use crate::images::Requester;
use crate::network::{Policy, Port};
use crate::runtime;

#[derive(Debug)]
pub struct StandIn;

#[derive(Debug)]
struct Sandbox {
    context: Rc<Context>,
    agent: Rc<Agent>,
}

#[derive(Debug)]
struct Agent {
    commands: Cell<u64>,
    is_frozen: watch::Sender<bool>,
    died: SetOnce<()>,
}

#[async_trait(?Send)]
impl Backend for StandIn {
    async fn prepare(&self, _: Requester<'_>, spec: &SandboxSpec, _: &Progress) -> Result<Template> {
        match spec.image.as_str() {
            "missing" => Err(Fault::new(Code::ImageNotFound, "no image 'missing'")),
            name => Ok(template(
                Image {
                    name: name.into(),
                    layers: Vec::new(),
                    config: Config::default(),
                    created_unix_s: 0,
                    is_packed: false,
                    ttl_ms: None,
                },
                0,
            )),
        }
    }
}

fn template(image: Image, commands: u64) -> Template {
    let instantiate = move |context| {
        let agent =
            Agent { commands: commands.into(), is_frozen: watch::Sender::new(false), died: SetOnce::new() };
        Ok(Rc::new(Sandbox { context, agent: agent.into() }) as _)
    };
    Template { image, layers: None, is_emulated: false, instantiate: Box::new(instantiate) }
}

impl Agent {
    async fn answer(self: Rc<Self>, call: Call, request: Body) {
        let outcome = match request {
            Body::Exec(exec) => call.unless_failed(self.run(&call, *exec)).await.map(Body::from),
            Body::TakeRefusals(_) => Ok(Refusals::default().into()),
            Body::Setup(_) | Body::Forget(_) => Ok(Done {}.into()),
            other => Err(other.unexpected()),
        };
        call.finish(outcome);
    }

    async fn run(&self, call: &Call, exec: Exec) -> Result<Exit> {
        self.is_frozen
            .subscribe()
            .wait_for(|is_frozen| !is_frozen)
            .await
            .map(drop)
            .map_err(Fault::internal)?;
        self.commands.update(|count| count + 1);
        let output = match exec.script.unwrap_or_default().as_str() {
            "wait" => future::pending().await,
            "die" => {
                let _ = self.died.set(());
                future::pending().await
            }
            "count" => self.commands.get().to_string(),
            script => script.to_owned(),
        };
        call.send_bytes(Stream::Stdout, output.as_bytes()).await.map(|()| Exit::default())
    }
}

#[async_trait(?Send)]
impl Instance for Sandbox {
    async fn launch(&self, _: Policy, _: &Progress) -> Result<Vec<Exec>> {
        if self.context.about.image.name == "broken" {
            return Err(Fault::new(Code::Unavailable, "the sandbox did not start"));
        }
        self.context.agent().ask::<Done>(self.context.setup(0.0)).await.map(|_| Vec::new())
    }

    async fn carry(&self) -> String {
        let (engine, agent) = (self.context.agent(), Link::new(Mux::callee(None)));
        let pass = async |from: &Link, to: &Link| -> Result<()> {
            loop {
                for (call, request) in to.receive(&from.outgoing().await?)? {
                    runtime::spawn(self.agent.clone().answer(call, request));
                }
            }
        };
        // However this ends, the commands end with it.
        let _close = CloseOnDrop(&agent);
        let died = async { Ok(self.agent.died.wait().await).copied() };
        let _ = future::or(died, future::or(pass(&engine, &agent), pass(&agent, &engine))).await;
        "its agent died".into()
    }

    async fn rejoin(&self, _: bool) -> Result<Rejoined> {
        Err(Fault::internal("a stand-in ends with its engine"))
    }

    async fn settle(&self, _: bool) -> Result<bool> {
        Ok(false)
    }

    async fn freeze(&self) -> Result<()> {
        self.agent.is_frozen.send_replace(true);
        Ok(())
    }

    async fn thaw(&self) -> Result<()> {
        self.agent.is_frozen.send_replace(false);
        Ok(())
    }

    async fn reclaim(&self, _: Interruption) -> Result<Freed> {
        Ok(Freed::default())
    }

    async fn load(&self) -> Result<()> {
        Ok(())
    }

    async fn remove(&self) -> Result<()> {
        Ok(())
    }

    async fn pack(&self, _: Job, _: Exclusive) -> Result<Image> {
        Err(Fault::new(Code::Unsupported, "a stand-in has no files"))
    }

    async fn snapshot(&self, _exclusive: Exclusive, _: Cancellation) -> Result<Template> {
        Ok(template(self.context.about.image.clone(), self.agent.commands.get()))
    }
}

#[async_trait(?Send)]
impl Port for Sandbox {
    async fn namespace(&self) -> Result<Option<OwnedFd>> {
        Err(Fault::new(Code::Unsupported, "a stand-in has no network"))
    }
}

struct CloseOnDrop<'a>(&'a Link);

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        self.0.close(Fault::new(Code::Unavailable, "the sandbox has ended"));
    }
}
