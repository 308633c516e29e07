//! Work on a path, which a helper does as the call's user.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::chown;
use std::path::Path;
use std::rc::Rc;

use dsec_proto::guest::Body;
use dsec_proto::{Fault, Result};

use crate::agent::Agent;
use crate::caller::Caller;
use crate::helper::{listen, relay, spawn};
use crate::process::{Process, Stdio};
use crate::streams::Streams;
use crate::user::User;
use crate::workdir::workdir;

/// A path, and who is to work on it.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    pub path: &'a str,
    pub user: Option<&'a str>,
}

/// Runs `work` as the user, with the path and with the call's input and output.
pub async fn on_path(
    agent: &Rc<Agent>,
    caller: Caller<'_>,
    path: &str,
    user: Option<&str>,
    with_input: bool,
    work: impl Fn(&Path, &File, &File) -> io::Result<()>,
) -> Result<()> {
    if with_input {
        agent.runner.image_shell()?;
    }
    let outcome = relay(caller, spawn_on(agent, Place { path, user }, with_input, work)?).await;
    match agent.protected.get().filter(|_| with_input) {
        Some(protected) => protected.move_staged_files(agent.runner.alone).and(outcome),
        None => outcome,
    }
}

/// The same for `work` that answers with [messages](crate::helper::tell), each of which `hear` gets.
pub async fn ask_about(
    agent: &Rc<Agent>,
    place: Place<'_>,
    work: impl Fn(&Path, &File) -> io::Result<()>,
    hear: impl AsyncFnMut(Body) -> Result<()>,
) -> Result<()> {
    listen(spawn_on(agent, place, false, |path, _, output| work(path, output))?, hear).await
}

/// The ids of the user who is to be given what a helper makes.
pub fn ids_of(owner: Option<&str>) -> io::Result<Option<(u32, u32)>> {
    let user = owner.map(|owner| User::find(Some(owner))).transpose();
    Ok(user.map_err(io::Error::other)?.map(|user| (user.uid, user.gid)))
}

/// With its parents.
pub fn make_folder(path: &Path, owner: Option<(u32, u32)>) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|folder| !folder.exists()).collect();
    fs::create_dir_all(path)?;
    let Some((uid, gid)) = owner else { return Ok(()) };
    missing.into_iter().try_for_each(|folder| chown(folder, Some(uid), Some(gid)))
}

fn spawn_on(
    agent: &Rc<Agent>,
    Place { path, user }: Place,
    with_input: bool,
    work: impl Fn(&Path, &File, &File) -> io::Result<()>,
) -> Result<(Process, Streams)> {
    if path.is_empty() || path.contains('\0') {
        return Err(Fault::invalid("a path cannot be empty or hold a NUL byte").by_workload());
    }
    let (defaults, protected) = (agent.runner.defaults(), agent.protected.get());
    let (whole_path, user) = (workdir(&defaults).join(path), user.or(defaults.user.as_deref()));
    let work = |[input, output, _]: &Stdio| {
        let found = match protected {
            Some(protected) => protected.enter_as(&whole_path, user)?,
            None => User::find(user)?.assume().map(|()| whole_path.clone())?,
        };
        work(&found, input, output).map_err(|error| match error.downcast::<Fault>() {
            Ok(fault) => fault,
            Err(error) => Fault::file(format_args!("{path:.512}"), &error),
        })
    };
    let start = || spawn(&agent.runner, with_input, work);
    protected.map_or_else(start, |protected| protected.with_open_view(start))
}
