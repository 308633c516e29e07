//! A sandbox that is a container.

use std::cell::{Cell, RefCell};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::rc::Rc;

use async_trait::async_trait;
use dsec_container::apparmor::{self, Rule};
use dsec_container::checkpoint::helper::{Direction, Target};
use dsec_container::checkpoint::{Folder, SESSIONS};
use dsec_container::gpu::LinkLayer;
use dsec_container::launcher::{Extras, InitOptions, Role, Spec};
use dsec_container::snapshot::Snapshot;
use dsec_image::Image;
use dsec_linux::core_scheduling::{self, Support};
use dsec_network::addresses::Slot;
use dsec_network::gate;
use dsec_network::private::{self, Interface};
use dsec_proto::guest::{DumpReady, Link, PrepareDump, SetClock, Setup};
use dsec_proto::message::{ChangedFiles, Done, Exec, ProtectedPath, Protection, SystemOptions};
use dsec_proto::mux::Mux;
use dsec_proto::{Fault, Result, SandboxId, socket};
use dsec_sched::sandbox::{Freed, Rejoined};
use dsec_sched::stall::Sample;
use futures_lite::future;
use rustix::process::Pid;
use tokio::sync::SetOnce;

use super::checkpoint::{self, Origin};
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

/// The kernel does not tell which file a process watches, so CRIU looks for it below the workdir and these.
const WATCHED: [&str; 8] = ["/tmp", "/home", "/root", "/srv", "/opt", "/run", "/var", "/etc"];

#[derive(Debug)]
pub struct Sandbox {
    host: Rc<Host>,
    context: Rc<Context>,
    container: Container,
    socket: SetOnce<Watched<UnixStream>>,
    /// Set once the launcher has said that it runs.
    runs: SetOnce<()>,
    /// Its checkpoint, until its launch.
    origin: RefCell<Option<Rc<Origin>>>,
    /// Its packets are being dropped, until it is thawed.
    is_gated: Cell<bool>,
}

pub fn template(host: Rc<Host>, image: Image, layers: Rc<Held>, origin: Option<Rc<Origin>>) -> Template {
    let instantiate = move |context| {
        let ((container, socket, runs, is_gated), origin) = (Default::default(), origin.clone().into());
        Ok(Rc::new(Sandbox { host: host.clone(), context, container, socket, runs, origin, is_gated }) as _)
    };
    Template { image, layers: Some(layers), is_emulated: false, instantiate: Box::new(instantiate) }
}

