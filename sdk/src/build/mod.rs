//! Builds images from Dockerfiles, with nothing but the calls that any client has.
//!
//! [`lines`], [`word`] and [`dockerfile`] parse, and [`plan`] picks the stages, all before anything runs. Then each
//! step that changes files gets a fresh sandbox on the layers so far, whose changes become the next layer.

mod args;
mod bundle;
mod context;
mod copy;
mod dockerfile;
mod extract;
mod key;
mod lines;
mod pattern;
mod plan;
mod resources;
mod run;
mod state;
mod word;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use args::{BuildArgs, BuildEvent};
use context::Context;
use dockerfile::{Arg, Dockerfile, Instruction, Stage, Step};
use dsec_proto::message::{Pair, check_env};
use dsec_proto::{Code, Fault};
use futures_lite::future;
use key::Key;
use pattern::Ignore;
use plan::{Origin, Plan};
use resources::Resources;
use state::{State, get, set};

use crate::client::Client;
use crate::error::{BuildFailure, Error, Result};
use crate::info::ImageInfo;
use crate::reconnect::Losses;

/// How the names of cached steps begin. Removing any of them is safe.
pub const BUILD_CACHE_PREFIX: &str = "_build/";

/// Of a Dockerfile, and of a `.dockerignore`.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// How long a build that has ended waits for the node to let go of its sandbox and names.
const CLEAR_TIMEOUT: Duration = Duration::from_secs(30);

/// Those of a path that the Dockerfile has wrong: ENOENT, EEXIST, ENOTDIR, EISDIR and ELOOP.
const PATH_ERRNOS: [i32; 5] = [2, 17, 20, 21, 40];

impl Client {
    /// Builds a Dockerfile in the node's sandboxes. What the Dockerfile or its commands got wrong is an error
    /// with a [`build_failure`](Error::build_failure).
    ///
    /// A step whose connection is lost starts over, and is observed again.
    ///
    /// When `cancel` resolves, the build stops and clears up. Dropping the future kills the running command
    /// too, but leaves its sandbox to expire.
    pub async fn build_image(
        &self,
        args: BuildArgs,
        mut observe: impl FnMut(BuildEvent) + Send,
        cancel: impl Future<Output = ()>,
    ) -> Result<ImageInfo> {
        let inputs = args.clone();
        let read = tokio::task::spawn_blocking(move || read_inputs(&inputs));
        let (dockerfile, context) = read.await.map_err(Fault::internal)??;
        let mut builder = Builder {
            args: &args,
            plan: &Plan::new(&dockerfile, &args.build_args, args.target.as_deref())?,
            context: Arc::new(context),
            resources: Resources::new(self.clone()),
            built: BTreeMap::new(),
            observe: &mut observe,
        };
        let cancelled = async {
            cancel.await;
            Err(Fault::new(Code::Cancelled, "the build was cancelled").into())
        };
        let outcome = future::or(cancelled, builder.build(&dockerfile)).await;
        let _ = tokio::time::timeout(CLEAR_TIMEOUT, builder.resources.clear()).await;
        outcome
    }
}

struct Builder<'a> {
    args: &'a BuildArgs,
    plan: &'a Plan,
    context: Arc<Context>,
    resources: Resources,
    built: BTreeMap<usize, State>,
    observe: &'a mut (dyn FnMut(BuildEvent) + Send),
}

