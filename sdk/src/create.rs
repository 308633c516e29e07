//! Creates and forks. The node undoes either unless the client confirms that it has the sandboxes' ids.

use dsec_proto::limits::MAX_SCREENSHOT_BYTES;
use dsec_proto::message::{Backend, Create, Done, Fork, Inspect, SandboxInfo};
use dsec_proto::{Body, Call, Code, Fault, Link};

use crate::reconnect::random_key;
use crate::sandbox::append;
use crate::{Boot, Client, ContainerArgs, Error, Result, Sandbox};

pub use dsec_proto::limits::MAX_FORKS;

impl Client {
    pub async fn run_container(&self, ContainerArgs { request }: ContainerArgs) -> Result<Sandbox> {
        Ok(self.sandbox(self.create_one(request).await?.id))
    }

    /// The same, with a kernel of its own. It is [`Unsupported`](crate::ErrorKind::Unsupported), with the reason,
    /// on a node that cannot run one.
    pub async fn run_microvm(&self, ContainerArgs { request }: ContainerArgs) -> Result<Sandbox> {
        self.run_container(ContainerArgs { request: Create { backend: Backend::MicroVm, ..request } }).await
    }

    /// Boots the disk that is the image of `args`. One that does not boot within their timeout is
    /// [`BootFailed`](crate::ErrorKind::BootFailed).
    pub async fn run_fullvm(
        &self,
        ContainerArgs { request }: ContainerArgs,
        Boot(boot): Boot,
    ) -> Result<Sandbox> {
        let request = Create { backend: Backend::FullVm, boot: Some(boot.into()), ..request };
        self.run_container(ContainerArgs { request }).await
    }

    /// Makes a sandbox on the backend with that name, as [`SandboxInfo::backend`](crate::SandboxInfo::backend)
    /// shows it.
    pub async fn run_sandbox(
        &self,
        backend: &str,
        ContainerArgs { request }: ContainerArgs,
    ) -> Result<Sandbox> {
        let request = Create { backend: Backend::named(backend)?, ..request };
        self.run_container(ContainerArgs { request }).await
    }

    pub(crate) async fn create_one(&self, request: Create) -> Result<SandboxInfo> {
        self.create_then(request, |_| Vec::new()).await
    }

    /// The sandbox is left only if the calls that `more` makes of its id succeed too. Each gives its info anew.
    #[doc(hidden)]
    pub async fn create_then(
        &self,
        mut request: Create,
        more: impl Fn(&str) -> Vec<Body>,
    ) -> Result<SandboxInfo> {
        if request.key.is_none() {
            request.attempt = Some(random_key()?);
        }
        let create =
            |link, is_repeat| self.create(link, Create { is_repeat, ..request.clone() }.into(), 1, &more);
        Ok(self.retry(create).await?.remove(0))
    }

    /// Of a sandbox or a group.
    pub(crate) async fn fork(&self, id: &str, count: usize, processes: bool) -> Result<Vec<SandboxInfo>> {
        self.fork_then(id, count, processes, |_| Vec::new()).await
    }

    /// As [`Self::create_then`].
    #[doc(hidden)]
    pub async fn fork_then(
        &self,
        id: &str,
        count: usize,
        processes: bool,
        more: impl Fn(&str) -> Vec<Body>,
    ) -> Result<Vec<SandboxInfo>> {
        if !(1..=MAX_FORKS).contains(&count) {
            return Err(Fault::invalid(format!("count must be from 1 to {MAX_FORKS}, not {count}")).into());
        }
        let request = Fork {
            sandbox: id.to_owned(),
            count: count.try_into().map_err(Fault::internal)?,
            timeout_s: None,
            attempt: Some(random_key()?),
            processes,
        };
        self.retry(|link, _| self.create(link, request.clone().into(), count, &more)).await
    }

    /// Sends a request that makes `count` sandboxes, at least one, and confirms them.
    async fn create(
        &self,
        link: Link,
        request: Body,
        count: usize,
        more: &impl Fn(&str) -> Vec<Body>,
    ) -> Result<Vec<SandboxInfo>> {
        let has_key = request.as_create().is_some_and(|create| create.key.is_some());
        let is_group = request.as_create().is_some_and(|create| create.layout.is_some());
        let (call, mut made) = (link.call(request).await?, Vec::new());
        for _ in 0..count {
            made.push(created(&call).await?);
        }
        // Such a node has made a plain sandbox, which it undoes.
        if is_group && made[0].layout.is_none() {
            return Err(Fault::new(Code::Unsupported, "the node is too old to run groups").into());
        }
        for info in &mut made {
            for request in more(&info.id) {
                *info = link.ask(request).await?;
            }
        }
        // One with a key can be found again, and may be in use already.
        let unknown = made.iter().filter(|_| !has_key);
        let mut if_cancelled = StopOnDrop(unknown.map(|info| self.sandbox(&info.id)).collect());
        let confirmed = confirm(&link, call, &made[0].id).await;
        // If the connection was lost, the repeat finds them.
        if_cancelled.0.clear();
        confirmed.map(|()| made)
    }
}

impl Sandbox {
    /// Starts `count` sandboxes with this one's files, limits, CPU class, network rules and labels, and none of
    /// its processes but a new main process. None is a worker. If any of them cannot be made, none is left.
    ///
    /// The copies of a microVM have its processes and sessions too. Those of a full VM boot its disk as it is now.
    pub async fn fork(&self, count: usize) -> Result<Vec<Sandbox>> {
        self.copies(count, false).await
    }

    /// The same, and the copies have its processes and sessions, as from a [checkpoint](Self::checkpoint).
    pub async fn fork_with_processes(&self, count: usize) -> Result<Vec<Sandbox>> {
        self.copies(count, true).await
    }

    async fn copies(&self, count: usize, processes: bool) -> Result<Vec<Sandbox>> {
        let copies = self.client().fork(self.id(), count, processes).await?;
        Ok(copies.into_iter().map(|info| self.client().sandbox(info.id)).collect())
    }
}

/// The next sandbox that a call has made. A full VM that did not boot sends its last screen ahead of the fault.
async fn created(call: &Call) -> Result<SandboxInfo> {
    let mut screen = Vec::new();
    loop {
        match call.receive().await.map(|received| received.into_body()) {
            Ok(Body::Chunk(chunk)) => append(&mut screen, &chunk.data, MAX_SCREENSHOT_BYTES)?,
            Ok(answer) => return Ok(answer.try_into()?),
            Err(fault) => {
                return Err(Error {
                    last_screen: (!screen.is_empty()).then(|| screen.into()),
                    ..fault.into()
                });
            }
        }
    }
}

/// A confirmation has no answer and could be lost unnoticed, so this waits for the answer to a later call,
/// whatever that is.
async fn confirm(link: &Link, call: Call, id: &str) -> Result<()> {
    call.finish(Ok(Done {}));
    match link.ask::<SandboxInfo>(Inspect { sandbox: id.to_owned() }).await {
        Err(fault) if fault.is_loss() => Err(fault.into()),
        _ => Ok(()),
    }
}

/// Sandboxes that may have been confirmed, and that nobody else knows of.
struct StopOnDrop(Vec<Sandbox>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        for sandbox in self.0.drain(..) {
            runtime.spawn(async move { sandbox.stop().await });
        }
    }
}
