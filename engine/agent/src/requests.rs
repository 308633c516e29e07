//! What the agent does for each request.

use std::rc::Rc;
use std::time::Duration;

use dsec_linux::cgroup::Activity;
use dsec_linux::machine;
use dsec_proto::guest::{Body, Call, Due, Refusals, Setup, Threads};
use dsec_proto::message::{Done, Exec, Stream};
use dsec_proto::{Code, Fault, Result};
use futures_lite::future;
use tokio::task::spawn_local;

use crate::agent::Agent;
use crate::caller::Caller;
use crate::command::{self, Report};
use crate::files::entries;
use crate::protection::Protected;
use crate::{allowance, clock, connect, dump, files, main_process, session, system};

/// What changes the steps or the clock is done at once, so that each request sees those before it.
pub fn take(agent: &Rc<Agent>, call: Call, request: Body) {
    match request {
        Body::Exec(exec) if exec.job.is_some() => {
            drop(spawn_local(answer(agent.clone(), call, Body::Exec(exec))))
        }
        Body::Exec(exec) => match exec.step.filter(|_| !exec.streamed) {
            Some(number) => join_or_start(agent, call, number, exec),
            None => drop(spawn_local(run_for_call(agent.clone(), call, exec))),
        },
        Body::Forget(forget) => {
            agent.steps.forget(forget.step, forget.runs_on);
            call.finish(Ok(Done {}));
        }
        Body::SetClock(request) => {
            clock::set_stopped(request.stopped);
            let runner = agent.runner.clone();
            spawn_local(async move {
                // A freeze comes next, and perhaps a dump.
                if request.stopped {
                    runner.reaper.await_spawns().await;
                }
                call.finish(Ok(Done {}));
            });
        }
        Body::Tick(tick) => {
            let due = allowance::tick(Duration::try_from_secs_f64(tick.counted_s).unwrap_or_default());
            call.finish(vouch(agent).map(|()| Due { in_s: due.as_ref().map(Duration::as_secs_f64) }));
        }
        Body::AskThreads(_) => {
            let Activity { cores_wanted, threads, .. } = Activity::of_others();
            let any_blocked =
                threads.iter().any(|(_, is_blocked)| *is_blocked) || machine::has_disk_requests();
            call.finish(Ok(Threads { any_blocked, any_runnable: cores_wanted > 0 }));
        }
        Body::TakeRefusals(_) => {
            let take = |kills| Refusals { refusals: agent.runner.refused.take(agent.runner.cgroups, kills) };
            call.finish(agent.runner.vouch().map(take));
        }
        Body::Feed(feed) => match agent.steps.find(feed.step) {
            Some(step) => drop(spawn_local(async move {
                let outcome = call.unless_failed(step.feed(&call)).await;
                call.finish(outcome.map(|()| Done {}));
            })),
            None => call.finish(Ok(Done {})),
        },
        other => drop(spawn_local(answer(agent.clone(), call, other))),
    }
}

fn join_or_start(agent: &Rc<Agent>, call: Call, number: u64, exec: Box<Exec>) {
    if let Some(step) = agent.steps.find(number) {
        return drop(spawn_local(async move { step.answer(call).await }));
    }
    let (agent, step) = match agent.steps.hold(number, exec) {
        Ok(step) => (agent.clone(), step),
        Err(fault) => return call.finish(Err::<Done, _>(fault)),
    };
    spawn_local(async move {
        let work = async { agent.steps.finish(&step, run(&agent, Caller::Step(&step), &step.request).await) };
        // In one task, the result is sent in the same poll that reaches it.
        future::zip(work, step.answer(call)).await;
        agent.runner.prepare().await;
    });
}

async fn run_for_call(agent: Rc<Agent>, call: Call, exec: Box<Exec>) {
    let caller = if exec.streamed { Caller::Streaming(&call) } else { Caller::Call(&call) };
    let outcome = async { run(&agent, caller, &exec).await?.send(&call).await }.await;
    call.finish(outcome);
    agent.runner.prepare().await;
}

async fn run(agent: &Rc<Agent>, caller: Caller<'_>, exec: &Exec) -> Result<Report> {
    if let Some(destination) = &exec.destination {
        let start = clock::now();
        let write = Box::pin(files::write_to(agent, caller, destination, exec.user.as_deref()));
        let written = future::or(async { Err(caller.gave_up().await) }, write).await;
        return vouch(agent).and(written).map(|()| Report::written(start));
    }
    match exec.session {
        // The box keeps a session's state out of every other command's.
        Some(number) => Box::pin(session::run(&agent.sessions, caller, number, exec)).await,
        None => command::run(&agent.runner, caller, exec).await,
    }
}

fn vouch(agent: &Agent) -> Result<()> {
    agent.runner.vouch().map(drop)
}