impl Builder<'_> {
    async fn build(&mut self, dockerfile: &Dockerfile) -> Result<ImageInfo> {
        self.resources.check_name(&self.args.name).await?;
        for &index in &self.plan.stages {
            let state = self.stage(&dockerfile.stages[index]).await?;
            self.built.insert(index, state);
        }
        let (_, State { snapshot, config, .. }) = self.built.pop_last().expect("a plan has its target");
        Ok(self.resources.publish(&snapshot, self.args.name.clone(), config).await?.into())
    }

    async fn stage(&mut self, stage: &Stage) -> Result<State> {
        let base = &self.plan.origins[&stage.line];
        (self.observe)(BuildEvent::Step { line: stage.line, text: &stage.text });
        let mut state = self.origin(base).await.map_err(|error| on_line(stage.line, error))?;
        let mut has_own_cmd = false;
        for step in &stage.steps {
            (self.observe)(BuildEvent::Step { line: step.line, text: &step.text });
            match step.instruction {
                Instruction::Cmd(_) => has_own_cmd = true,
                // The base's CMD was meant for the base's ENTRYPOINT.
                Instruction::Entrypoint(_) if !has_own_cmd => state.config.cmd = None,
                _ => {}
            }
            state = self.retry(&state, step).await.map_err(|error| on_line(step.line, error))?;
        }
        Ok(state)
    }

    async fn origin(&mut self, origin: &Origin) -> Result<State> {
        match origin {
            Origin::Stage(index) => Ok(self.built[index].clone()),
            Origin::Image(name) => {
                self.resources.base(name).await.map(|(files, config)| State::new(files, config))
            }
        }
    }

    /// A step changes nothing but its own sandbox, so after a lost connection it starts over in another.
    async fn retry(&mut self, before: &State, step: &Step) -> Result<State> {
        let mut losses = Losses::default();
        loop {
            let mut state = before.clone();
            match self.step(&mut state, step).await {
                Ok(()) => return Ok(state),
                Err(error) => losses.count(self.resources.client(), error)?,
            }
            self.resources.stop_sandbox().await?;
            (self.observe)(BuildEvent::Step { line: step.line, text: &step.text });
        }
    }

    async fn step(&mut self, state: &mut State, step: &Step) -> Result<()> {
        match &step.instruction {
            Instruction::Run(program, network) => {
                self.run(state, state.argv(program), None, *network).await?
            }
            Instruction::RunScript(script, network) => self.run_script(state, script, *network).await?,
            Instruction::Copy(copy) => {
                let origin = match self.plan.origins.get(&step.line) {
                    Some(origin) => Some(self.origin(origin).await?.snapshot),
                    None => None,
                };
                self.copy(state, copy, origin).await?;
            }
            Instruction::Workdir(path) => {
                state.config.workdir = Some(state.absolute(&state.expand(path)?));
                self.make_workdir(state).await?;
            }
            Instruction::User(user) => {
                state.config.user = Some(state.expand(user)?).filter(|user| !user.is_empty())
            }
            Instruction::Env(pairs) => {
                let pairs = state.expand_pairs(pairs)?;
                check_env(&pairs)?;
                set(&mut state.config.env, pairs);
            }
            Instruction::Label(pairs) => {
                let pairs = state.expand_pairs(pairs)?;
                set(&mut state.config.labels, pairs);
            }
            Instruction::Arg(args) => args.iter().try_for_each(|arg| self.declare(state, arg))?,
            Instruction::Shell(argv) => state.config.shell = Some(argv.clone()),
            Instruction::Cmd(program) => state.config.cmd = Some(state.argv(program)),
            Instruction::Entrypoint(program) => state.config.entrypoint = Some(state.argv(program)),
            Instruction::Expose(words) => {
                for word in words {
                    state.expand(word)?.split_whitespace().try_for_each(|ports| state.expose(ports))?;
                }
            }
        }
        Ok(())
    }

    fn declare(&self, state: &mut State, Arg { name, default }: &Arg) -> Result<()> {
        let value = match (get(&self.args.build_args, name), default) {
            (Some(given), _) => Some(given.to_owned()),
            (None, Some(default)) => Some(state.expand(default)?),
            (None, None) => get(&self.plan.globals, name).map(str::to_owned),
        };
        set(&mut state.args, value.map(|value| Pair::new(name, value)));
        Ok(())
    }

    /// Takes the step's result from the cache, if it is there.
    async fn reuse(&mut self, state: &mut State, step: &Key) -> Result<bool> {
        if !self.args.no_cache
            && let Some(snapshot) = self.resources.cached(&state.snapshot, step).await?
        {
            state.snapshot = snapshot;
            (self.observe)(BuildEvent::Cached);
            return Ok(true);
        }
        Ok(false)
    }
}

/// A step's failure. [`on_line`] says which step's.
fn refused(reason: String) -> Error {
    BuildFailure::at(0, reason).into()
}

fn blame_path(error: Error) -> Error {
    let is_path = error.errno().is_some_and(|errno| PATH_ERRNOS.contains(&errno));
    if is_path { refused(error.fault.message) } else { error }
}

/// A fault of the platform stays one, and only gains the line.
fn on_line(line: usize, Error { fault, build, .. }: Error) -> Error {
    match (build, fault.code) {
        (Some(failure), _) => BuildFailure { line, ..*failure }.into(),
        (None, Code::InvalidArgument | Code::UnknownUser) => BuildFailure::at(line, fault.message).into(),
        (None, _) => Fault { message: format!("Dockerfile line {line}: {fault}"), ..fault }.into(),
    }
}

fn read_inputs(args: &BuildArgs) -> Result<(Dockerfile, Context)> {
    let unreadable = |path: &Path, error| Fault::file(path.display(), &error).by_caller();
    let root = args.context.canonicalize().and_then(|root| root.read_dir().map(|_| root));
    let root = root.map_err(|error| unreadable(&args.context, error))?;
    let usual = ["Dockerfile", "dockerfile"].map(|name| root.join(name));
    let path = args.dockerfile.as_ref().or(usual.iter().find(|path| path.exists())).unwrap_or(&usual[0]);
    let dockerfile = Dockerfile::parse(&read(path).map_err(|error| unreadable(path, error))?)?;

    let lists = [path.with_added_extension("dockerignore"), root.join(".dockerignore")];
    let Some(list) = lists.iter().find(|list| list.exists()) else {
        return Ok((dockerfile, Context { root, ignore: Ignore::default() }));
    };
    let rules = read(list).map_err(|error| unreadable(list, error))?;
    let ignore = Ignore::parse(&String::from_utf8_lossy(&rules));
    let ignore = ignore.map_err(|reason| Fault::invalid(format!("{}: {reason}", list.display())))?;
    Ok((dockerfile, Context { root, ignore }))
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is over the limit of {MAX_FILE_BYTES} bytes")));
    }
    Ok(bytes)
}
