//! A sandbox that is a container.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use async_trait::async_trait;
use dsec_container::apparmor::{self, Rule};
use dsec_container::launcher::{Extras, InitOptions, Role, Spec};
use dsec_container::snapshot::Snapshot;
use dsec_image::Image;
use dsec_linux::core_scheduling::{self, Support};
use dsec_network::private::{self, Interface};
use dsec_proto::guest::{SetClock, Setup};
use dsec_proto::message::{Done, Exec, ProtectedPath, Protection, SystemOptions};
use dsec_proto::{Fault, Result, SandboxId, socket};
use dsec_sched::sandbox::{Freed, Rejoined};
use dsec_sched::stall::Sample;
use futures_lite::future;
use rustix::process::Pid;
use tokio::sync::SetOnce;

use crate::backend::context::{Context, Description};
use crate::backend::interface::{
    Cancellation, Exclusive, Instance, Interruption, Membership, Progress, Template,
};
use crate::backend::pack::{self, Job};
use crate::backend::process_tree;
use crate::host::{Host, unavailable};
use crate::launcher::Container;
use crate::layers::Held;
use crate::network::{Policy, Port};
use crate::runtime::{Watched, offload, on_own_thread};

#[derive(Debug)]
pub struct Sandbox {
    host: Rc<Host>,
    context: Rc<Context>,
    container: Container,
    socket: SetOnce<Watched<UnixStream>>,
    /// Set once the launcher has said that it runs.
    runs: SetOnce<()>,
}

pub fn template(host: Rc<Host>, (image, layers): (Image, Held)) -> Template {
    let instantiate = move |context| {
        let (container, socket, runs) = (Container::default(), SetOnce::new(), SetOnce::new());
        Ok(Rc::new(Sandbox { host: host.clone(), context, container, socket, runs }) as _)
    };
    Template { image, layers: Some(layers.into()), is_emulated: false, instantiate: Box::new(instantiate) }
}

impl Sandbox {
    pub fn adopted(host: Rc<Host>, context: Rc<Context>, socket: UnixStream, agent: Pid) -> Self {
        let container = Container::adopted(agent, context.about.permit.number);
        let (socket, runs) = (SetOnce::new_with(Some(Watched::new(socket))), SetOnce::new_with(Some(())));
        Self { host, context, container, socket, runs }
    }

    fn name(&self) -> &str {
        &self.context.about.name
    }

    fn spec(&self, shares_network: bool) -> Spec {
        let (settings, Description { name, spec, permit, image, .. }) =
            (&self.host.settings, &self.context.about);
        Spec {
            id: name.clone(),
            role: Role::Sandbox,
            permit: permit.number,
            layers: image.layers.iter().map(|layer| layer.digest.to_string()).collect(),
            limits: dsec_container::Limits {
                memory_bytes: spec.memory_limit_mb << 20,
                cpu_millis: settings.cpu_quota(spec.cpu_millis()),
                pids: spec.pids_limit,
                is_best_effort: !spec.latency_sensitive,
            },
            disk_bytes: spec.disk_limit_mb << 20,
            cores: settings.cores_of(permit),
            worker: spec.worker,
            extras: spec.system.as_deref().map(|system| extras(system, shares_network)).unwrap_or_default(),
        }
    }

    async fn start(&self, policy: Policy, membership: Option<Membership>) -> Result<()> {
        let Membership { containers, interfaces, address, names } = membership.unwrap_or_default();
        let (context, spec) = (&self.context, self.spec(containers.len() > 1));
        let holders = self.holders()?;
        let others = if holders.is_empty() { &containers } else { &holders };
        let (socket, launch) =
            self.host.launcher.launch(&self.container, &spec, others, context.ended()).await?;
        let _ = self.socket.set(socket);
        // The agent finds this waiting. Both run to their ends, since a removal must find all that they make.
        let send_setup = async {
            let setup = context.setup(self.host.settings.orphan_timeout_s);
            context.agent().call(Setup { profile: self.load_profile().await?, address, names, ..setup }).await
        };
        let (agent, setup) = future::zip(launch, send_setup).await;
        let (agent, setup) = (agent?, setup?);
        let _ = self.runs.set(());
        if context.about.spec.latency_sensitive && core_scheduling::support() == Support::Present {
            core_scheduling::give_own_cookie(agent).map_err(unavailable)?;
        }
        let connect = async {
            Box::pin(self.wire_group(containers.into_iter().next(), interfaces)).await?;
            context.network.start(policy).await
        };
        context.unless_ended(future::try_zip(setup.expect::<Done>(), connect)).await.map(drop)
    }

