//! How a group comes up. All of it comes before the journal has the group, so one that fails leaves nothing.
//!
//! ```text
//! infra container:  launched ───────────────────────────────────────────────────▶ no service has failed
//! each service:        └─▶ launched ─▶ its dependencies ─▶ started ─▶ ready ──────────┘
//! ```

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use dsec_network::private::Interface;
use dsec_proto::message::{Condition, Exec, Group, Service};
use dsec_proto::{Code, Fault, Result, SandboxId};
use dsec_sched::group::{self, Port};

use super::plan::{Member, Plan};
use super::verdict::Circumstances;
use super::{Sandbox, Sandboxes};
use crate::backend::Membership;
use crate::network::Policy;

impl Sandboxes {
    pub(super) async fn start_member(
        &self,
        plan: &Plan,
        sandbox: &Rc<Sandbox>,
        policy: Policy,
    ) -> Result<Vec<Exec>> {
        let ((copy, number), layout) = (plan.place(sandbox.id()), plan.layout().expect("it is in a group"));
        let start = Startup { all: self, plan, layout, copy, sandbox };
        let started = match plan.service(number) {
            _ if plan.is_restore => {
                return start.restore(number, policy).await.map_err(|fault| plan.about(number, fault));
            }
            Some(service) => {
                start.service(service, number, policy).await.map_err(|fault| start.about(number, fault))
            }
            None => start.infra(policy).await,
        };
        started.map(|()| Vec::new())
    }

    /// For an order that has run out of time: the first service that is to blame, if the node is not.
    pub(super) async fn find_laggard(&self, plan: &Plan) -> Option<Fault> {
        let is_lagging = |member: &&Member| member.started.initialized() && !member.ready.initialized();
        let member = plan.copies.iter().flatten().find(is_lagging)?;
        let sandbox = self.get(member.id)?;
        let fault = sandbox
            .start_failure(format_args!("was not ready within the timeout of {:?}", plan.timeout))
            .await;
        let fault = if plan.backend.is_some() || fault.code != Code::StartFailed {
            fault
        } else {
            fault.by_workload()
        };
        let had_its_time = self.time_to_start(plan, member.id)? >= plan.timeout / 2;
        Some(plan.about(
            plan.place(member.id).1,
            if had_its_time { fault } else { Fault::new(Code::Overloaded, fault.message) },
        ))
    }

    /// The time that counts, of a service and of the slowest chain of those that it waited for.
    fn time_to_start(&self, plan: &Plan, id: SandboxId) -> Option<Duration> {
        let ((copy, number), layout) = (plan.place(id), plan.layout()?);
        let mut times: Vec<Duration> = Vec::new();
        for (service, member) in layout.services.iter().zip(&copy[1..=number]) {
            let earlier =
                service.depends_on.iter().filter_map(|it| times.get(group::find(layout, &it.service)?));
            let own = self.get(member.id).map(|sandbox| sandbox.clock.read().counted);
            times.push(earlier.max().copied().unwrap_or_default() + own.unwrap_or_default());
        }
        times.pop()
    }
}

struct Startup<'a> {
    all: &'a Sandboxes,
    plan: &'a Plan,
    layout: &'a Group,
    copy: &'a [Member],
    sandbox: &'a Rc<Sandbox>,
}

