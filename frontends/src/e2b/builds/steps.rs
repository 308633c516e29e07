//! What a build is asked to do, checked before any of it is done.

use std::fmt;

use dsec_proto::limits::within;
use dsec_proto::message::Pair;
use serde::Deserialize;
use serde_json::Value;

use super::shelf;
use crate::e2b::error::{Error, Result};
use crate::e2b::json::require_empty;

const MAX_STEPS: usize = 1000;

/// Of the start command, and of the ready command. They are kept with each sandbox.
const MAX_COMMAND_BYTES: usize = 16 * 1024;

/// No step is cached, so each is always forced.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Recipe {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Value,
    steps: Vec<Instruction>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(rename = "force")]
    _force: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Instruction {
    #[serde(rename = "type")]
    kind: String,
    args: Vec<String>,
    files_hash: Option<String>,
    #[serde(rename = "force")]
    _force: Option<bool>,
    /// The client has acted on these three already.
    #[serde(rename = "forceUpload")]
    _force_upload: Option<bool>,
    #[serde(rename = "resolveSymlinks")]
    _resolve_symlinks: Option<bool>,
    #[serde(rename = "gzip")]
    _gzip: Option<bool>,
}

pub struct Plan {
    pub base: Base,
    pub steps: Vec<Step>,
    pub start_command: Option<String>,
    pub ready_command: Option<String>,
}

pub enum Base {
    Image(String),
    Template(String),
}

pub enum Step {
    Run { script: String, user: Option<String> },
    Copy(Copy),
    Env(Vec<Pair>),
    Workdir(String),
    User(String),
}

pub struct Copy {
    /// The tar's name on the shelf.
    pub files: String,
    /// A path in that, which may end in wildcards.
    pub source: String,
    pub target: String,
    pub owner: Option<String>,
    /// In octal.
    pub mode: Option<String>,
}

impl Recipe {
    pub fn check(self) -> Result<Plan> {
        require_empty(
            "fromImageRegistry",
            &self.from_image_registry,
            "nodes pull with their own credentials",
        )?;
        within("the number of steps", self.steps.len(), 0..=MAX_STEPS)?;
        let [start_command, ready_command] =
            [self.start_cmd, self.ready_cmd].map(|it| it.filter(|it| !it.is_empty()));
        for command in start_command.iter().chain(&ready_command) {
            within("the size of startCmd or readyCmd in bytes", command.len(), 0..=MAX_COMMAND_BYTES)?;
        }
        let base = match (self.from_image, self.from_template) {
            (Some(image), None) => Base::Image(image),
            (None, Some(template)) => Base::Template(template),
            _ => return Err(Error::invalid("give either fromImage or fromTemplate")),
        };
        let steps = self.steps.iter().map(Instruction::check).collect::<Result<_>>()?;
        Ok(Plan { base, steps, start_command, ready_command })
    }
}

impl Instruction {
    fn check(&self) -> Result<Step> {
        let optional = |index: usize| self.args.get(index).filter(|text| !text.is_empty()).cloned();
        Ok(match (self.kind.to_ascii_uppercase().as_str(), &self.args[..]) {
            ("RUN", [script] | [script, _]) => Step::Run { script: script.clone(), user: optional(1) },
            ("WORKDIR", [path]) => Step::Workdir(path.clone()),
            ("USER", [user]) => Step::User(user.clone()),
            ("ENV", all) if all.len() % 2 == 0 => {
                Step::Env(all.chunks(2).map(|pair| Pair::new(&pair[0], &pair[1])).collect())
            }
            ("COPY", [source, target, rest @ ..]) if rest.len() <= 2 => {
                let (files, mode) =
                    (shelf::files(self.files_hash.as_deref().unwrap_or_default())?, optional(3));
                if mode.as_ref().is_some_and(|mode| mode.contains(|digit| !matches!(digit, '0'..='7'))) {
                    return Err(Error::invalid("the mode of a COPY is a number in octal"));
                }
                Step::Copy(Copy {
                    files,
                    source: source.clone(),
                    target: target.clone(),
                    owner: optional(2),
                    mode,
                })
            }
            (kind, all) => {
                let why = format!("there is no step {kind:.64} with {} arguments", all.len());
                return Err(Error::unsupported("steps", &why));
            }
        })
    }
}

/// For the log. The values of variables are left out.
impl fmt::Display for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Run { script, .. } => write!(formatter, "RUN {script}"),
            Self::Copy(Copy { source, target, .. }) => write!(formatter, "COPY {source} {target}"),
            Self::Workdir(path) => write!(formatter, "WORKDIR {path}"),
            Self::User(user) => write!(formatter, "USER {user}"),
            Self::Env(pairs) => {
                formatter.write_str("ENV")?;
                pairs.iter().try_for_each(|pair| write!(formatter, " {}", pair.name))
            }
        }
    }
}
