//! Taking up what an earlier daemon of the same name left on the node.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{List, Pair, SandboxInfo};
use dsec_sdk::{Client, ErrorKind};
use futures_util::{StreamExt, stream};
use tokio::task::spawn_local;
use tokio::time::sleep;
use tracing::{info, warn};

use super::container::{Container, Status};
use super::holders::Holders;
use super::images::Images;
use super::network::Station;
use super::networks::Networks;
use super::record::{self, Record};
use super::supervise::WATCH;
use super::volumes::Volumes;
use super::{Daemon, ports};
use crate::failure::{Failure, Result};

const AT_ONCE: usize = 64;

/// A node stops a sandbox that has been idle for 30 days, and Docker never does.
const KEEP_ALIVE_PERIOD: Duration = Duration::from_secs(86_400);

impl Daemon {
    pub async fn recover(client: Client, name: String) -> Result<Rc<Self>> {
        let labels = vec![Pair::new(record::DAEMON_LABEL, &name)];
        let sandboxes = client.collect(List { labels }, |info: SandboxInfo| info).await?;
        let (images, holders) = (Images(client.clone()), Rc::new(Holders::new(&client, &name)));
        let (networks, volumes) = (Networks::new(holders.clone()), Volumes::new(holders));
        let (events, execs, containers, names) = Default::default();
        let daemon =
            Rc::new(Self { name, client, images, networks, volumes, events, execs, containers, names });
        for info in &sandboxes {
            record::read(record::NETWORK, info)?
                .into_iter()
                .for_each(|network| _ = daemon.networks.add(network, info));
            record::read(record::VOLUME, info)?
                .into_iter()
                .for_each(|volume| _ = daemon.volumes.add(volume, info));
        }
        for info in sandboxes {
            record::read(record::CONTAINER, &info)?
                .into_iter()
                .for_each(|record| daemon.adopt(info.clone(), record));
        }
        let take_up = async |container: Rc<Container>| {
            if let Err(failure) = daemon.take_up(&container).await {
                warn!(container = container.name(), reason = failure.message, "cannot take a container up");
                container.state.send_modify(|state| {
                    (state.status, state.exit_code, state.error) = (Status::Dead, -1, Some(failure))
                });
            }
        };
        stream::iter(daemon.containers()).for_each_concurrent(AT_ONCE, take_up).await;
        info!(name = daemon.name, containers = daemon.containers.borrow().len(), "ready");
        spawn_local(daemon.clone().keep_alive());
        Ok(daemon)
    }

    fn adopt(&self, info: SandboxInfo, record: Record) {
        // A network may have been removed while the container was stopped.
        let endpoints = record
            .endpoints
            .iter()
            .filter_map(|(name, endpoint)| Some((self.networks.find(name).ok()?, endpoint.clone())));
        let leases = endpoints.filter_map(|(network, endpoint)| network.lease(endpoint).ok()).collect();
        let station = Station::new(&self.client, &record.id, &info.id, record.host_names(), leases);
        self.names.borrow_mut().insert(record.name.clone(), record.id.clone());
        self.containers
            .borrow_mut()
            .insert(record.id.clone(), Container::new(&self.client, info, record, station));
    }

    async fn take_up(self: &Rc<Self>, container: &Rc<Container>) -> Result<()> {
        let record = container.record().clone();
        self.serve_binds(container).await?;
        let job = match container.sandbox.job(0).follow(WATCH).await {
            Err(error) if error.kind() == ErrorKind::SessionNotFound => return Ok(()),
            stream => stream?.info().clone(),
        };
        let mut listeners = Vec::new();
        if job.ended_unix_s.is_none() {
            for binding in &record.published {
                let lost = |failure| {
                    Failure::internal(format!("its port was taken while `dsec docker` was away: {failure}"))
                };
                listeners.push(ports::listen(binding).await.map_err(lost)?);
            }
            if container.station.leases().len() < record.endpoints.len() {
                return Err(Failure::internal("one of its networks has been lost"));
            }
            container.station.join_all().await?;
        }
        self.supervise(container, &job, listeners, true);
        if job.ended_unix_s.is_some() {
            container.until(|state| state.ended_job >= job.number).await;
        }
        Ok(())
    }

    async fn keep_alive(self: Rc<Self>) {
        loop {
            sleep(KEEP_ALIVE_PERIOD).await;
            for container in self.containers() {
                let _ = container.with_files(async { Ok(container.sandbox.jobs().await?) }).await;
            }
            let switches = self.networks.all().into_iter().filter_map(|network| network.switch.clone());
            for holder in switches.chain(self.volumes.all().iter().map(|volume| volume.holder.clone())) {
                let _ = self.client.sandbox(holder).jobs().await;
            }
        }
    }
}
