//! Calls about jobs, which their sandbox's agent has.

use std::rc::Rc;

use dsec_proto::message::{FollowJob, JobInfo, StartJob};
use dsec_proto::{Call, Result};
use dsec_sched::sandbox::Access;
use futures_lite::future;

use super::Sandboxes;
use super::verdict::Circumstances;

impl Sandboxes {
    pub(super) async fn start_job(self: &Rc<Self>, call: &Call, request: StartJob) -> Result<JobInfo> {
        let (sandbox, timeout) = (self.find(&request.command.sandbox)?, request.command.timeout()?);
        let _busy = call.unless_failed(self.state.access(sandbox.id(), Access::Call)).await?;
        call.unless_failed(sandbox.context.network.until_linked()).await?;
        let (circumstances, agent) =
            (Circumstances::note(&self.env, &sandbox, None), sandbox.context.agent());
        let start = future::or(call.unless_failed(agent.ask(request)), sandbox.clock.run_for(None));
        let job = circumstances.judge(start.await, |_| false).await?;
        if timeout.is_some() {
            sandbox.clock.catch_up().await;
        }
        Ok(job)
    }

    /// An exit is judged by all that has happened since the job began, whoever followed it then.
    pub(super) async fn follow_job(self: &Rc<Self>, call: &Call, request: FollowJob) -> Result<JobInfo> {
        let (sandbox, is_passive) = (self.find(&request.sandbox)?, request.is_passive);
        let access = if is_passive { Access::Ready } else { Access::Call };
        let _busy = call.unless_failed(self.state.access(sandbox.id(), access)).await?;
        let relay = async {
            let onward = call.unless_failed(sandbox.context.agent().call(request)).await?;
            JobInfo::try_from(call.relay(&onward).await?)
        };
        let keep_time =
            async { if is_passive { future::pending().await } else { sandbox.clock.run_for(None).await } };
        match future::or(relay, keep_time).await {
            Ok(job @ JobInfo { exit: Some(_), .. }) => {
                let circumstances = Circumstances::note(&self.env, &sandbox, Some(job.started_unix_s));
                let exit = circumstances.judge_command(Ok(*job.exit.unwrap_or_default()), None).await?;
                Ok(JobInfo { exit: Some(exit.into()), ..job })
            }
            other => Circumstances::note(&self.env, &sandbox, None).judge(other, |_| false).await,
        }
    }
}