impl Startup<'_> {
    /// Nothing is started. All go on together, once each has its processes and its connections back.
    async fn restore(&self, number: usize, policy: Policy) -> Result<Vec<Exec>> {
        let instance = &self.sandbox.instance;
        let inherited = match self.plan.service(number) {
            Some(service) => instance.launch_service(policy, self.membership(service, number).await?).await,
            None => instance.launch(policy, &self.plan.progress).await,
        }?;
        let _ = self.copy[number].launched.set(());
        for member in self.copy {
            self.until(member.launched.wait()).await?;
        }
        instance.thaw().await.map(|()| inherited)
    }

    async fn infra(&self, policy: Policy) -> Result<()> {
        self.sandbox.instance.launch(policy, &self.plan.progress).await?;
        let _ = self.copy[0].launched.set(());
        for service in &self.copy[1..] {
            self.until(service.ready.wait()).await?;
        }
        // A fork's services may have been made to fail, and that is for its commands to find.
        for (number, member) in self.copy.iter().enumerate().skip(1).filter(|_| self.plan.backend.is_some()) {
            let service = self.all.find(&member.id.to_string())?;
            if service.context.about.spec.main.is_some() {
                self.expect(&service, Condition::Started).await.map_err(|fault| self.about(number, fault))?;
            }
        }
        Ok(())
    }

    async fn service(&self, service: &Service, number: usize, policy: Policy) -> Result<()> {
        let (sandbox, own) = (self.sandbox, &self.copy[number]);
        sandbox.instance.launch_service(policy, self.membership(service, number).await?).await?;
        let _ = own.launched.set(());
        self.plan.progress.set("its services were still starting");
        for dependency in &service.depends_on {
            let other = self.member(&dependency.service);
            self.until(if dependency.condition == Condition::Started {
                other.started.wait()
            } else {
                other.ready.wait()
            })
            .await?;
        }
        let has_run_before = sandbox.main_exit_code.get().is_some();
        sandbox.start_main().await?;
        let _ = own.started.set(());
        match &sandbox.context.about.spec.main {
            _ if has_run_before => {}
            Some(_) if group::is_run_to_completion(self.layout, service) => {
                self.expect(sandbox, Condition::Completed).await?
            }
            Some(main) if main.health_check.is_some() => self.expect(sandbox, Condition::Healthy).await?,
            _ if self.is_awaited_healthy(service) => {
                return Err(Fault::invalid(
                    "another service waits for it to be healthy, but it has no health check",
                ));
            }
            _ => {}
        }
        let _ = own.ready.set(());
        Ok(())
    }

    /// Fails unless its main process comes to meet `condition`. For `Started`, it must not have failed by now.
    async fn expect(&self, service: &Sandbox, condition: Condition) -> Result<()> {
        let circumstances = Circumstances::note_alone(&self.all.env, service);
        let failure = service.await_main(condition).await.map(|state| match (condition, state.exit_code) {
            (Condition::Healthy, None) if !state.is_healthy => Some("did not get healthy".to_owned()),
            (Condition::Started | Condition::Completed, Some(0)) | (_, None) => None,
            (_, Some(code)) => Some(format!("exited with code {code}")),
        });
        match circumstances.judge(failure, Option::is_some).await? {
            Some(what) => Err(service.start_failure(what).await),
            None => Ok(()),
        }
    }

    async fn membership(&self, service: &Service, number: usize) -> Result<Membership> {
        let mut containers = vec![self.process_of(&self.copy[0]).await?];
        let mut on_network = service;
        if let Some(owner) = &service.network_of {
            containers.push(self.process_of(self.member(owner)).await?);
            on_network = &self.layout.services[self.number_of(owner)];
        }
        let service_number = number.try_into().map_err(Fault::internal)?;
        let interface = |Port { network, address, neighbours }| Interface {
            network,
            service: service_number,
            address,
            neighbours,
        };
        Ok(Membership {
            containers,
            interfaces: group::ports(self.layout, service).into_iter().map(interface).collect(),
            address: on_network.attachments.first().map(|attachment| attachment.address.clone()),
            names: Some(group::names(self.layout, service)).filter(|names| !names.is_empty()),
        })
    }

    async fn process_of(&self, member: &Member) -> Result<OwnedFd> {
        self.until(member.launched.wait()).await?;
        let process = self.all.find(&member.id.to_string())?.instance.namespace().await?;
        process.ok_or_else(|| Fault::internal("a group's members are containers"))
    }

    fn is_awaited_healthy(&self, service: &Service) -> bool {
        let mut dependencies = self.layout.services.iter().flat_map(|other| &other.depends_on);
        dependencies.any(|it| it.service == service.name && it.condition == Condition::Healthy)
    }

    fn number_of(&self, name: &str) -> usize {
        group::find(self.layout, name).expect("the layout was checked")
    }

    fn member(&self, name: &str) -> &Member {
        &self.copy[1 + self.number_of(name)]
    }

    async fn until(&self, milestone: impl Future<Output = &()>) -> Result<()> {
        self.sandbox.context.unless_ended(async { Ok(milestone.await) }).await.map(drop)
    }

    /// What keeps a fork's service from starting was done in the original.
    fn about(&self, number: usize, fault: Fault) -> Fault {
        let is_own_doing =
            matches!(fault.code, Code::StartFailed | Code::File | Code::UnknownUser | Code::InvalidArgument);
        let fault = match self.plan.backend {
            Some(_) if is_own_doing => fault.by_caller(),
            None if is_own_doing => fault.by_workload(),
            _ => fault,
        };
        self.plan.about(number, fault)
    }
}
