//! The other calls on sandboxes that exist.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use dsec_proto::limits::{MAX_ANNOTATION_BYTES, MAX_SECONDS, within};
use dsec_proto::message::{
    Annotate, Done, ImageInfo, PackDiff, Pair, SandboxInfo, Screenshot, Service, SetDeadline,
    SetNetworkRules, Stopped,
};
use dsec_proto::{Body, Call, Code, Fault, Result, SandboxId, guest};
use dsec_sched::group;
use dsec_sched::sandbox::{Access, Deadline, Event, Reply, Report, Request};
use futures_lite::future;
use futures_util::future::join_all;
use rustix::io::Errno;
use tracing::info;

use super::Sandboxes;
use super::verdict::Circumstances;
use crate::backend::Cancellation;
use crate::backend::pack::Job;
use crate::images;
use crate::network::Policy;

/// What a name and a value take in a record, beyond their text.
const PAIR_BYTES: usize = 32;

impl Sandboxes {
    pub(super) async fn list(&self, call: &Call, labels: &[Pair]) -> Result<Done> {
        for sandbox in self.matching(call, labels).iter().filter(|sandbox| sandbox.state_name() != "stopping")
        {
            call.send(sandbox.info()).await?;
        }
        Ok(Done {})
    }

    pub(super) async fn inspect(&self, call: &Call, id: &str) -> Result<SandboxInfo> {
        let sandbox = self.find(id)?;
        if sandbox.has_running_main() {
            let refresh = async {
                self.state.access(sandbox.id(), Access::Ready).await?;
                sandbox.refresh_main().await
            };
            Box::pin(call.unless_failed(refresh)).await?;
        }
        Ok(sandbox.info())
    }

    /// Answers once all of them are removed, those that were already on their way too. A group goes whole.
    pub(super) async fn stop(&self, ids: impl IntoIterator<Item = SandboxId>) -> Result<Stopped> {
        let ids: BTreeSet<_> = ids.into_iter().flat_map(|id| self.state.read().group_of(id)).collect();
        let with_main: Vec<_> =
            ids.iter().filter_map(|id| self.get(*id)).filter(|it| it.has_running_main()).collect();
        for sandbox in with_main.iter().flat_map(|one| one.peers().into_iter().chain([one.clone()])) {
            sandbox.is_winding_down.set(true);
        }
        join_all(with_main.iter().map(|sandbox| Box::pin(sandbox.ask_main_to_stop()))).await;
        let stop =
            |id| (self.get(id).is_none_or(|sandbox| !sandbox.is_infra()), self.state.open(Request::Stop(id)));
        let mut count = 0;
        for (is_counted, stop) in ids.into_iter().map(stop).collect::<Vec<_>>() {
            count += u32::from(matches!(stop.reply().await?, Reply::Stopped(true)) && is_counted);
        }
        Ok(Stopped { count })
    }

    pub(super) async fn stop_with_caller(&self, call: &Call, id: &str) -> Result<Done> {
        let (id, context) = self.find(id).map(|sandbox| (sandbox.id(), sandbox.context.clone()))?;
        if context.unless_ended(async { Ok(call.failed().await) }).await.is_ok() {
            self.stop([id]).await?;
        }
        Ok(Done {})
    }

    /// Those of a group hold for each of its services that has a way out.
    pub(super) async fn set_rules(&self, request: SetNetworkRules) -> Result<SandboxInfo> {
        let sandbox = self.find(&request.sandbox)?;
        let policy = Policy::requested(request.rules, &sandbox.context.about.project, &self.env.network)?;
        self.state.access(sandbox.id(), Access::Ready).await?;
        let Some(infra) = sandbox.group.as_ref().and_then(|group| group.infra()) else {
            return sandbox.context.network.set_rules(policy).await.map(|()| sandbox.info());
        };
        let (mut info, own) = (sandbox.info(), sandbox.context.about.spec.service.as_ref());
        let services = infra.context.about.spec.layout.iter().flat_map(|group| &group.services);
        let shared =
            services.clone().find(|service| Some(&service.name) == own).and_then(|it| it.network_of.as_ref());
        let is_meant = |service: &&Service| {
            shared.or(own).map_or(group::has_way_out(service), |name| *name == service.name)
        };
        for service in services.filter(is_meant) {
            let service = self.find(service.sandbox.as_deref().unwrap_or_default())?;
            service.context.network.set_rules(policy.copy(&self.env.network)?).await?;
            info = service.context.network.describe(SandboxInfo { warnings: Vec::new(), ..info });
        }
        Ok(info)
    }

    pub(super) async fn annotate(&self, request: Annotate) -> Result<SandboxInfo> {
        let bytes =
            request.annotations.iter().map(|pair| pair.name.len() + pair.value.len() + PAIR_BYTES).sum();
        within("the size of annotations in bytes", bytes, 0..=MAX_ANNOTATION_BYTES)?;
        let sandbox = self.find(&request.sandbox)?;
        self.state.access(sandbox.id(), Access::Ready).await?;
        self.state.send(Event::Record(request.into()));
        self.state.commit().await.map(|()| sandbox.info())
    }

