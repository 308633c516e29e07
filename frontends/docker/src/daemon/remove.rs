//! Removing a container.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::timeout;

use super::Daemon;
use super::container::{Container, Status};
use super::supervise::KILLED;
use crate::failure::{Failure, Result};
use crate::time::now_unix_s;

/// How long a removal waits for a client that is attached, and slow.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

impl Daemon {
    pub async fn remove(&self, container: &Container, is_forced: bool, with_volumes: bool) -> Result<()> {
        let status = container.status();
        if status.is_running() && !is_forced {
            let (name, status) = (container.name(), status.name());
            return Err(Failure::conflict(format!(
                "cannot remove container \"/{name}\": container is {status}: stop the container before removing or force remove"
            )));
        }
        // A stop may hold the turn for as long as the process ignores its signal.
        if status.has_process()
            && (container.turn.try_lock().is_err() || container.readers.receiver_count() > 0)
        {
            let _ = self.kill(container, "KILL").await;
        }
        let _turn = container.turn.lock().await;
        self.destroy(container, with_volumes).await
    }

    pub(super) async fn destroy(&self, container: &Container, with_volumes: bool) -> Result<()> {
        let before = container.state.borrow().clone();
        if before.status == Status::Removed {
            return Ok(());
        }
        // Ahead of the stop, so that no call that it cuts short takes that for a fault.
        container.state.send_modify(|state| state.is_being_removed = true);
        if container.readers.receiver_count() > 0 {
            let _ = timeout(DRAIN_TIMEOUT, container.readers.closed()).await;
        }
        container.station.leave_all().await;
        if let Err(error) = container.sandbox.stop().await {
            container.state.send_modify(|state| state.is_being_removed = false);
            return Err(error.into());
        }
        if container.status().has_process() {
            self.note_end(container, before.job, Ok((KILLED, false)), now_unix_s()).await;
        }
        container.shares.take();
        container.station.set_leases(Vec::new());
        self.containers.borrow_mut().remove(&container.id);
        self.names.borrow_mut().remove(&container.name());
        let mounts = container.record().mounts.clone();
        for name in mounts.iter().filter_map(|mount| mount.volume()).filter(|_| with_volumes) {
            if self.volumes.find(name).is_ok_and(|volume| volume.is_anonymous())
                && self.users_of_volume(name).is_empty()
            {
                let _ = self.volumes.remove(name).await;
            }
        }
        container.state.send_modify(|state| state.status = Status::Removed);
        self.tell(container, "destroy", &[]);
        Ok(())
    }

    pub fn users_of_volume(&self, name: &str) -> Vec<String> {
        let uses = |container: &Rc<Container>| {
            container.record().mounts.iter().any(|mount| mount.volume() == Some(name))
        };
        self.containers().into_iter().filter(uses).map(|container| container.id.clone()).collect()
    }
}
