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
mod flags;
mod hindrance;
mod key;
mod lines;
mod mount_spec;
mod mounts;
mod pattern;
mod plan;
mod redact;
mod remote;
mod resources;
mod run;
mod state;
mod turn;
pub mod units;
pub mod volumes;
mod word;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

pub use args::{BuildArgs, BuildEvent, same_image};
use context::Context;
use dockerfile::{Arg, Dockerfile, Instruction, Step};
use dsec_proto::message::{self, Pair, check_env};
pub use dsec_proto::project::BUILD_CACHE_PREFIX;
use dsec_proto::{Code, Fault};
pub use extract::open as open_tar;
use futures_lite::future;
use key::Key;
use pattern::Ignore;
pub use pattern::clean;
use plan::{Origin, Plan};
use resources::{Resources, Snapshot};
use state::{State, get, set};
use tokio::sync::OwnedMutexGuard;
use word::Word;

use crate::client::Client;
use crate::error::{BuildFailure, Error, Result};
use crate::info::ImageInfo;
use crate::reconnect::Losses;

/// Of a Dockerfile, a Compose file, and those that go with them.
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
    /// When `cancel` resolves, the build stops and clears up. If the future is dropped or the process is killed,
    /// the node stops the step's sandbox.
    pub async fn build_image(
        &self,
        args: BuildArgs,
        mut observe: impl FnMut(BuildEvent) + Send,
        cancel: impl Future<Output = ()>,
    ) -> Result<ImageInfo> {
        self.build(args, &mut observe, cancel).await.map(ImageInfo::from)
    }

    #[doc(hidden)]
    pub async fn build(
        &self,
        args: BuildArgs,
        observe: &mut (dyn FnMut(BuildEvent) + Send),
        cancel: impl Future<Output = ()>,
    ) -> Result<message::ImageInfo> {
        let mut cancel = pin!(cancel);
        let _turn = take_turn(format!("{args:?}"), &mut cancel).await?;
        let inputs = args.clone();
        let read = tokio::task::spawn_blocking(move || read_inputs(&inputs));
        let (dockerfile, context) = read.await.map_err(Fault::internal)??;
        let mut builder = Builder {
            args: &args,
            plan: &Plan::new(&dockerfile, &args.build_args, args.target.as_deref())?,
            context: Arc::new(context),
            resources: Resources::new(self.clone(), args.name.as_deref().unwrap_or_default()),
            stage: 0,
            built: BTreeMap::new(),
            observe,
        };
        let outcome = unless_cancelled(cancel, builder.build()).await;
        let _ = tokio::time::timeout(CLEAR_TIMEOUT, builder.resources.clear()).await;
        outcome
    }
}

impl BuildArgs {
    /// Finds all that is wrong with the Dockerfile's text, without a node.
    pub(crate) fn check(&self) -> Result<()> {
        let (dockerfile, _) = read_inputs(self)?;
        Plan::new(&dockerfile, &self.build_args, self.target.as_deref()).map(drop)
    }
}

struct Builder<'a> {
    args: &'a BuildArgs,
    plan: &'a Plan<'a>,
    /// The one that is being built.
    stage: usize,
    context: Arc<Context>,
    resources: Resources,
    built: BTreeMap<usize, State>,
    observe: &'a mut (dyn FnMut(BuildEvent) + Send),
}

