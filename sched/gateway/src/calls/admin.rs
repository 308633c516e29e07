//! The calls that manage projects and tokens.
//!
//! A token manages the projects beneath its own, and makes tokens for those and for its own. Each change is decided on
//! this gateway's copy, and written only if etcd has had no other since.

use std::time::UNIX_EPOCH;

use dsec_proto::message::{CreateToken, Done, Project, SetProject, Token};
use dsec_proto::{Body, Call, Code, Fault, Result, project};
use dsec_sched::quota::{Excess, Quota, lineage};

use crate::etcd::{Change, Etcd, Key};
use crate::iam::records::{ProjectRecord, Secret, TokenRecord};
use crate::iam::{Caller, MAX_ISSUERS, State};
use crate::state::Gateway;
use crate::state::options::Members;

const MAX_PROJECTS: usize = 10_000;
const MAX_TOKENS: usize = 100_000;
const MAX_NAME_BYTES: usize = 64;
const MAX_NOTE_BYTES: usize = 256;

pub async fn answer(gateway: &Gateway, caller: &Caller, call: &Call, request: Body) -> Result<Body> {
    let admin = || match &gateway.options.members {
        Members::InEtcd(etcd) => Ok(Admin { gateway, etcd, caller }),
        Members::Listed(_) => {
            Err(Fault::new(Code::Unsupported, "projects and tokens need a gateway with --etcd"))
        }
    };
    let items = match request {
        Body::CreateToken(request) => return admin()?.create_token(*request).await.map(Body::from),
        Body::ListProjects(_) => admin()?.projects().await,
        Body::ListTokens(_) => admin()?.tokens().await,
        Body::SetProject(request) => admin()?.set_project(*request).await.map(|()| Vec::new())?,
        Body::RemoveProject(request) => admin()?.remove_project(&request.name).await.map(|()| Vec::new())?,
        Body::RevokeToken(request) => admin()?.revoke_token(&request.id).await.map(|()| Vec::new())?,
        other => return Err(other.unexpected()),
    };
    for item in items {
        call.send(item).await?;
    }
    Ok(Done {}.into())
}

struct Admin<'a> {
    gateway: &'a Gateway,
    etcd: &'a Etcd,
    caller: &'a Caller,
}

