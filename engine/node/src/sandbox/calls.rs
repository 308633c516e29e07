//! The other calls on sandboxes that exist.

use std::rc::Rc;
use std::time::Duration;

use dsec_proto::message::{Done, ImageInfo, PackDiff, Pair, SandboxInfo, SetNetworkRules, Stopped};
use dsec_proto::{Body, Call, Code, Fault, Result, SandboxId, guest};
use dsec_sched::sandbox::{Access, Reply, Request};
use futures_lite::future;
use rustix::io::Errno;
use tracing::info;

use super::Sandboxes;
use super::verdict::Circumstances;
use crate::backend::Cancellation;
use crate::backend::pack::Job;
use crate::images;
use crate::network::Policy;

impl Sandboxes {
    pub(super) async fn list(&self, call: &Call, labels: &[Pair]) -> Result<Done> {
        for sandbox in self.matching(call, labels).iter().filter(|sandbox| sandbox.state_name() != "stopping")
        {
            call.send(sandbox.info()).await?;
        }
        Ok(Done {})
    }

    /// Answers once all of them are removed, those that were already on their way too.
    pub(super) async fn stop(&self, ids: impl IntoIterator<Item = SandboxId>) -> Stopped {
        let stops: Vec<_> = ids.into_iter().map(|id| self.state.open(Request::Stop(id))).collect();
        let mut count = 0;
        for stop in stops {
            count += u32::from(matches!(stop.reply().await, Ok(Reply::Stopped(true))));
        }
        Stopped { count }
    }

    pub(super) async fn set_rules(&self, request: SetNetworkRules) -> Result<SandboxInfo> {
        let sandbox = self.find(&request.sandbox)?;
        let policy = Policy::requested(request.rules, &sandbox.context.about.project, &self.env.network)?;
        self.state.access(sandbox.id(), Access::Ready).await?;
        sandbox.context.network.set_rules(policy).await.map(|()| sandbox.info())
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
        let image = future::or(watch, sandbox.instance.pack(job, exclusive)).await?;
        info!(sandbox = %sandbox.id(), image = image.name, "packed");
        Ok(images::describe_image(&image))
    }

    /// Passes a call that is no command on to the agent, or to a full VM's monitor. The sandbox is not idle meanwhile.
    pub(super) async fn forward(self: &Rc<Self>, call: &Call, request: Body) -> Result<Body> {
        let sandbox = self.find(request.sandbox().ok_or_else(|| request.unexpected())?)?;
        let monitor = sandbox.instance.link_for(&request);
        if monitor.is_none() && request.is_for_peripherals() {
            return Err(Fault::new(
                Code::Unsupported,
                "only a full VM has a screen, a keyboard and a console",
            ));
        }
        let makes_room = matches!(request, Body::Signal(_) | Body::Resize(_) | Body::CloseSession(_));
        let access = if makes_room { Access::Awake } else { Access::Call };
        let _busy = call.unless_failed(self.state.access(sandbox.id(), access)).await?;
        sandbox.signals.update(|count| count + u64::from(matches!(request, Body::Signal(_))));
        let circumstances = Circumstances::note(&self.env, &sandbox, None);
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
        circumstances.judge(future::or(relay, expire).await, |_| false).await
    }
}

fn service_timeout(port: u16, timeout: Duration) -> Fault {
    let message =
        format!("the service on port {port} did not answer within {} seconds", timeout.as_secs_f64());
    Fault { errno: Errno::TIMEDOUT.raw_os_error(), ..Fault::new(Code::Service, message) }
}