impl Builder<'_> {
    async fn build(&mut self) -> Result<message::ImageInfo> {
        if let Some(name) = &self.args.name {
            self.resources.check_name(name).await?;
        }
        let mut pending: Vec<_> = self.plan.stages.iter().rev().copied().collect();
        while let Some(index) = pending.pop() {
            if !self.built.contains_key(&index) {
                let missing = self.try_stage(index).await?;
                pending.extend(missing.into_iter().flat_map(|first| [index, first]));
            }
        }
        let (_, State { snapshot, config, .. }) = self.built.pop_last().expect("a plan has its target");
        let name = self.args.name.clone().unwrap_or_else(|| {
            let digest = Key::new("image").add_all(&snapshot.layers).add(format!("{config:?}")).to_hex();
            format!("{BUILD_CACHE_PREFIX}image-{digest}")
        });
        self.resources.publish(&snapshot, name, config).await
    }

    /// Builds it, or else gives a stage that must come first.
    async fn try_stage(&mut self, index: usize) -> Result<Option<usize>> {
        let (plan, stage) = (self.plan, &self.plan.dockerfile.stages[index]);
        let unbuilt = |built: &BTreeMap<_, _>, needs: Vec<usize>| {
            needs.into_iter().find(|need| !built.contains_key(need))
        };
        if let Some(first) = unbuilt(&self.built, plan.needs(index, &[])?) {
            return Ok(Some(first));
        }
        (self.observe)(BuildEvent::Step { line: stage.line, text: &stage.text });
        let mut state = self.origin(&plan.base(index)?).await.map_err(|error| on_line(stage.line, error))?;
        let triggers = state.config.on_build.take().into_iter().flatten();
        let triggers =
            triggers.map(|text| Ok(Step::of_trigger(&text, stage.line)?)).collect::<Result<Vec<_>>>()?;
        if let Some(first) = unbuilt(&self.built, plan.needs(index, &triggers)?) {
            return Ok(Some(first));
        }

        self.stage = index;
        let mut has_own_cmd = false;
        for step in triggers.iter().chain(&stage.steps) {
            (self.observe)(BuildEvent::Step { line: step.line, text: &step.text });
            match step.instruction {
                Instruction::Cmd(_) => has_own_cmd = true,
                // The base's CMD was meant for the base's ENTRYPOINT.
                Instruction::Entrypoint(_) if !has_own_cmd => state.config.cmd = None,
                _ => {}
            }
            state = self.retry(&state, step).await.map_err(|error| on_line(step.line, error))?;
        }
        self.built.insert(index, state);
        Ok(None)
    }

    /// The files of the stage or the image that a step names, if it names one.
    async fn files_of(&mut self, from: Option<&Word>) -> Result<Option<Snapshot>> {
        let Some(from) = from else { return Ok(None) };
        Ok(Some(self.origin(&self.plan.origin(self.stage, 0, from)?).await?.snapshot))
    }

    async fn origin(&mut self, origin: &Origin) -> Result<State> {
        match origin {
            Origin::Stage(index) => Ok(self.built[index].clone()),
            Origin::Image(name) => {
                let name = self.args.aliases.get(same_image(name)).unwrap_or(name);
                self.resources
                    .base(name, self.args.pull)
                    .await
                    .map(|(files, config)| State::new(files, config))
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
                Err(error) => {
                    let error = self.resources.cause_of(error).await;
                    losses.count(self.resources.client(), error)?;
                }
            }
            self.resources.stop_sandbox().await?;
            (self.observe)(BuildEvent::Step { line: step.line, text: &step.text });
        }
    }

    async fn step(&mut self, state: &mut State, step: &Step) -> Result<()> {
        match &step.instruction {
            Instruction::Run(program, options) => self.run(state, state.argv(program), None, options).await?,
            Instruction::RunScript(script, options) => self.run_script(state, script, options).await?,
            Instruction::Copy(copy) => self.copy(state, copy).await?,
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
                set(&mut state.variables, pairs.clone());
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
            Instruction::Volume(paths) => {
                let paths = paths.iter().map(|path| state.expand(path)).collect::<Result<Vec<_>>>()?;
                if paths.iter().any(String::is_empty) {
                    return Err(refused("a VOLUME cannot be empty".into()));
                }
                let volumes = state.config.volumes.get_or_insert_default();
                volumes.extend(paths);
                volumes.sort();
                volumes.dedup();
            }
            Instruction::StopSignal(signal) => {
                let signal = state.expand(signal)?;
                dsec_proto::process::signal_number(&signal).map_err(refused)?;
                state.config.stop_signal = Some(signal);
            }
            Instruction::HealthCheck(check) => state.config.health_check = Some(check.clone().into()),
            Instruction::OnBuild(text) => state.config.on_build.get_or_insert_default().push(text.clone()),
            Instruction::Maintainer => {}
        }
        Ok(())
    }

    fn declare(&self, state: &mut State, Arg { name, default }: &Arg) -> Result<()> {
        let value = match (get(&self.args.build_args, name), default) {
            (Some(given), _) => Some(given.to_owned()),
            (None, Some(default)) => Some(state.expand(default)?),
            (None, None) => get(&self.plan.globals, name).map(str::to_owned),
        };
        set(&mut state.variables, value.map(|value| Pair::new(name, value)));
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

/// Replaces `$NAME`, `${NAME:-default}` and their kin, as in a heredoc.
pub fn expand_variables<'a>(
    text: &str,
    value_of: impl Fn(&str) -> Option<&'a str>,
) -> std::result::Result<String, String> {
    Word::parse_body(text)?.expand(&value_of)
}

/// Waits until no other task of this process is doing `work`.
pub async fn take_turn(work: String, cancel: impl Future<Output = ()>) -> Result<OwnedMutexGuard<()>> {
    unless_cancelled(cancel, async { Ok(turn::wait_for(work).await) }).await
}

pub async fn unless_cancelled<T>(
    cancel: impl Future<Output = ()>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let cancelled = async {
        cancel.await;
        Err(Fault::new(Code::Cancelled, "the build was cancelled").into())
    };
    future::or(cancelled, work).await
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
    let text = args.dockerfile_text.clone().map_or_else(|| read(path), |text| Ok(text.into()));
    let dockerfile = Dockerfile::parse(&text.map_err(|error| unreadable(path, error))?)?;

    let lists = [path.with_added_extension("dockerignore"), root.join(".dockerignore")];
    let Some(list) = lists.iter().find(|list| list.exists()) else {
        return Ok((dockerfile, Context { root, ignore: Ignore::default() }));
    };
    let rules = read(list).map_err(|error| unreadable(list, error))?;
    let ignore = Ignore::parse(&String::from_utf8_lossy(&rules));
    let ignore = ignore.map_err(|reason| Fault::invalid(format!("{}: {reason}", list.display())))?;
    Ok((dockerfile, Context { root, ignore }))
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is over the limit of {MAX_FILE_BYTES} bytes")));
    }
    Ok(bytes)
}
