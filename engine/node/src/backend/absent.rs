//! A sandbox that an earlier engine was rolling back. Whatever was left of it has been swept away, and it is restored
//! anew.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use async_trait::async_trait;
use dsec_image::Image;
use dsec_proto::message::Exec;
use dsec_proto::{Fault, Result};
use dsec_sched::sandbox::{Freed, Rejoined};
use futures_lite::future;

use super::context::Context;
use super::interface::{Cancellation, Exclusive, Found, Instance, Interruption, Progress, Template};
use super::pack::Job;
use crate::host::{Host, unavailable};
use crate::network::{Policy, Port};

#[derive(Debug)]
pub struct Absent;

impl Found for Absent {
    fn is_on_host(&self) -> bool {
        false
    }

    fn adopt(self: Box<Self>, _: Rc<Host>, _: Rc<Context>) -> Result<Rc<dyn Instance>> {
        Ok(Rc::new(Self))
    }
}

#[async_trait(?Send)]
impl Instance for Absent {
    async fn launch(&self, _: Policy, _: &Progress) -> Result<Vec<Exec>> {
        Err(absent())
    }

    async fn carry(&self) -> String {
        future::pending().await
    }

    async fn rejoin(&self, _: bool) -> Result<Rejoined> {
        Err(absent())
    }

    async fn settle(&self, _: bool) -> Result<bool> {
        Err(absent())
    }

    async fn freeze(&self) -> Result<()> {
        Err(absent())
    }

    async fn thaw(&self) -> Result<()> {
        Err(absent())
    }

    async fn reclaim(&self, _: Interruption) -> Result<Freed> {
        Err(absent())
    }

    async fn load(&self) -> Result<()> {
        Err(absent())
    }

    async fn remove(&self) -> Result<()> {
        Ok(())
    }

    async fn pack(&self, _: Job, _: Exclusive) -> Result<Image> {
        Err(absent())
    }

    async fn snapshot(&self, _: Exclusive, _: Cancellation) -> Result<Template> {
        Err(absent())
    }

    fn is_saved(&self) -> bool {
        true
    }
}

#[async_trait(?Send)]
impl Port for Absent {
    async fn namespace(&self) -> Result<Option<OwnedFd>> {
        Err(absent())
    }
}

fn absent() -> Fault {
    unavailable("the sandbox is being rolled back")
}