impl Sandbox {
    pub fn adopted(host: Rc<Host>, context: Rc<Context>, socket: UnixStream, container: Container) -> Self {
        let (socket, runs) = (SetOnce::new_with(Some(Watched::new(socket))), SetOnce::new_with(Some(())));
        Self { host, context, container, socket, runs, origin: RefCell::default(), is_gated: Cell::default() }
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

    /// Gives the steps that run on from its checkpoint.
    async fn start(&self, policy: Policy, membership: Membership) -> Result<Vec<Exec>> {
        match self.origin.take() {
            Some(origin) => Box::pin(self.restore(&origin, policy, membership)).await,
            None => self
                .start_agent(&self.context.agent(), &self.socket, policy, membership, None)
                .await
                .map(|_| Vec::new()),
        }
    }

    /// Launches the container, and sets its agent up over `link`, which is carried on `socket`. Gives its AppArmor
    /// profile.
    async fn start_agent(
        &self,
        link: &Link,
        socket: &SetOnce<Watched<UnixStream>>,
        policy: Policy,
        Membership { containers, interfaces, address, names }: Membership,
        origin: Option<&Origin>,
    ) -> Result<Option<String>> {
        let (context, mut spec) = (&self.context, self.spec(containers.len() > 1));
        spec.extras.has_volume = origin.is_some_and(|origin| origin.saved.local.is_some());
        let holders = self.holders()?;
        let _links = Box::pin(self.add_gpus(&mut spec)).await?;
        let others = if holders.is_empty() { &containers } else { &holders };
        let (ours, launch) =
            self.host.launcher.launch(&self.container, spec, others, context.ended()).await?;
        let _ = socket.set(ours);
        // The agent finds this waiting. Both run to their ends, since a removal must find all that they make.
        let send_setup = async {
            let (profile, remains) = (self.load_profile().await?, origin.map(|it| it.remains.clone().into()));
            let setup = Setup { profile: profile.clone(), address, names, remains, ..self.setup() };
            link.call(setup).await.map(|call| (call, profile))
        };
        let (agent, setup) = future::zip(launch, send_setup).await;
        let (agent, (setup, profile)) = (agent?, setup?);
        let _ = self.runs.set(());
        if self.has_own_cookie() {
            core_scheduling::give_own_cookie(agent).map_err(unavailable)?;
        }
        let connect = async {
            Box::pin(self.wire_group(containers.into_iter().next(), interfaces)).await?;
            context.network.start(policy).await
        };
        context.unless_ended(future::try_zip(setup.expect::<Done>(), connect)).await.map(|_| profile)
    }

    async fn restore(&self, origin: &Origin, policy: Policy, membership: Membership) -> Result<Vec<Exec>> {
        let (context, Spec { limits, disk_bytes, cores, .. }) = (&self.context, self.spec(false));
        if let Some(folder) = origin.saved.local.clone() {
            self.container.expect_remains();
            self.host
                .briefly(self.name(), move |all, name| all.restore_volume(name, &folder, disk_bytes))
                .await?;
        }
        let mut ready = DumpReady { remains: origin.remains.clone().into(), descriptor: None };
        let target = |profile| {
            Direction::Restore(Target {
                agent_user: self.container.user().expect("it has been launched"),
                limits,
                cores,
                has_own_cookie: self.has_own_cookie(),
                profile,
            })
        };
        if !origin.saved.has_processes {
            self.start_agent(&context.agent(), &self.socket, policy, membership, Some(origin)).await?;
            return self.run_helper(origin.state(), &ready, target(None)).await.map(|_| Vec::new());
        }

        let (scaffold, socket) = (Link::new(Mux::caller(None)?), SetOnce::new());
        let with_sessions = origin.remains.memory_folders.iter().any(|folder| folder == SESSIONS);
        let set_up = async {
            let profile = self.start_agent(&scaffold, &socket, policy, membership, Some(origin)).await?;
            let prepared = scaffold.ask::<DumpReady>(PrepareDump { is_scaffold: true, with_sessions });
            Ok((profile, context.unless_ended(prepared).await?.descriptor))
        };
        let carry = async {
            scaffold.close(socket::drive(&scaffold, socket.wait().await, |_, _| ()).await);
            future::pending::<Result<_>>().await
        };
        let profile;
        (profile, ready.descriptor) = future::or(set_up, carry).await?;
        if origin.was_connected {
            self.set_gated(true).await?;
        }
        let restored = self.run_helper(origin.state(), &ready, target(profile.clone())).await?;
        let restored = restored.ok_or_else(|| Fault::internal("no agent was restored"))?;
        self.container.replace_agent(restored).await?;

        let (socket, _) = self.host.settings.containers.connect_agent(self.name()).map_err(unavailable)?;
        let _ = self.socket.set(Watched::new(socket));
        let setup = Setup { profile, remains: Some(Box::default()), ..self.setup() };
        context.answered(context.agent().ask::<Done>(setup)).await?;
        context.forget_steps(|step| origin.saved.running.contains(&step)).await
    }

    async fn run_helper(
        &self,
        state: (PathBuf, bool),
        ready: &DumpReady,
        direction: Direction,
    ) -> Result<Option<Pid>> {
        let agent = self.container.agent().ok_or_else(|| unavailable("the sandbox has no agent"))?;
        checkpoint::run_helper((&self.host, &self.context), (agent, self.process()?), state, ready, direction)
            .await
    }

    async fn set_gated(&self, is_gated: bool) -> Result<()> {
        let process = self.process()?;
        self.is_gated.set(is_gated);
        offload(move || gate::set_closed(process.as_fd(), is_gated)).await.map_err(unavailable)
    }

    /// CRIU would have no right to set up a connection in another container's network.
    fn shares_network(&self) -> bool {
        let spec = &self.context.about.spec;
        let group = spec.group.and_then(|id| Some(self.context.state.index().history(id)?.created().info));
        let mut services = group.iter().flat_map(|group| group.services());
        services.any(|service| Some(&service.name) == spec.service.as_ref() && service.network_of.is_some())
    }

    fn setup(&self) -> Setup {
        let mut setup = self.context.setup(self.host.settings.orphan_timeout_s);
        if let Some(gpus) = self.gpus() {
            setup.env.extend(self.host.gpus.env(&setup.env, &gpus));
        }
        setup
    }

    fn gpus(&self) -> Option<Vec<usize>> {
        self.context.about.permit.gpus.as_ref().map(|ids| self.host.gpus.numbers_of(ids))
    }

    /// What it gives must last until the launch is over.
    async fn add_gpus(&self, spec: &mut Spec) -> Result<Option<LinkLayer>> {
        let (Some(numbers), Host { gpus, settings, .. }) = (self.gpus(), &*self.host) else {
            return Ok(None);
        };
        let links =
            self.context.unless_ended(gpus.link_layer(&settings.containers, &spec.id, &spec.layers)).await?;
        spec.layers.push(links.name.clone());
        spec.extras.gpu_driver = Some(gpus.found.driver.files());
        spec.extras.gpu_devices = gpus.device_files(&numbers).await?;
        Ok(Some(links))
    }

    fn has_own_cookie(&self) -> bool {
        self.context.about.spec.latency_sensitive && core_scheduling::support() == Support::Present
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
        self.start(policy, Membership::default()).await
    }

    async fn launch_service(&self, policy: Policy, membership: Membership) -> Result<Vec<Exec>> {
        self.start(policy, membership).await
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
        self.set_gated(false).await?;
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
        if self.is_gated.get() {
            self.set_gated(false).await?;
        }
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

    async fn changes(&self) -> Result<ChangedFiles> {
        let (settings, about) = (self.host.settings.clone(), &self.context.about);
        if settings.containers.is_unchanged(&about.name) {
            return Ok(ChangedFiles::default());
        }
        let layers: Vec<_> = about.image.layers.iter().map(|layer| layer.digest.to_string()).collect();
        // The thread has the permit, so that those which wait for a store do not pile up.
        let permit = self.host.threads.listings.clone().acquire_owned().await.map_err(Fault::internal)?;
        let name = about.name.clone();
        on_own_thread(move || {
            let (listed, _permit) = (settings.containers.list_changes(&name, &layers), permit);
            listed.map_err(|error| unavailable(format_args!("cannot list the sandbox's changes: {error}")))
        })
        .await
    }

    fn kill(&self) {
        self.host.launcher.kill(&self.container);
    }

    async fn snapshot(&self, exclusive: Exclusive, cancellation: Cancellation) -> Result<Template> {
        let packed = pack::for_forks(&self.host, &self.context.about, cancellation, async |job| {
            self.pack(job, exclusive).await
        });
        let (image, layers) = packed.await?;
        Ok(template(self.host.clone(), image, layers.into(), None))
    }

    async fn save_state(&self, to: &Folder) -> Result<bool> {
        let (context, state) = (&self.context, to.state());
        let ready = context.answered(context.agent().ask::<DumpReady>(PrepareDump::default())).await;
        let ready = context.heed(ready)?;
        let (has_processes, process) = (ready.descriptor.is_some(), self.process()?);
        if has_processes
            && !offload(move || gate::connected_addresses(process.as_fd()))
                .await
                .map_err(unavailable)?
                .is_empty()
        {
            if self.shares_network() {
                return Err(checkpoint::unfit(
                    context,
                    "it shares another service's network, which has TCP connections",
                ));
            }
            self.set_gated(true).await?;
        }
        let workdir =
            context.about.image.config.workdir.iter().map(String::as_str).filter(|path| *path != "/");
        let watched = workdir.chain(WATCHED).map(str::to_owned).collect();
        self.run_helper((state.clone(), false), &ready, Direction::Dump { watched }).await?;
        let is_connected = self.is_gated.get();
        let finish = move || checkpoint::finish_state(&state, ready, is_connected);
        let finished = if has_processes { on_own_thread(finish).await } else { offload(finish).await };
        finished.map(|()| has_processes).map_err(|fault| self.host.failure(fault))
    }

    async fn save_files(&self, to: &Folder) -> Result<()> {
        let (to, limit_bytes) = (to.clone(), self.context.about.spec.disk_limit_mb << 20);
        let saved = self.host.until(self.name(), future::pending(), move |all, name, _| {
            all.save_volume(name, &to, limit_bytes)
        });
        saved.await.map_err(|fault| self.host.failure(fault))
    }

    async fn may_have_outside_connections(&self, link: Slot) -> bool {
        let Ok(process) = self.process() else { return true };
        let own = offload(move || gate::connected_addresses(process.as_fd())).await;
        !own.is_ok_and(|own| !own.contains(&link.v4().into()) && !own.contains(&link.v6().into()))
    }

    async fn check_gpus(&self) -> Result<()> {
        self.host.gpus.check(&self.host.timer, &self.gpus().unwrap_or_default()).await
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
        ..Extras::default()
    }
}