    fn holders(&self) -> Result<Vec<OwnedFd>> {
        let about = &self.context.about;
        let open = |id: &str| match self.host.holders.find(id) {
            Some(holder) if holder.project == about.project => {
                holder.process.try_clone().map_err(unavailable)
            }
            Some(_) => Err(id.parse::<SandboxId>()?.unknown()),
            None => Err(unavailable("the call that asked for its volumes has ended")),
        };
        about.spec.system.iter().flat_map(|system| system.holders()).map(open).collect()
    }

    /// An infra container gets its group's networks, and a service its places on them.
    async fn wire_group(&self, infra: Option<OwnedFd>, interfaces: Vec<Interface>) -> Result<()> {
        let networks = self.context.about.spec.layout.as_ref().map_or(0, |group| group.networks.len());
        if networks + interfaces.len() == 0 {
            return Ok(());
        }
        let (own, networks) = (self.process()?, networks.try_into().map_err(Fault::internal)?);
        let wire = move || match infra {
            Some(infra) => private::connect(infra.as_fd(), own.as_fd(), &interfaces),
            None => private::make_bridges(own.as_fd(), networks),
        };
        offload(wire).await.map_err(unavailable)
    }

    fn process(&self) -> Result<OwnedFd> {
        self.host
            .launcher
            .open(&self.container)
            .ok_or_else(|| unavailable("cannot find the sandbox's network"))
    }

    /// Gives the name of the AppArmor profile of its commands, if they have one. It is removed with the container.
    async fn load_profile(&self) -> Result<Option<String>> {
        let rule = |wanted: &ProtectedPath| Rule {
            path: wanted.path.clone(),
            is_readable: wanted.protection == Protection::ReadOnly,
        };
        let rules: Vec<_> = self.context.about.spec.protected_paths.iter().map(rule).collect();
        if rules.is_empty() || !apparmor::is_present() {
            return Ok(None);
        }
        let (settings, name) = (self.host.settings.clone(), self.name().to_owned());
        let loaded = offload(move || settings.containers.load_profile(&name, &rules)).await;
        loaded.map_err(|error| unavailable(format_args!("protected_paths: {error}")))
    }

    async fn set_clock(&self, stopped: bool) -> Result<()> {
        self.context.answered(self.context.agent().ask::<Done>(SetClock { stopped })).await.map(drop)
    }
}

#[async_trait(?Send)]
impl Instance for Sandbox {
    async fn launch(&self, policy: Policy, _: &Progress) -> Result<Vec<Exec>> {
        self.start(policy, None).await.map(|()| Vec::new())
    }

    async fn launch_service(&self, policy: Policy, membership: Membership) -> Result<()> {
        self.start(policy, Some(membership)).await
    }

    async fn carry(&self) -> String {
        let fault = socket::drive(&self.context.agent(), self.socket.wait().await, |_, _| ()).await;
        // A launch that fails says more than the broken socket.
        self.runs.wait().await;
        format!("its agent failed ({fault:.256})")
    }

    async fn rejoin(&self, _: bool) -> Result<Rejoined> {
        self.context.held_steps().await.map(Rejoined::Holding)
    }

    async fn settle(&self, is_paused: bool) -> Result<bool> {
        if is_paused {
            self.set_clock(true).await?;
        }
        let is_in_swap = self.host.briefly(self.name(), move |all, name| all.settle(name, is_paused)).await?;
        if !is_paused {
            self.set_clock(false).await?;
        }
        Ok(is_in_swap)
    }

    async fn freeze(&self) -> Result<()> {
        self.set_clock(true).await?;
        self.host.briefly(self.name(), |all, name| all.freeze(name)).await
    }

