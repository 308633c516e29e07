//! The steps of a build, which all run in one sandbox. A client's texts reach our scripts only as arguments.

use dsec_proto::DEFAULT_PATH;
use dsec_proto::limits::within;
use dsec_proto::message::{
    Create, Done, Exec, ImageInfo, JobOptions, MakeFolder, PackDiff, Pair, RemoveFile, Status, Upload,
    check_env,
};
use dsec_sdk::wire::expand_variables;
use dsec_sdk::{Client, JobEvent};
use hyper::StatusCode;

use super::lease::Lease;
use super::log::Log;
use super::shelf;
use super::steps::{Copy, Step};
use crate::e2b::error::{Error, Result};
use crate::e2b::instance::{TAIL_BYTES, tail};
use crate::e2b::network::Egress;
use crate::e2b::template::Template;
use crate::e2b::transfer::{self, ROOT};
use crate::e2b::users::{User, join};

/// Every template that is built from an image has this one, and the SDKs count on that.
const DEFAULT_USER: &str = "user";

/// The node's limit. Each `a=$a$a` doubles a variable.
const MAX_ENV_BYTES: usize = 1 << 20;

const ADD_USER: &str = r#"
    id -u -- "$1" >/dev/null 2>&1 && exit
    if command -v useradd >/dev/null; then useradd -m -s /bin/bash -- "$1"; else adduser -D -s /bin/bash -- "$1"; fi
"#;

/// It takes effect if the image has sudo, or a step installs it.
const ALLOW_SUDO: &str = r#"
    mkdir -p /etc/sudoers.d
    echo "$1 ALL=(ALL:ALL) NOPASSWD: ALL" >/etc/sudoers.d/e2b
    chmod 440 /etc/sudoers.d/e2b
"#;

/// Where a step's files are unpacked.
const STAGING: &str = "/.e2b-copy";

