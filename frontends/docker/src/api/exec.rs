//! `docker exec`. Each is a job, so it outlasts its client, the daemon and the node's engine.

use std::rc::Rc;

use dsec_proto::message::{self, JobOptions, Stream, TerminalSize};
use dsec_sdk::{ErrorKind, JobEvent, JobStream};
use hyper::StatusCode;
use serde_json::json;
use tokio::task::spawn_local;

use super::keys::{self, InputEnd};
use super::{attach, ok};
use crate::daemon::Daemon;
use crate::daemon::container::Container;
use crate::daemon::execs::{Exec, Progress};
use crate::daemon::record::new_id;
use crate::daemon::supervise::KILLED;
use crate::failure::{Failure, Result};
use crate::http::{self, Duplex, Output, Reply, Request};
use crate::spec::Fields;
use crate::spec::config::variables;

/// What a shell gives for a program that it cannot run.
const CANNOT_EXECUTE: i32 = 126;

pub async fn create(daemon: &Daemon, container: Rc<Container>, mut request: Request) -> Result<Reply> {
    let mut fields = Fields::new("", request.json().await?);
    container.check_running()?;
    fields.forbid(&["Privileged"], "it is unsafe in a container, which shares the node's kernel")?;
    fields.skip(&["Container", "Detach"]);
    let (has_terminal, size) = (fields.take::<bool>("Tty")?, terminal_size(&mut fields)?);
    let argv = fields.words("Cmd")?.filter(|argv| !argv.is_empty());
    let command = message::Exec {
        argv: Some(argv.ok_or_else(|| Failure::invalid("No exec command specified"))?),
        env: variables(&fields.take::<Vec<String>>("Env")?),
        cwd: fields.text("WorkingDir")?,
        user: fields.text("User")?,
        stdin: fields.take("AttachStdin")?,
        terminal: has_terminal.then(|| size.unwrap_or(TerminalSize { rows: 24, columns: 80 }).into()),
        ..message::Exec::default()
    };
    let (id, detach_keys) = (new_id()?, keys::parse(fields.text("DetachKeys")?.as_deref())?);
    let (has_stdout, has_stderr) = (fields.take("AttachStdout")?, fields.take("AttachStderr")?);
    fields.finish()?;
    let (detach_keys, progress) = (
        if has_terminal { detach_keys } else { Vec::new() },
        tokio::sync::watch::Sender::new(Progress::Created),
    );
    daemon.execs.add(Exec {
        id: id.clone(),
        container,
        command,
        has_stdout,
        has_stderr,
        detach_keys,
        progress,
    })?;
    Ok(http::json(StatusCode::CREATED, &json!({ "Id": id })))
}