impl Admin<'_> {
    async fn set_project(&self, SetProject { name, quota, is_new, is_offline }: SetProject) -> Result<()> {
        check_name(&name)?;
        self.check_manages(&name)?;
        let quota = Quota::from(&*quota);
        let fresh = getrandom::u32().map_err(Fault::internal)?.into();
        self.change(|state| {
            let incarnation = match (state.incarnation(&name), lineage(&name).nth(1)) {
                (Some(_), _) if is_new => {
                    return Err(Fault::invalid(format!("the project '{name}' exists already")));
                }
                (None, _) if is_new && state.tree.0.len() >= MAX_PROJECTS => {
                    return Err(too_many(MAX_PROJECTS, "projects"));
                }
                (None, parent) if is_new => {
                    parent.map_or(Ok(0), |parent| existing(state, parent)).map(|_| fresh)?
                }
                _ => existing(state, &name)?,
            };
            state.tree.check_change(&name, &quota).map_err(|excess| over_allocated(&name, &excess))?;
            let is_offline = is_offline.unwrap_or(state.offline.contains(&name));
            Ok(vec![Change::put(
                Key::Project(name.clone()),
                &ProjectRecord::new(incarnation, quota, is_offline),
            )])
        })
        .await
    }

    async fn remove_project(&self, name: &str) -> Result<()> {
        self.check_manages(name)?;
        futures_util::future::join_all(self.gateway.nodes.all().iter().map(|node| node.until_polled_anew()))
            .await;
        self.change(|state| {
            existing(state, name)?;
            let problem = match (state.tree.beneath(name).next(), self.gateway.quotas.used(name).sandboxes) {
                _ if name == project::DEFAULT => "it has the shared images".into(),
                (Some((child, _)), _) => format!("the project '{child}' is beneath it"),
                (_, count @ 1..) => format!("it has {count} sandboxes"),
                _ => {
                    let own = state.tokens.iter().filter(|(_, token)| token.project == name);
                    let tokens = own.map(|(id, _)| Change::Delete(Key::Token(id.clone())));
                    return Ok([Change::Delete(Key::Project(name.into()))]
                        .into_iter()
                        .chain(tokens)
                        .collect());
                }
            };
            Err(Fault::invalid(format!("cannot remove the project '{name}': {problem}")))
        })
        .await
    }

    async fn create_token(&self, CreateToken { project, note }: CreateToken) -> Result<Token> {
        if !self.sees(&project) {
            return Err(self.forbidden(&project));
        }
        if note.as_ref().is_some_and(|note| note.len() > MAX_NOTE_BYTES) {
            return Err(Fault::invalid(format!("a note has at most {MAX_NOTE_BYTES} bytes")));
        }
        let (secret, issuer) = (Secret::new()?, self.own_token().map(str::to_owned));
        let created_unix_s = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let record = TokenRecord {
            project,
            incarnation: 0,
            blake3: secret.hash().to_string(),
            issuer,
            note,
            created_unix_s,
        };
        self.change(|state| {
            if state.tokens.len() >= MAX_TOKENS {
                return Err(too_many(MAX_TOKENS, "tokens"));
            }
            if self.own_token().is_some_and(|own| state.issuers(own).count() >= MAX_ISSUERS) {
                return Err(too_many(MAX_ISSUERS, "tokens in a line, each made by the last"));
            }
            let record = TokenRecord { incarnation: existing(state, &record.project)?, ..record.clone() };
            Ok(vec![Change::put(Key::Token(secret.id.clone()), &record)])
        })
        .await?;
        Ok(Token { secret: Some(secret.text), ..describe(&secret.id, &record) })
    }

    /// Also all that it has made.
    async fn revoke_token(&self, id: &str) -> Result<()> {
        let id = Secret::parse(id).map_or_else(|| id.into(), |secret| secret.id);
        self.change(|state| {
            let token = state.tokens.get(&id).filter(|token| self.sees(&token.project));
            let token =
                token.ok_or_else(|| Fault::invalid(format!("there is no token with the id '{id:.12}'")))?;
            if !state.issuers(&id).any(|issuer| Some(issuer) == self.own_token()) {
                self.check_manages(&token.project)?;
            }
            let issued =
                state.tokens.keys().filter(|other| state.issuers(other).skip(1).any(|issuer| issuer == id));
            Ok([&id].into_iter().chain(issued).map(|id| Change::Delete(Key::Token(id.clone()))).collect())
        })
        .await
    }

    async fn projects(&self) -> Vec<Body> {
        self.catch_up().await;
        let mut tree = self.gateway.iam.state.borrow().tree.0.clone();
        tree.entry(project::DEFAULT.into()).or_default();
        let describe = |(name, quota): (String, Quota)| {
            let quota = Box::new(quota.into());
            let is_offline = self.gateway.iam.state.borrow().offline.contains(&name);
            Project { used: Some(self.gateway.quotas.used(&name).into()), name, quota, is_offline }.into()
        };
        tree.into_iter().filter(|(name, _)| self.sees(name)).map(describe).collect()
    }

    async fn tokens(&self) -> Vec<Body> {
        self.catch_up().await;
        let state = self.gateway.iam.state.borrow();
        let visible =
            state.tokens.iter().filter(|(id, token)| self.sees(&token.project) && state.is_valid(id));
        visible.map(|(id, token)| describe(id, token).into()).collect()
    }

    /// Without etcd, a listing shows what was last known.
    async fn catch_up(&self) {
        if self.gateway.counters.follows_etcd.get() == Some(true) {
            let _ = self.etcd.in_time(self.until_current()).await;
        }
    }

    async fn until_current(&self) -> Result<()> {
        self.gateway.iam.until_revision(self.etcd.serial().await?).await;
        Ok(())
    }

    /// The first of the changes is the one that counts. Returns once this gateway's copy has them.
    async fn change(&self, decide: impl Fn(&State) -> Result<Vec<Change>>) -> Result<()> {
        let iam = &self.gateway.iam;
        let write = async {
            loop {
                self.until_current().await?;
                iam.check(self.caller)?;
                let (serial, changes) = (iam.state.borrow().serial, decide(&iam.state.borrow())?);
                if let Some(revision) = self.etcd.apply(serial, changes).await? {
                    iam.until_revision(revision).await;
                    return Ok(());
                }
            }
        };
        self.etcd.in_time(write).await
    }

    fn own_token(&self) -> Option<&str> {
        match self.caller {
            Caller::Operator => None,
            Caller::Member { token, .. } => Some(token),
        }
    }

    fn sees(&self, project: &str) -> bool {
        self.caller.project().is_none_or(|own| lineage(project).any(|above| above == own))
    }

    fn check_manages(&self, project: &str) -> Result<()> {
        if self.sees(project) && self.caller.project() != Some(project) {
            Ok(())
        } else {
            Err(self.forbidden(project))
        }
    }

    fn forbidden(&self, project: &str) -> Fault {
        let own = self.caller.project().unwrap_or_default();
        let message = format!(
            "a token of '{own}' manages only projects whose names start with '{own}/', and not '{project:.64}'"
        );
        Fault::new(Code::Forbidden, message)
    }
}

fn check_name(name: &str) -> Result<()> {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
    };
    if name.len() <= MAX_NAME_BYTES && name.split('/').all(is_word) {
        return Ok(());
    }
    Err(Fault::invalid(format!(
        "{:?} is no name for a project: use at most {MAX_NAME_BYTES} letters, digits, '.', '_' and '-', as in lab or lab/rl",
        format!("{name:.80}")
    )))
}

fn existing(state: &State, project: &str) -> Result<u64> {
    let missing = || {
        Fault::invalid(format!("there is no project '{project:.64}'; `dsec iam project create` makes one"))
    };
    state.incarnation(project).ok_or_else(missing)
}

fn over_allocated(changed: &str, Excess { project, resource, limit, taken, wanted }: &Excess) -> Fault {
    let [limit, taken, wanted] = [limit, taken, wanted].map(|value| resource.in_units(*value));
    let message = match project == changed {
        true => format!("the project '{project}' has handed down {taken}, which is more than {limit}"),
        false => format!(
            "the project '{project}' has {limit} and has handed down {taken}, so it cannot give {wanted}"
        ),
    };
    Fault { retryable: false, ..Fault::new(Code::QuotaExceeded, message) }
}

fn too_many(most: usize, what: &str) -> Fault {
    Fault::invalid(format!("a cluster has at most {most} {what}"))
}

fn describe(id: &str, record: &TokenRecord) -> Token {
    let TokenRecord { project, note, created_unix_s, issuer, .. } = record.clone();
    Token { id: id.into(), project, note, created_unix_s, issuer, secret: None }
}
