//! A stage as far as it has been built: its files, its configuration and its variables.

use std::path::Path;

use dsec_proto::DEFAULT_PATH;
use dsec_proto::message::{ImageConfig, Pair};

use super::dockerfile::Program;
use super::pattern::clean;
use super::refused;
use super::resources::Snapshot;
use super::word::Word;
use crate::error::Result;

#[derive(Clone, Debug)]
pub struct State {
    pub snapshot: Snapshot,
    pub config: ImageConfig,
    /// Those of the image, and the `ARG`s that have values. Of an `ENV` and an `ARG` of one name, the later counts.
    pub variables: Vec<Pair>,
}

impl State {
    pub fn new(snapshot: Snapshot, mut config: ImageConfig) -> Self {
        if get(&config.env, "PATH").is_none() {
            config.env.push(Pair::new("PATH", DEFAULT_PATH));
        }
        Self { snapshot, variables: config.env.clone(), config }
    }

    pub fn expand(&self, word: &Word) -> Result<String> {
        self.try_expand(word).map_err(refused)
    }

    pub fn try_expand(&self, word: &Word) -> std::result::Result<String, String> {
        word.expand(&|name| get(&self.variables, name))
    }

    /// All are expanded before any is set, so `ENV a=1 b=$a` sees the earlier `a`.
    pub fn expand_pairs(&self, pairs: &[(Word, Word)]) -> Result<Vec<Pair>> {
        pairs.iter().map(|(name, value)| Ok(Pair::new(self.expand(name)?, self.expand(value)?))).collect()
    }

    pub fn absolute(&self, path: &str) -> String {
        let workdir = Path::new(self.config.workdir.as_deref().unwrap_or("/"));
        format!("/{}", clean(workdir.join(path)).display())
    }

    pub fn argv(&self, program: &Program) -> Vec<String> {
        match (program, self.config.shell.as_deref()) {
            (Program::Exec(argv), _) => argv.clone(),
            (Program::Shell(script), Some(shell @ [_, ..])) => {
                shell.iter().chain([script]).cloned().collect()
            }
            (Program::Shell(script), _) => vec!["/bin/sh".into(), "-c".into(), script.clone()],
        }
    }

    /// Records `PORT[-PORT][/PROTOCOL]`.
    pub fn expose(&mut self, ports: &str) -> Result<()> {
        let (range, protocol) = ports.split_once('/').unwrap_or((ports, "tcp"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let protocol = protocol.to_ascii_lowercase();
        let range = match (first.parse::<u16>(), last.parse(), protocol.as_str()) {
            (Ok(first), Ok(last), "tcp" | "udp" | "sctp") if first <= last => first..=last,
            _ => return Err(refused(format!("'{ports:.64}' is not a port such as 80, 53/udp or 8000-8009"))),
        };
        self.config.exposed_ports.extend(range.map(|port| format!("{port}/{protocol}")));
        self.config.exposed_ports.sort();
        self.config.exposed_ports.dedup();
        Ok(())
    }
}

pub fn get<'a>(pairs: &'a [Pair], name: &str) -> Option<&'a str> {
    pairs.iter().rfind(|pair| pair.name == name).map(|pair| pair.value.as_str())
}

pub fn set(pairs: &mut Vec<Pair>, new: impl IntoIterator<Item = Pair>) {
    for pair in new {
        match pairs.iter_mut().rfind(|old| old.name == pair.name) {
            Some(old) => *old = pair,
            None => pairs.push(pair),
        }
    }
}
