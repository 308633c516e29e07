//! `dsec iam`.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use dsec_proto::message::{
    CreateToken, Done, ListProjects, ListTokens, Project, Quota, RemoveProject, RevokeToken, SetProject,
    Token,
};
use dsec_sdk::Client;
use serde_json::json;

use crate::nodes::collect;
use crate::{examples, output};

/// Far above any cluster, and small enough to be exact.
const MAX_LIMIT: f64 = 1e12;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Make, change, list and remove projects
    #[command(subcommand, after_help = examples::PROJECT)]
    Project(ProjectCommand),
    /// Make, list and revoke tokens
    #[command(subcommand, after_help = examples::TOKEN)]
    Token(TokenCommand),
}

#[derive(Debug, clap::Subcommand)]
pub enum ProjectCommand {
    /// Make a project
    #[command(after_help = examples::PROJECT_CREATE)]
    Create(Limits),
    /// Change the limits that are given, and keep the others
    #[command(after_help = examples::PROJECT_SET)]
    Set(Limits),
    /// List projects, with what each uses of its quota
    #[command(alias = "list", after_help = examples::PROJECT_LS)]
    Ls(Format),
    /// Remove a project that has no sandboxes, with its tokens
    #[command(alias = "remove", after_help = examples::PROJECT_RM)]
    Rm {
        /// Its path, such as lab or lab/rl
        name: String,
    },
}

#[derive(Debug, clap::Subcommand)]
pub enum TokenCommand {
    /// Print a new token. It cannot be shown again
    #[command(after_help = examples::TOKEN_CREATE)]
    Create {
        /// The project that it acts as, such as lab or lab/rl
        project: String,
        /// What it is for
        #[arg(long)]
        note: Option<String>,
    },
    /// List tokens
    #[command(alias = "list", after_help = examples::TOKEN_LS)]
    Ls(Format),
    /// End a token, its connections, and the tokens that were made with it
    #[command(after_help = examples::TOKEN_REVOKE)]
    Revoke {
        /// Its id, or the token itself
        id: String,
    },
}

#[derive(Debug, clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, clap::Args)]
pub struct Limits {
    /// Its path, such as lab or lab/rl
    name: String,
    /// Sandboxes at once, or `none` for no limit of its own
    #[arg(long, value_name = "N", value_parser = |text: &str| limit(text, 1.0))]
    sandboxes: Option<Limit>,
    /// The sum of their CPU limits
    #[arg(long, value_name = "CORES", value_parser = |text: &str| limit(text, 1000.0))]
    cpu: Option<Limit>,
    /// The sum of their memory limits
    #[arg(long, value_name = "MIB", value_parser = |text: &str| limit(text, 1.0))]
    memory_mb: Option<Limit>,
    /// GPUs at once
    #[arg(long, value_name = "N", value_parser = |text: &str| limit(text, 1.0))]
    gpus: Option<Limit>,
    /// Creates a second, at each gateway
    #[arg(long, value_name = "N", value_parser = |text: &str| limit(text, 1000.0))]
    create_rate: Option<Limit>,
    /// What its durable checkpoints take in the store
    #[arg(long, value_name = "MIB", value_parser = |text: &str| limit(text, 1.0))]
    checkpoints_mb: Option<Limit>,
    /// Refuse every network rule that allows something, in the projects beneath it too
    #[arg(long, value_name = "BOOL")]
    offline: Option<bool>,
}

#[derive(Clone, Copy, Debug)]
struct Limit(Option<u64>);

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the range was checked")]
fn limit(text: &str, scale: f64) -> Result<Limit> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(Limit(None));
    }
    let is_fit = |number: &f64| (0.0..=MAX_LIMIT).contains(number) && (scale > 1.0 || number.fract() == 0.0);
    let kind = if scale > 1.0 { "a number" } else { "a whole number" };
    let number = text
        .trim()
        .parse()
        .ok()
        .filter(is_fit)
        .with_context(|| format!("expected {kind} with no unit, or none"))?;
    Ok(Limit(Some((number * scale).round() as u64)))
}

impl Limits {
    fn over(self, old: &Quota, is_new: bool) -> SetProject {
        let or = |given: Option<Limit>, old| given.map_or(old, |Limit(limit)| limit);
        let quota = Quota {
            sandboxes: or(self.sandboxes, old.sandboxes),
            cpu_millis: or(self.cpu, old.cpu_millis),
            memory_mb: or(self.memory_mb, old.memory_mb),
            creates_per_1000_s: or(self.create_rate, old.creates_per_1000_s),
            checkpoints_mb: or(self.checkpoints_mb, old.checkpoints_mb),
            gpus: or(self.gpus, old.gpus),
        };
        SetProject { name: self.name, quota: quota.into(), is_new, is_offline: self.offline }
    }
}