pub async fn start(daemon: &Rc<Daemon>, id: &str, mut request: Request) -> Result<Reply> {
    let (mut fields, exec, daemon) =
        (Fields::new("", request.json().await?), daemon.execs.find(id)?, daemon.clone());
    let (is_detached, is_raw, size) =
        (fields.take::<bool>("Detach")?, fields.take("Tty")?, terminal_size(&mut fields)?);
    fields.finish()?;
    exec.container.check_running()?;
    if exec.has_started() {
        return Err(Failure::conflict(format!("exec command {id} has already run")));
    }
    exec.progress.send_replace(Progress::Starting);
    let terminal = exec.command.terminal.clone().map(|usual| size.map_or(usual, Box::new));
    let command =
        message::Exec { terminal, stdin: exec.command.stdin && !is_detached, ..exec.command.clone() };
    if is_detached {
        let started = begin(&daemon, &exec, command).await;
        let refusal = started.as_ref().err().cloned().map(Failure::from);
        spawn_local(async move { drop(conclude(&daemon, &exec, started, None).await) });
        return refusal.map_or(Ok(http::empty(StatusCode::OK)), Err);
    }
    // The reply's head goes first, so that the client has read it by the time that there is output.
    Ok(http::hijack(request, is_raw, move |Duplex { mut input, output }| async move {
        let started = begin(&daemon, &exec, command).await;
        let job = started.as_ref().ok().filter(|_| exec.command.stdin).map(|stream| stream.job().clone());
        let keys = exec.detach_keys.clone();
        // The job goes on if its client detaches, and its end is still noted.
        let conclusion = spawn_local(async move { conclude(&daemon, &exec, started, Some(output)).await });
        let feed = async {
            match &job {
                Some(job) if keys::feed(&mut input, job, &keys).await? == InputEnd::Detached => return Ok(()),
                Some(job) if keys.is_empty() => job.close_stdin().await?,
                _ => {}
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            concluded = conclusion => concluded.map_err(Failure::internal)?,
            Ok::<(), Failure>(()) = feed => Ok(()),
        }
    }))
}

pub async fn resize(daemon: &Daemon, id: &str, request: &Request) -> Result<Reply> {
    let exec = daemon.execs.find(id)?;
    let progress =
        exec.progress.subscribe().wait_for(|it| !matches!(it, Progress::Starting)).await.map(|it| it.clone());
    match (progress, attach::size(request)?.filter(|_| exec.command.terminal.is_some())) {
        (Ok(Progress::Running { job, .. }), Some((rows, columns))) => job.resize(rows, columns).await?,
        (Ok(Progress::Created), _) => {
            return Err(Failure::conflict(format!("exec {id} has not been started")));
        }
        _ => {}
    }
    Ok(http::empty(StatusCode::OK))
}

pub fn inspect(daemon: &Daemon, id: &str) -> Result<Reply> {
    let exec = daemon.execs.find(id)?;
    let (is_running, pid, exit_code) = match exec.progress.borrow().clone() {
        Progress::Created => (false, 0, None),
        Progress::Starting => (true, 0, None),
        Progress::Running { pid, .. } => (true, pid, None),
        Progress::Ended(outcome) => (false, 0, Some(outcome?)),
    };
    let message::Exec { argv, user, stdin, terminal, .. } = &exec.command;
    let (program, arguments) = argv.as_deref().and_then(<[_]>::split_first).unzip();
    Ok(ok(&json!({
        "ID": exec.id,
        "ContainerID": exec.container.id,
        "Running": is_running,
        "Pid": pid,
        "ExitCode": exit_code,
        "OpenStdin": stdin,
        "OpenStdout": exec.has_stdout,
        "OpenStderr": exec.has_stderr,
        "ProcessConfig": { "tty": terminal.is_some(), "entrypoint": program, "arguments": arguments, "user": user, "privileged": false },
    })))
}

fn terminal_size(fields: &mut Fields) -> Result<Option<TerminalSize>> {
    let size = Some(fields.take::<[u16; 2]>("ConsoleSize")?).filter(|size| !size.contains(&0));
    Ok(size.map(|[rows, columns]| TerminalSize { rows, columns }))
}

async fn begin(daemon: &Daemon, exec: &Exec, command: message::Exec) -> dsec_sdk::Result<JobStream> {
    exec.container.after_head_start().await;
    let _awake = exec.container.awake.read().await;
    let stream = exec.container.sandbox.run_job(command, JobOptions::default()).await?;
    exec.progress.send_replace(Progress::Running { job: stream.job().clone(), pid: stream.info().pid });
    daemon.tell(&exec.container, "exec_start", &[("execID", exec.id.clone())]);
    Ok(stream)
}

/// Passes its output on, and notes how it ended.
async fn conclude(
    daemon: &Daemon,
    exec: &Exec,
    started: dsec_sdk::Result<JobStream>,
    mut output: Option<Output>,
) -> Result<()> {
    let mut pass = async |stream, bytes: &[u8]| {
        let is_wanted = if stream == Stream::Stderr { exec.has_stderr } else { exec.has_stdout };
        if let Some(output) = output.as_mut().filter(|_| is_wanted) {
            output.send(stream, bytes).await;
        }
    };
    let follow = async {
        let mut stream = started?;
        loop {
            match stream.next_event().await? {
                JobEvent::Output(piece) => pass(piece.stream, &piece.data).await,
                JobEvent::End(job) => return Ok::<_, dsec_sdk::Error>(job.exit.map(|exit| exit.exit_code)),
            }
        }
    };
    let is_being_removed = || exec.container.state.borrow().is_being_removed;
    let outcome = match follow.await {
        Ok(Some(exit_code)) => exec.container.check_surroundings().await.map(|()| exit_code),
        Ok(None) => Err(Failure::internal("a job has no exit")),
        Err(error) if error.kind() == ErrorKind::SandboxNotFound && is_being_removed() => Ok(KILLED),
        Err(error) if error.kind() == ErrorKind::Overloaded => Err(error.into()),
        // A model may have removed the user, or written a command that is too long. Docker gives this code too.
        Err(error)
            if error.blame() == dsec_sdk::Blame::Workload || error.kind() == ErrorKind::UnknownUser =>
        {
            pass(Stream::Stderr, format!("dsec: {error}\n").as_bytes()).await;
            Ok(CANNOT_EXECUTE)
        }
        Err(error) => Err(error.into()),
    };
    daemon.execs.finish(exec, outcome.clone());
    let exit_code = outcome?;
    daemon.tell(
        &exec.container,
        "exec_die",
        &[("execID", exec.id.clone()), ("exitCode", exit_code.to_string())],
    );
    Ok(())
}