    async fn thaw(&self) -> Result<()> {
        self.host.briefly(self.name(), |all, name| all.thaw(name)).await?;
        self.set_clock(false).await
    }

    async fn reclaim(&self, interruption: Interruption) -> Result<Freed> {
        process_tree::reclaim(&self.host, &self.context, interruption).await
    }

    async fn load(&self) -> Result<()> {
        process_tree::prefetch(&self.host, &self.context).await;
        Ok(())
    }

    async fn remove(&self) -> Result<()> {
        self.host.launcher.remove(&self.container, self.name().to_owned()).await
    }

    /// Once there is a snapshot it no longer needs the sandbox, and a stop does not disturb it.
    async fn pack(&self, job: Job, exclusive: Exclusive) -> Result<Image> {
        let (settings, name) = (self.host.settings.clone(), self.name().to_owned());
        let take = on_own_thread(move || Ok(Snapshot::take(&settings.containers, &name)));
        let snapshot = self.context.stillness.during(take).await?;
        let failure = |error| self.context.end_reason().cloned().unwrap_or_else(|| self.host.failure(error));
        let snapshot = snapshot.map_err(failure)?;
        self.context.check_untainted().await?;
        drop(exclusive);
        let store = self.host.images.store().clone();
        on_own_thread(move || match job.paths.clone() {
            Some((_, selection)) => {
                let digests: Vec<_> = job.layers.iter().map(|layer| layer.digest.to_string()).collect();
                let tar = snapshot.view(&digests, selection, job.max_bytes).map_err(Fault::of_pack)?;
                job.publish(&store, Some(tar))
            }
            None => {
                let tar = snapshot.changes(job.max_bytes).map_err(Fault::of_pack)?;
                job.publish(&store, tar)
            }
        })
        .await
    }

    async fn snapshot(&self, exclusive: Exclusive, cancellation: Cancellation) -> Result<Template> {
        let packed = pack::for_forks(&self.host, &self.context.about, cancellation, async |job| {
            self.pack(job, exclusive).await
        });
        Ok(template(self.host.clone(), packed.await?))
    }

    fn listen_for_worker(&self) -> Result<OwnedFd> {
        self.host.settings.containers.listen_for_worker(self.name()).map_err(unavailable)
    }

    async fn sample(&self) -> Result<Sample> {
        let sample = process_tree::sample(&self.host, &self.context).await?;
        let is_waiting =
            process_tree::awaits_disk(&self.host, &sample, async { self.disk_used_bytes() }).await;
        Ok(Sample { disk_wait: is_waiting.then_some(sample.cpu_used), ..sample })
    }

    fn agent(&self) -> Option<Pid> {
        self.container.agent()
    }

    fn disk_used_bytes(&self) -> Option<u64> {
        self.host.settings.containers.disk_used_bytes(self.name()).ok()
    }
}

#[async_trait(?Send)]
impl Port for Sandbox {
    async fn namespace(&self) -> Result<Option<OwnedFd>> {
        self.process().map(Some)
    }
}

fn extras(system: &SystemOptions, shares_network: bool) -> Extras {
    // A new network takes this over from the host, and no service may carry another's packets unasked.
    let no_forwarding = (!shares_network).then(|| ("net/ipv4/ip_forward".into(), "0".into()));
    let sysctls =
        system.sysctls.iter().flatten().map(|pair| (pair.name.replace('.', "/"), pair.value.clone()));
    let sysctls = no_forwarding.into_iter().chain(sysctls).collect();
    Extras {
        init: InitOptions { allows_namespaces: system.allow_namespaces, shares_network, sysctls },
        shm_bytes: system.shm_size_bytes,
        resource_limits: system
            .ulimits
            .iter()
            .flatten()
            .map(|limit| (limit.name.clone(), limit.hard))
            .collect(),
        volumes: system.mounts.iter().flatten().filter_map(|mount| mount.source.clone()).collect(),
        has_holders: system.holders().next().is_some(),
        needs_fuse: system.shared_mounts().next().is_some(),
    }
}