pub async fn run(command: Command) -> Result<()> {
    let client = Client::from_env().await?;
    let change: dsec_proto::Body = match command {
        Command::Project(ProjectCommand::Create(limits)) => limits.over(&Quota::default(), true).into(),
        Command::Project(ProjectCommand::Set(limits)) => {
            let old = collect::<Project>(&client, ListProjects {})
                .await?
                .into_iter()
                .find(|old| old.name == limits.name);
            limits.over(&old.unwrap_or_default().quota, false).into()
        }
        Command::Project(ProjectCommand::Rm { name }) => RemoveProject { name }.into(),
        Command::Project(ProjectCommand::Ls(format)) => {
            return show_projects(&collect(&client, ListProjects {}).await?, &format);
        }
        Command::Token(TokenCommand::Revoke { id }) => RevokeToken { id }.into(),
        Command::Token(TokenCommand::Ls(format)) => {
            return show_tokens(collect(&client, ListTokens {}).await?, &format);
        }
        Command::Token(TokenCommand::Create { project, note }) => {
            return output::lines(
                client.link().await?.ask::<Token>(CreateToken { project, note }).await?.secret,
            );
        }
    };
    client.link().await?.ask::<Done>(change).await?;
    Ok(())
}

fn show_projects(projects: &[Project], format: &Format) -> Result<()> {
    let thousandths = |value: u64| value as f64 / 1000.0;
    if format.json {
        return output::json(projects.iter().map(|Project { name, quota, used, is_offline }| {
            let used = used.clone().unwrap_or_default();
            json!({
                "name": name,
                "offline": is_offline,
                "quota": {
                    "sandboxes": quota.sandboxes,
                    "cpu_cores": quota.cpu_millis.map(thousandths),
                    "memory_mb": quota.memory_mb,
                    "creates_per_second": quota.creates_per_1000_s.map(thousandths),
                    "checkpoints_mb": quota.checkpoints_mb,
                    "gpus": quota.gpus,
                },
                "used": {
                    "sandboxes": used.sandboxes,
                    "cpu_cores": thousandths(used.cpu_millis),
                    "memory_mb": used.memory_mb,
                    "gpus": used.gpus,
                },
            })
        }));
    }
    let row = |Project { name, quota, used, is_offline }: &Project| {
        let used = used.clone().unwrap_or_default();
        let share = |used: u64, limit: Option<u64>, scale: f64| match limit {
            Some(limit) => format!("{} of {}", used as f64 / scale, limit as f64 / scale),
            None => (used as f64 / scale).to_string(),
        };
        [
            if *is_offline { format!("{name} (offline)") } else { name.clone() },
            share(used.sandboxes, quota.sandboxes, 1.0),
            share(used.cpu_millis, quota.cpu_millis, 1000.0),
            share(used.memory_mb, quota.memory_mb, 1.0),
            quota.creates_per_1000_s.map_or("-".into(), |rate| thousandths(rate).to_string()),
            quota.checkpoints_mb.map_or("-".into(), |limit| limit.to_string()),
            share(used.gpus, quota.gpus, 1.0),
        ]
    };
    output::table(
        ["PROJECT", "SANDBOXES", "CORES", "MEMORY (MiB)", "CREATES/S", "CHECKPOINTS (MiB)", "GPUS"],
        projects.iter().map(row),
    )
}

fn show_tokens(mut tokens: Vec<Token>, format: &Format) -> Result<()> {
    tokens.sort_by_key(|token| (token.project.clone(), token.created_unix_s, token.id.clone()));
    if format.json {
        return output::json(tokens.iter().map(|Token { id, project, note, created_unix_s, issuer, .. }| {
            json!({ "id": id, "project": project, "note": note, "created_unix_s": created_unix_s, "issuer": issuer })
        }));
    }
    let row = |Token { id, project, note, created_unix_s, issuer, .. }| {
        let created = output::ago(UNIX_EPOCH + Duration::from_secs(created_unix_s));
        [id, project, created, issuer.unwrap_or_else(|| "operator".into()), note.unwrap_or_default()]
    };
    output::table(["ID", "PROJECT", "CREATED", "MADE BY", "NOTE"], tokens.into_iter().map(row))
}
