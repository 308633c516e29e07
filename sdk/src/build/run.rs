//! `RUN` and `WORKDIR`.

use std::collections::{BTreeSet, VecDeque};

use dsec_proto::message::Create;

use super::dockerfile::Network;
use super::key::Key;
use super::lines::first_word;
use super::state::State;
use super::{BuildEvent, Builder, blame_path};
use crate::args::Command;
use crate::error::{BuildFailure, Result};
use crate::info::{Exit, Status};
use crate::process::Event;
use crate::sandbox::Sandbox;

/// How much of a failed command's output its error has.
const TAIL_BYTES: usize = 8 * 1024;

/// In memory, and so in no layer.
const SCRIPT_PATH: &str = "/dev/shm/.dsec-script";

impl Builder<'_> {
    pub(super) async fn run(
        &mut self,
        state: &mut State,
        argv: Vec<String>,
        script: Option<&str>,
        network: Network,
    ) -> Result<()> {
        let network_rules =
            if network == Network::None { Vec::new() } else { self.args.network_rules.clone() };
        let request = Create { env: state.environment(), network_rules, ..working_context(state) };
        let mut key = key("RUN", &request);
        key.add_all(&argv)
            .add_all(script)
            .add_all(request.env.iter().flat_map(|pair| [&pair.name, &pair.value]));
        // With other rules the same command may fetch other files, or none.
        let rules = request.network_rules.iter().map(|rule| format!("{}={}", rule.target, rule.allow));
        for rule in rules.collect::<BTreeSet<_>>() {
            key.add(rule);
        }
        if self.reuse(state, &key).await? {
            return Ok(());
        }
        let sandbox = self.resources.start(&state.snapshot, request).await.map_err(blame_path)?;
        if let Some(script) = script {
            sandbox.write_file(SCRIPT_PATH, script.as_bytes(), Some(0o755)).await?;
        }
        self.execute(&sandbox, argv).await?;
        state.snapshot = self.resources.commit(&sandbox, &state.snapshot, &key).await?;
        Ok(())
    }

    /// Runs the interpreter that the first line names, as the kernel would.
    pub(super) async fn run_script(
        &mut self,
        state: &mut State,
        script: &str,
        network: Network,
    ) -> Result<()> {
        let (interpreter, argument) =
            first_word(script.lines().next().unwrap_or_default().trim_start_matches("#!"));
        let argv = [interpreter, argument, SCRIPT_PATH].into_iter().filter(|word| !word.is_empty());
        self.run(state, argv.map(str::to_owned).collect(), Some(script), network).await
    }

    /// A sandbox makes its own working directory, for its user.
    pub(super) async fn make_workdir(&mut self, state: &mut State) -> Result<()> {
        let key = key("WORKDIR", &working_context(state));
        if !self.reuse(state, &key).await? {
            let sandbox =
                self.resources.start(&state.snapshot, working_context(state)).await.map_err(blame_path)?;
            state.snapshot = self.resources.commit(&sandbox, &state.snapshot, &key).await?;
        }
        Ok(())
    }

    async fn execute(&mut self, sandbox: &Sandbox, argv: Vec<String>) -> Result<()> {
        let process = sandbox.start(Command::new(argv)).await?;
        process.close_stdin().await?;
        let mut tail = VecDeque::new();
        loop {
            match process.next_event().await? {
                Event::Stdout(bytes) | Event::Stderr(bytes) => {
                    (self.observe)(BuildEvent::Output(&bytes));
                    tail.extend(bytes);
                    tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
                }
                Event::Exit(Exit { code: 0, status: Status::Exited, .. }) => return Ok(()),
                Event::Exit(exit) => return Err(failure(exit, tail.into(), hindrance(sandbox).await).into()),
            }
        }
    }
}

fn working_context(state: &State) -> Create {
    Create { workdir: state.config.workdir.clone(), user: state.config.user.clone(), ..Create::default() }
}

fn key(kind: &str, request: &Create) -> Key {
    let mut key = Key::new(kind);
    key.add_all(&request.workdir).add_all(&request.user);
    key
}

/// What a failed command may have lacked of the network.
async fn hindrance(sandbox: &Sandbox) -> Option<String> {
    let info = sandbox.info().await.ok()?;
    if !info.network_rules.values().any(|allow| *allow) {
        return Some("it had no network, as no rule allowed any".into());
    }
    if let Some(warning) = info.warnings.into_iter().next() {
        return Some(warning);
    }
    let refusals = sandbox.trajectory().next_step().await.ok()??.refusals;
    let first = refusals.iter().find(|refusal| matches!(refusal.kind, "connection" | "lookup"))?;
    Some(format!("its network rules refused {}", first.target))
}

fn failure(exit: Exit, output: Vec<u8>, hindrance: Option<String>) -> BuildFailure {
    let reason = match (exit.status, hindrance) {
        (Status::OutOfMemory, _) => "RUN ran out of memory".to_owned(),
        (_, Some(hindrance)) => format!("RUN exited with {} ({hindrance})", exit.code),
        (_, None) => format!("RUN exited with {}", exit.code),
    };
    BuildFailure { line: 0, reason, exit_code: Some(exit.code), output }
}
