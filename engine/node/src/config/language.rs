//! The language table: where a call's code goes, and the commands that compile and run it.

use std::collections::BTreeMap;
use std::path::{Component, Path};
use std::rc::Rc;

use dsec_proto::guest::Preload;
use dsec_proto::{Fault, Result};
use serde::{Deserialize, Serialize};

const MAX_PATH_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 255;

/// A language as it is written down.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Entry {
    aliases: Option<Vec<String>>,
    file: Option<String>,
    compile: Option<Vec<String>>,
    run: Option<Vec<String>>,
    preload: Option<Vec<String>>,
    first_line: Option<String>,
    name_after: Option<String>,
}

#[derive(Debug)]
pub struct Language {
    pub file: String,
    pub compile: Option<Vec<String>>,
    run: Vec<String>,
    /// Present if `run` is a Python to fork from.
    pub preload: Option<Preload>,
    first_line: Option<String>,
    name_after: Option<String>,
}

impl Language {
    /// Puts `first_line` ahead of code that does not begin with it.
    pub fn complete(&self, code: &mut String) {
        if let Some(line) = &self.first_line {
            let rest = code.trim_start();
            *code = if rest.starts_with(line) { rest.into() } else { format!("{line}\n{rest}") };
        }
    }

    /// `{name}` in the command stands for the first name in the code that follows the word `name_after`.
    pub fn run(&self, code: &str) -> Vec<String> {
        let Some(keyword) = &self.name_after else { return self.run.clone() };
        let name = code.match_indices(keyword).find_map(|(start, _)| {
            let rest = code[start + keyword.len()..].strip_prefix(char::is_whitespace)?.trim_start();
            rest.split(|letter| !is_in_identifier(letter))
                .next()
                .filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()))
        });
        self.run.iter().map(|word| word.replace("{name}", name.unwrap_or("Main"))).collect()
    }
}

/// By names and aliases, in lower case.
#[derive(Debug)]
pub struct Languages(BTreeMap<String, Rc<Language>>);

impl Languages {
    pub fn find(&self, name: &str) -> Result<Rc<Language>> {
        self.0.get(&name.trim().to_lowercase()).cloned().ok_or_else(|| {
            let known = self.0.keys().cloned().collect::<Vec<_>>().join(", ");
            Fault::invalid(format!("unknown language '{name:.64}': this node has {known}"))
        })
    }
}

/// The built-in languages, with the operator's entries over them.
pub fn table(operators: &BTreeMap<String, Entry>) -> Result<Languages> {
    let mut entries: BTreeMap<String, Entry> =
        toml::from_str(include_str!("languages.toml")).map_err(Fault::internal)?;
    for alias in operators.values().flat_map(|entry| entry.aliases.iter().flatten()) {
        if !operators.keys().any(|name| name.eq_ignore_ascii_case(alias)) {
            entries.remove(&alias.to_lowercase());
        }
    }
    for (name, over) in operators.clone() {
        let entry = entries.entry(name.to_lowercase()).or_default();
        *entry = over.over(std::mem::take(entry));
    }
    let mut table = BTreeMap::new();
    for (name, mut entry) in entries {
        let aliases = entry.aliases.take().unwrap_or_default();
        let explain = |fault| Fault::invalid(format!("fncall.languages.{name}: {fault}"));
        let language = Rc::new(entry.complete().map_err(explain)?);
        for alias in aliases {
            table.entry(alias.to_lowercase()).or_insert_with(|| language.clone());
        }
        table.insert(name, language);
    }
    Ok(Languages(table))
}

impl Entry {
    /// A built-in compile step would not fit an operator's own file and command.
    fn over(self, mut under: Self) -> Self {
        if self.file.is_some() && self.run.is_some() {
            under = Self { aliases: under.aliases, preload: under.preload, ..Self::default() };
        }
        Self {
            aliases: self.aliases.or(under.aliases),
            file: self.file.or(under.file),
            compile: self.compile.or(under.compile),
            run: self.run.or(under.run),
            preload: self.preload.or(under.preload),
            first_line: self.first_line.or(under.first_line),
            name_after: self.name_after.or(under.name_after),
        }
    }

    /// An empty value takes a built-in one back.
    fn complete(self) -> Result<Language> {
        let [compile, run, preload] =
            [self.compile, self.run, self.preload].map(|list| list.filter(|list| !list.is_empty()));
        let (file, run) = self.file.zip(run).ok_or_else(|| Fault::invalid("it needs `file` and `run`"))?;
        let file = check_path("file", &file)?;
        let is_module = |name: &String| name.split('.').all(is_identifier);
        if let Some(module) = preload.iter().flatten().find(|module| !is_module(module)) {
            return Err(Fault::invalid(format!("'{module:.64}' in `preload` is not a module's name")));
        }
        if compile.is_some() && preload.is_some() {
            return Err(Fault::invalid("it cannot have both `compile` and `preload`"));
        }
        let preload = preload.map(|modules| Preload { argv: run.clone(), modules });
        let [first_line, name_after] =
            [self.first_line, self.name_after].map(|text| text.filter(|text| !text.is_empty()));
        Ok(Language { file, compile, run, preload, first_line, name_after })
    }
}

fn is_identifier(text: &str) -> bool {
    !text.is_empty() && text.chars().all(is_in_identifier)
}

fn is_in_identifier(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// Gives a path inside the work folder in its shortest form.
pub fn check_path(what: &str, path: &str) -> Result<String> {
    let refuse = |why| Fault::invalid(format!("{what}: '{}' {why}", format!("{path:.256}").escape_debug()));
    if path.len() > MAX_PATH_BYTES || path.contains('\0') {
        return Err(refuse(format!("holds a NUL byte, or is over {MAX_PATH_BYTES} bytes")));
    }
    let mut names = Vec::new();
    for component in Path::new(path).components() {
        match component {
            Component::Normal(name) => names.push(name.to_string_lossy()),
            Component::CurDir => {}
            Component::ParentDir if names.pop().is_some() => {}
            _ => return Err(refuse("leaves the work folder; give a path relative to it".into())),
        }
    }
    if names.is_empty() || path.ends_with('/') {
        return Err(refuse("is not the name of a file".into()));
    }
    Ok(names.join("/"))
}
