//! The members of one group, as each finds the others. What holds one back or fails it does so to all.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use dsec_proto::SandboxId;
use dsec_sched::stall::Sample;
use futures_util::future::join_all;

use super::Sandbox;
use crate::disk::Disk;
use crate::layers::Held;

#[derive(Debug)]
pub struct Members {
    all: RefCell<Vec<Weak<Sandbox>>>,
    disk: Rc<Disk>,
}

impl Members {
    pub fn new(disk: Rc<Disk>) -> Self {
        Self { all: RefCell::default(), disk }
    }

    pub fn add(&self, member: &Rc<Sandbox>) {
        self.all.borrow_mut().push(Rc::downgrade(member));
    }

    pub fn all(&self) -> Vec<Rc<Sandbox>> {
        self.all.borrow().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn infra(&self) -> Option<Rc<Sandbox>> {
        self.all().into_iter().find(|member| member.is_infra())
    }

    /// A sample of the member `own`, and one of each other service. All read and write the group's volumes.
    pub async fn sample(&self, own: SandboxId) -> (Option<Sample>, Vec<(Rc<Sandbox>, Sample)>) {
        let mut members = self.all();
        members.retain(|member| !member.is_infra() || member.id() == own);
        let samples = join_all(members.iter().map(|member| member.instance.sample())).await;
        let volumes_wait = self.infra().and_then(|infra| infra.context.layers().and_then(Held::longest_wait));
        let is_held_up = || {
            let written_bytes =
                self.all().iter().filter_map(|member| member.instance.disk_used_bytes()).sum();
            self.disk.look().is_ok_and(|space| space.is_held_up_by_others(written_bytes))
        };
        let with_volumes = |sample: Sample| Sample {
            store_wait: sample.store_wait.max(volumes_wait),
            disk_wait: sample.disk_wait.filter(|_| is_held_up()),
            ..sample
        };
        let taken = members
            .into_iter()
            .zip(samples)
            .filter_map(|(member, it)| Some((member, with_volumes(it.ok()?))));
        let (mut own, others): (Vec<_>, Vec<_>) = taken.partition(|(member, _)| member.id() == own);
        (own.pop().map(|(_, sample)| sample), others)
    }
}