/// Takes a source, a target and perhaps a mode. As in a Dockerfile, a folder stands for what is in it.
const PLACE: &str = r#"
    [ -z "$3" ] || [ -L "$1" ] || chmod -R "$3" "$1"
    shopt -s dotglob nullglob
    if [ -d "$1" ] && [ ! -L "$1" ]; then sources=("$1"/*); else sources=("$1"); fi
    [ ${#sources[@]} = 0 ] || printf '%s\0' "${sources[@]}" | xargs -0 bash -c 'cp -af "$@" "$0"' "$2"
"#;

pub struct Builder<'a> {
    client: &'a Client,
    sandbox: Lease,
    /// With its configuration so far.
    pub template: Template,
    pub log: &'a mut Log,
}

impl<'a> Builder<'a> {
    pub async fn start(client: &'a Client, template: Template, log: &'a mut Log) -> Result<Self> {
        let request = Create { network_rules: Egress::default().rules()?, ..template.create() };
        Ok(Self { client, sandbox: Lease::create(client, request).await?, template, log })
    }

    /// Makes of an image what E2B's templates start as.
    pub async fn provision(&mut self) -> Result<()> {
        self.administer(ADD_USER, &[DEFAULT_USER]).await?;
        self.administer(ALLOW_SUDO, &[DEFAULT_USER]).await?;
        (self.template.config.user, self.template.config.workdir) = (Some(DEFAULT_USER.into()), None);
        Ok(())
    }

    pub async fn step(&mut self, step: &Step) -> Result<()> {
        match step {
            Step::Run { script, user } => {
                let config = &self.template.config;
                let (env, cwd) = (config.env.clone(), config.workdir.clone());
                let user = Some(user.as_deref().unwrap_or(self.user()).into());
                self.execute(Exec {
                    argv: Some(self.template.shell(script)),
                    env,
                    cwd,
                    user,
                    ..Exec::default()
                })
                .await?;
            }
            Step::Copy(copy) => self.copy(copy).await?,
            Step::Env(pairs) => self.set_variables(pairs)?,
            Step::Workdir(path) => {
                let path = self.absolute(path).await?;
                self.make_folder(&path, self.user()).await?;
                self.template.config.workdir = Some(path);
            }
            Step::User(user) => {
                if !user.contains(':') && user.parse::<u32>().is_err() {
                    self.administer(ADD_USER, &[user]).await?;
                }
                self.template.config.user = Some(user.clone());
            }
        }
        Ok(())
    }

    pub async fn pack(self, name: String) -> Result<Template> {
        let config = Some(self.template.labelled_config());
        let request = PackDiff { sandbox: self.sandbox.id().into(), name, config, ..PackDiff::default() };
        Ok(self.client.ask::<ImageInfo>(request).await?.into())
    }

    fn user(&self) -> &str {
        self.template.config.user.as_deref().unwrap_or(ROOT)
    }

    /// A value may use earlier variables, and runs no command.
    fn set_variables(&mut self, pairs: &[Pair]) -> Result<()> {
        for Pair { name, value } in pairs {
            let pair = Pair::new(name, self.expand(value)?);
            let env = &mut self.template.config.env;
            env.retain(|old| old.name != *name);
            env.push(pair);
            let bytes = env.iter().map(|pair| pair.name.len() + pair.value.len()).sum();
            within("the size of all variables in bytes", bytes, 0..=MAX_ENV_BYTES)?;
        }
        Ok(check_env(&self.template.config.env)?)
    }

    fn expand(&self, text: &str) -> Result<String> {
        let set = |name: &str| self.template.config.env.iter().rfind(|pair| pair.name == name);
        let value_of = |name: &str| {
            set(name).map(|pair| pair.value.as_str()).or((name == "PATH").then_some(DEFAULT_PATH))
        };
        expand_variables(text, value_of).map_err(Error::invalid)
    }

    async fn copy(&mut self, Copy { files, source, target, owner, mode }: &Copy) -> Result<()> {
        let missing = || Error::invalid("the step's files have not been uploaded");
        let (_holder, mut tar) = shelf::open(self.client, files).await?.ok_or_else(missing)?;
        let owner = owner.as_deref().unwrap_or(self.user()).to_owned();
        self.make_folder(STAGING, &owner).await?;
        let (sandbox, user) = (self.sandbox.id().into(), Some(ROOT.into()));
        let request = Upload { sandbox, path: STAGING.into(), user, extracts: true, ..Upload::default() };
        transfer::write(self.client, Upload { owner: Some(owner.clone()), ..request }, &mut tar).await?;

        // The client has matched the wildcards, and sent only what they select.
        let fixed = source.split('/').take_while(|part| !part.contains(['*', '?', '[', '{']));
        let source = format!("{STAGING}{}", join("/", &fixed.collect::<Vec<_>>().join("/")));
        let is_folder = self.sandbox.stat(&source).await?.mode & libc::S_IFMT == libc::S_IFDIR;
        let (names_folder, target) = (is_folder || target.ends_with('/'), self.absolute(target).await?);
        self.make_folder(&join(&target, if names_folder { "." } else { ".." }), &owner).await?;
        self.administer(PLACE, &[&source, &target, mode.as_deref().unwrap_or_default()]).await?;
        let staging =
            RemoveFile { sandbox: self.sandbox.id().into(), path: STAGING.into(), user: Some(ROOT.into()) };
        Ok(self.client.ask::<Done>(staging).await.map(drop)?)
    }

    async fn absolute(&self, path: &str) -> Result<String> {
        let path = self.expand(path)?;
        match &self.template.config.workdir {
            Some(workdir) if !path.starts_with('~') => Ok(join(workdir, &path)),
            _ => User::new(self.client, self.sandbox.id(), self.user()).resolve(&path).await,
        }
    }

    async fn make_folder(&self, path: &str, owner: &str) -> Result<()> {
        let (sandbox, user, owner) = (self.sandbox.id().into(), Some(ROOT.into()), Some(owner.into()));
        match self
            .client
            .ask::<Done>(MakeFolder { sandbox, path: path.into(), user, owner })
            .await
            .map_err(Error::from)
        {
            Err(error) if error.status != StatusCode::CONFLICT => Err(error),
            _ => Ok(()),
        }
    }

    /// Runs one of our scripts as root.
    async fn administer(&mut self, script: &str, arguments: &[&str]) -> Result<()> {
        let argv =
            ["/bin/bash", "-ec", script, "e2b"].iter().chain(arguments).map(|&word| word.into()).collect();
        let (env, user) = (vec![Pair::new("PATH", DEFAULT_PATH)], Some(ROOT.into()));
        self.execute(Exec { argv: Some(argv), env, user, cwd: Some("/".into()), ..Exec::default() }).await
    }

    async fn execute(&mut self, command: Exec) -> Result<()> {
        let (mut job, mut last) = (self.sandbox.run_job(command, JobOptions::default()).await?, Vec::new());
        let exit = loop {
            match job.next_event().await? {
                JobEvent::Output(output) => {
                    self.log.output(&output.data);
                    last.extend(output.data);
                    last.drain(..last.len().saturating_sub(TAIL_BYTES));
                }
                JobEvent::End(end) => {
                    break end.exit.ok_or_else(|| Error::of_platform("a command has no exit"))?;
                }
            }
        };
        match (exit.status, exit.exit_code) {
            (Status::Exited, 0) => Ok(()),
            (Status::OutOfMemory, _) => Err(Error::invalid("the command ran out of memory")),
            (_, code) => Err(Error::invalid(format!("the command exited with {code}: {}", tail(&last)))),
        }
    }
}