async fn answer(agent: Rc<Agent>, call: Call, request: Body) {
    // A session that is half closed would be of no use, so this goes on if it is cancelled.
    if let Body::CloseSession(request) = &request {
        session::close(&agent.sessions, request.session).await;
        return call.finish(Ok(Done {}));
    }
    let is_setup = matches!(request, Body::Setup(_));
    // The boxes keep the task small, which every sandbox has for its `Setup`.
    let work = async {
        match request {
            Body::Signal(signal) => agent.runner.targets.signal(&signal)?,
            Body::Resize(resize) => agent.runner.targets.resize(&resize)?,
            Body::OpenSession(request) => {
                return Ok(Box::pin(session::open(&agent.sessions, *request)).await?.into());
            }
            Body::Connect(request) => Box::pin(connect::relay(&call, request.port, || vouch(&agent))).await?,
            Body::Setup(setup) => set_up(&agent, &call, *setup).await?,
            Body::Adopt(_) => agent.steps.list(&call).await?,
            Body::ReadFile(request) => Box::pin(files::read(&agent, &call, &request)).await?,
            Body::WriteFile(request) => Box::pin(files::write(&agent, Caller::Call(&call), &request)).await?,
            Body::Download(request) => Box::pin(files::download(&agent, &call, &request)).await?,
            Body::Upload(request) => Box::pin(files::upload(&agent, Caller::Call(&call), &request)).await?,
            Body::RemoveFile(request) => Box::pin(files::remove(&agent, &call, &request)).await?,
            Body::StatFile(request) => Box::pin(entries::stat(&agent, &call, &request)).await?,
            Body::MakeFolder(request) => Box::pin(entries::make_folder(&agent, &request)).await?,
            Body::MoveFile(request) => Box::pin(entries::rename(&agent, &request)).await?,
            Body::OpenWatcher(request) => {
                return Box::pin(agent.watchers.open(&agent.runner, *request)).await.map(Body::from);
            }
            Body::ReadWatcher(request) => {
                Box::pin(agent.watchers.read(&agent.runner, &call, &request)).await?
            }
            Body::CloseWatcher(request) => agent.watchers.close(request.watcher)?,
            Body::ServeMount(request) => Box::pin(agent.shares.serve(&agent.runner, &call, *request)).await?,
            Body::SetNames(request) => agent.names.replace(&request.names)?,
            Body::Exec(exec) => {
                return Box::pin(agent.jobs.run(&agent.runner, &call, *exec)).await.map(Body::from);
            }
            Body::StartJob(request) => {
                return Box::pin(agent.jobs.spawn(&agent.runner, *request.command)).await.map(Body::from);
            }
            Body::FollowJob(request) => {
                return Box::pin(agent.jobs.follow(&call, *request)).await.map(Body::from);
            }
            Body::ListJobs(_) => Box::pin(agent.jobs.list(&call)).await?,
            Body::WriteJob(request) => Box::pin(agent.jobs.write(*request)).await?,
            Body::StartMain(request) => {
                return Box::pin(main_process::start(&agent.main, &agent.runner, *request.process))
                    .await
                    .map(Body::from);
            }
            Body::AwaitMain(request) => {
                return Box::pin(main_process::wait(&agent.main, &request)).await.map(Body::from);
            }
            Body::StopMain(request) => {
                return Ok(Box::pin(main_process::stop(&agent.main, request.kills_all)).await.into());
            }
            Body::ReadLogs(_) => {
                let log = main_process::read_log(&agent.main, &agent.earlier_log.borrow());
                Box::pin(call.send_bytes(Stream::Stdout, &log)).await?;
            }
            Body::PrepareDump(request) => return dump::prepare(&agent, &request).map(Body::from),
            // Also what the schema has today, as a newer engine may come to ask it of agents.
            _ => {
                return Err(Fault::new(Code::Unsupported, "this sandbox's agent is too old for the request"));
            }
        }
        Ok(Body::from(Done {}))
    };
    let outcome = call.unless_failed(std::pin::pin!(work)).await;
    call.finish(vouch(&agent).and(outcome));
    if is_setup {
        agent.runner.prepare().await;
    }
}

/// A repeat sets nothing up: commands may since have removed the user or the directory.
async fn set_up(agent: &Rc<Agent>, call: &Call, mut setup: Setup) -> Result<()> {
    let remains = setup.remains.take();
    agent.orphan_timeout.set(Duration::try_from_secs_f64(setup.orphan_timeout_s).unwrap_or_default());
    match agent.runner.defaults.set(Rc::new(setup)) {
        Ok(()) => {
            let is_new = remains.is_none();
            remains.into_iter().try_for_each(|remains| dump::inherit(agent, *remains))?;
            system::set_up(
                &agent.runner.defaults(),
                is_new,
                agent.launcher.take(),
                &agent.shares.devices,
                &agent.names,
            )?;
            if let Some(protected) = Protected::establish(&agent.runner.defaults(), is_new)? {
                let _ = agent.protected.set(protected);
            }
            if is_new {
                Box::pin(files::prepare_workdir(agent, call)).await?;
            }
            system::seal(&agent.runner.defaults())
        }
        Err(setup) => {
            agent.runner.restored_defaults.replace(remains.map(|_| setup));
            Ok(())
        }
    }
}
