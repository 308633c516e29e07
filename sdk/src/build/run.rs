//! `RUN` and `WORKDIR`.

use std::collections::{BTreeSet, VecDeque};

use dsec_proto::message::{Create, Pair, SystemOptions};

use super::dockerfile::RunOptions;
use super::key::Key;
use super::lines::first_word;
use super::mounts::Mounts;
use super::redact::Redactor;
use super::state::{State, set};
use super::{BuildEvent, Builder, blame_path, hindrance};
use crate::args::Command;
use crate::error::{BuildFailure, Result};
use crate::info::{Exit, Status};
use crate::process::Event;
use crate::sandbox::Sandbox;

/// How much of a failed command's output its error has.
const TAIL_BYTES: usize = 8 * 1024;

/// In memory, and so in no layer.
const SCRIPT_PATH: &str = "/dev/shm/.dsec-script";

/// Build arguments that reach each `RUN` with no `ARG`, in both cases, and that are in no key.
const PROXIES: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

impl Builder<'_> {
    pub(super) async fn run(
        &mut self,
        state: &mut State,
        argv: Vec<String>,
        script: Option<&str>,
        options: &RunOptions,
    ) -> Result<()> {
        let network_rules = if options.is_offline { Vec::new() } else { self.args.network_rules.clone() };
        let mut request = Create { env: state.variables.clone(), network_rules, ..working_context(state) };
        let mut key = key("RUN", &request);
        key.add_all(&argv)
            .add_all(script)
            .add_all(request.env.iter().flat_map(|pair| [&pair.name, &pair.value]));
        // With other rules the same command may fetch other files, or none.
        let rules = request.network_rules.iter().map(|rule| format!("{}={}", rule.target, rule.allow));
        for rule in rules.collect::<BTreeSet<_>>() {
            key.add(rule);
        }
        if !self.args.extra_hosts.is_empty() {
            key.add_all(self.args.extra_hosts.iter().flat_map(|pair| [&pair.name, &pair.value]));
            let extra_hosts = Some(self.args.extra_hosts.clone());
            request.system = Some(SystemOptions { extra_hosts, ..SystemOptions::default() }.into());
        }
        let mut mounts = self.plan_mounts(state, &options.mounts, &mut key).await?;
        if self.reuse(state, &key).await? {
            return Ok(());
        }
        for Pair { name, value } in
            self.args.build_args.iter().filter(|it| PROXIES.contains(&&*it.name.to_lowercase()))
        {
            set(
                &mut request.env,
                [name.to_lowercase(), name.to_uppercase()].map(|name| Pair::new(name, value)),
            );
        }
        self.gather_mounts(&mut mounts).await?;
        let sandbox = self.resources.start(&state.snapshot, request).await.map_err(blame_path)?;
        mounts.copy_into(&sandbox).await?;
        if let Some(script) = script {
            sandbox.write_file(SCRIPT_PATH, script.as_bytes(), Some(0o755)).await?;
        }
        self.execute(&sandbox, argv, &mounts).await?;
        mounts.clear(&sandbox, &mut self.resources).await?;
        state.snapshot = self.resources.commit(&sandbox, &state.snapshot, &key).await?;
        Ok(())
    }

    /// Runs the interpreter that the first line names, as the kernel would.
    pub(super) async fn run_script(
        &mut self,
        state: &mut State,
        script: &str,
        options: &RunOptions,
    ) -> Result<()> {
        let (interpreter, argument) =
            first_word(script.lines().next().unwrap_or_default().trim_start_matches("#!"));
        let argv = [interpreter, argument, SCRIPT_PATH].into_iter().filter(|word| !word.is_empty());
        self.run(state, argv.map(str::to_owned).collect(), Some(script), options).await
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

    async fn execute(&mut self, sandbox: &Sandbox, argv: Vec<String>, mounts: &Mounts) -> Result<()> {
        let (mut command, secrets) = (Command::new(argv), &self.args.secrets.0);
        mounts.add_to(&mut command.request);
        // The node's journal would keep the output as it is.
        command.request.max_output_bytes = (!secrets.is_empty()).then_some(0);
        let process = sandbox.start(command).await.map_err(blame_path)?;
        process.close_stdin().await?;
        let [mut stdout, mut stderr] = [(); 2].map(|()| Redactor::new(secrets.values().map(Vec::as_slice)));
        let mut tail = VecDeque::new();
        loop {
            let (bytes, exit) = match process.next_event().await? {
                Event::Stdout(bytes) => (stdout.push(&bytes), None),
                Event::Stderr(bytes) => (stderr.push(&bytes), None),
                Event::Exit(exit) => ([stdout.finish(), stderr.finish()].concat(), Some(exit)),
            };
            if !bytes.is_empty() {
                (self.observe)(BuildEvent::Output(&bytes));
            }
            tail.extend(bytes);
            tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
            match exit {
                Some(Exit { code: 0, status: Status::Exited, .. }) => return Ok(()),
                Some(exit) => {
                    return Err(failure(exit, tail.into(), hindrance::of_network(sandbox).await).into());
                }
                None => {}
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

fn failure(exit: Exit, output: Vec<u8>, hindrance: Option<String>) -> BuildFailure {
    let reason = match (exit.status, hindrance) {
        (Status::OutOfMemory, _) => "RUN ran out of memory".to_owned(),
        (_, Some(hindrance)) => format!("RUN exited with {} ({hindrance})", exit.code),
        (_, None) => format!("RUN exited with {}", exit.code),
    };
    BuildFailure { exit_code: Some(exit.code), output, ..BuildFailure::at(0, reason) }
}