    pub(super) async fn set_deadline(&self, request: SetDeadline) -> Result<SandboxInfo> {
        let left = request.in_s.map(|seconds| within("a deadline in seconds", seconds, 0.0..=MAX_SECONDS));
        let deadline = |seconds| Deadline { left: Duration::from_secs_f64(seconds), pauses: request.pauses };
        let (deadline, sandbox) = (left.transpose()?.map(deadline), self.find(&request.sandbox)?);
        if sandbox.group.is_some() {
            return Err(Fault::invalid("a group takes no deadline"));
        }
        self.state.access(sandbox.id(), Access::Ready).await?;
        self.state.report(sandbox.id(), Report::Deadline(deadline));
        self.state.commit().await.map(|()| sandbox.info())
    }

    /// It ends only when its threads have, so the sandbox's layers are held for as long as they are read.
    pub(super) async fn pack(&self, call: &Call, request: PackDiff) -> Result<ImageInfo> {
        let (sandbox, cancellation) = (self.find(&request.sandbox)?, Cancellation::default());
        let job = Job::new(&sandbox.context.about, request, cancellation.clone())?;
        let _busy = call.unless_failed(self.state.access(sandbox.id(), Access::Call)).await?;
        let thread = async { self.packs.acquire().await.map_err(Fault::internal) };
        let _thread = call.unless_failed(sandbox.context.unless_ended(thread)).await?;
        let exclusive = call.unless_failed(self.state.access(sandbox.id(), Access::Snapshot)).await?;
        let watch = async {
            call.failed().await;
            let _ = cancellation.set(());
            future::pending().await
        };
        let image = future::or(watch, sandbox.instance.pack(job, Box::new(exclusive))).await?;
        info!(sandbox = %sandbox.id(), image = image.name, "packed");
        images::expect_expiry(&image);
        Ok(images::describe_image(&image))
    }

    /// Passes a call that is no command on to the agent, or to a full VM's monitor. The sandbox is not idle meanwhile.
    pub(super) async fn forward(self: &Rc<Self>, call: &Call, request: Body) -> Result<Body> {
        let (request, is_peek) = match request {
            Body::PeekScreen(peek) => (Screenshot { sandbox: peek.sandbox }.into(), true),
            other => (other, false),
        };
        let sandbox = self.find(request.sandbox().ok_or_else(|| request.unexpected())?)?;
        let monitor = sandbox.instance.link_for(&request);
        if monitor.is_none() && request.is_for_peripherals() {
            return Err(Fault::new(
                Code::Unsupported,
                "only a full VM has a screen, a keyboard and a console",
            ));
        }
        if is_peek && sandbox.state_name() == "paused" {
            return Err(Fault::invalid("the VM is paused, so it shows nothing until it is resumed"));
        }
        let access = match request {
            _ if is_peek => Access::Ready,
            Body::ServeMount(_) | Body::SetNames(_) => Access::Ready,
            Body::Signal(_) | Body::Resize(_) | Body::CloseSession(_) | Body::CloseWatcher(_) => {
                Access::Awake
            }
            _ => Access::Call,
        };
        let _busy = call.unless_failed(self.state.access(sandbox.id(), access)).await?;
        // It may have been rolled back meanwhile.
        let sandbox = self.get(sandbox.id()).unwrap_or(sandbox);
        sandbox.signals.update(|count| count + u64::from(matches!(request, Body::Signal(_))));
        if let Body::CloseSession(close) = &request {
            sandbox.forget_interaction(close.session);
        }
        // A mount is served for all of a sandbox's life, and its end is no result.
        let circumstances = (access != Access::Ready).then(|| Circumstances::note(&self.env, &sandbox, None));
        let connect = request.as_connect().map(|connect| Ok::<_, Fault>((connect.port, connect.timeout()?)));
        let timed = connect.transpose()?.and_then(|(port, timeout)| Some((port, timeout?)));
        let expire = async {
            let Some((port, timeout)) = timed else { return future::pending().await };
            future::or(sandbox.clock.run_for(Some(timeout)), sandbox.clock.count(timeout)).await?;
            if monitor.is_none() && sandbox.context.about.spec.boot.is_none() {
                sandbox.context.check_untainted().await?;
            }
            Err(service_timeout(port, timeout))
        };
        let (link, request) =
            (monitor.clone().unwrap_or_else(|| sandbox.context.agent()), guest::Body::try_from(request)?);
        let relay = async { call.relay(&call.unless_failed(link.call(request)).await?).await };
        let outcome = future::or(relay, expire).await;
        circumstances
            .unwrap_or_else(|| Circumstances::note(&self.env, &sandbox, None))
            .judge(outcome, |_| false)
            .await
    }
}

fn service_timeout(port: u16, timeout: Duration) -> Fault {
    let message =
        format!("the service on port {port} did not answer within {} seconds", timeout.as_secs_f64());
    Fault { errno: Errno::TIMEDOUT.raw_os_error(), ..Fault::new(Code::Service, message) }
}
