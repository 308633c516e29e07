//! A project's files into one tree: variables put in, `extends` and `include` followed, and all of them merged.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dsec_proto::{Fault, Result};
use indexmap::IndexMap;

use super::args::{ComposeArgs, Input};
use super::field::Field;
use super::merge::{merge, normalize, wrap};
use super::node::{Budget, Node, Source, Value, Variables};
use super::{env_file, variables, yaml};

/// Of files that include or extend one another, and of services that extend one another.
const MAX_CHAIN: usize = 16;

const USUAL_NAMES: [&str; 4] = ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];
const RESOURCES: [&str; 5] = ["services", "networks", "volumes", "configs", "secrets"];
const PROJECT_NAME: &str = "COMPOSE_PROJECT_NAME";

pub fn load(args: &ComposeArgs, warnings: &mut Vec<String>) -> Result<Node> {
    let inputs = args.inputs.iter().map(files_of).collect::<Result<Vec<_>>>()?.concat();
    let first_folder =
        inputs.iter().find_map(|input| if let Input::File(path) = input { path.parent() } else { None });
    let folder = absolute(args.directory.as_deref().or(first_folder).unwrap_or(Path::new("")))?;
    let own =
        std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let mut variables = with_env_files(&own.chain(args.env.clone()).collect(), &folder, None)?;
    let name = folder.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    variables.entry(PROJECT_NAME.into()).or_insert(name.replace(|letter: char| !is_plain(letter), ""));

    let mut loader =
        Loader { budget: Budget::default(), chain: Vec::new(), unset: BTreeSet::new(), warnings };
    loader.project(&inputs, &folder, variables)?.ok_or_else(|| {
        let names: Vec<_> = inputs.iter().map(Input::name).collect();
        Fault::invalid(format!("there is no service in [{}]", names.join(", ")))
    })
}

/// Without a byte-order mark, and with the line ends of Unix.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = crate::build::read(path).map_err(|error| Fault::file(path.display(), &error).by_caller())?;
    let text = String::from_utf8(bytes).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|byte| *byte == b'\n').count();
        Fault::invalid(format!(
            "{}:{line}: this is not UTF-8: save the file in that encoding",
            path.display()
        ))
    })?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

struct Loader<'a> {
    budget: Budget,
    /// What is being included or extended.
    chain: Vec<String>,
    unset: BTreeSet<String>,
    warnings: &'a mut Vec<String>,
}

impl Loader<'_> {
    fn project(&mut self, inputs: &[Input], folder: &Path, variables: Variables) -> Result<Option<Node>> {
        let (mut variables, mut merged) = (Arc::new(variables), None);
        for input in inputs {
            for mut document in self.documents(input, folder, &mut variables)? {
                self.extend_all(&mut document)?;
                for layer in self.included(&document)?.into_iter().chain([document]) {
                    match &mut merged {
                        Some(base) => merge(base, layer),
                        None => merged = Some(layer),
                    }
                }
            }
        }
        Ok(merged)
    }

    fn documents(
        &mut self,
        input: &Input,
        folder: &Path,
        variables: &mut Arc<Variables>,
    ) -> Result<Vec<Node>> {
        let text = match input {
            Input::File(path) => read_text(path)?,
            Input::Text { text, .. } => text.clone(),
        };
        let source =
            Arc::new(Source { name: input.name(), folder: folder.into(), variables: variables.clone() });
        let mut documents = yaml::parse(&text, &source, &mut self.budget)?;
        for document in &mut documents {
            Field::new(document, "").entries()?;
            self.budget.spend(text.len(), &document.place)?;
            if let Some(name) = document.get_mut("name").filter(|_| self.chain.is_empty()) {
                self.interpolate(name, variables)?;
                Arc::make_mut(variables).insert(PROJECT_NAME.into(), name.text().unwrap_or_default().into());
            }
            self.interpolate(document, variables)?;
            document.get_mut("services").into_iter().flat_map(Node::children_mut).for_each(normalize);
            for included in document.get_mut("include").into_iter().flat_map(Node::children_mut) {
                wrap(included, |path| Value::Map([("path".into(), path)].into()));
                for key in ["path", "env_file"] {
                    included
                        .get_mut(key)
                        .into_iter()
                        .for_each(|node| wrap(node, |one| Value::List(vec![one])));
                }
            }
        }
        Ok(documents)
    }

    fn interpolate(&mut self, node: &mut Node, variables: &Variables) -> Result<()> {
        let (Value::Text(text), place) = (&mut node.value, &node.place) else {
            return node.children_mut().into_iter().try_for_each(|child| self.interpolate(child, variables));
        };
        let mut warn = |name: &str| {
            if self.unset.insert(name.into()) {
                self.warnings.push(format!("{place}: the variable {name:.64} is not set, so it is empty"));
            }
        };
        *text = variables::interpolate(text, &|name| variables.get(name), &mut warn)
            .map_err(|why| place.error(why))?;
        self.budget.spend(text.len(), place)
    }

    /// What `document` includes, as one project. Each part has a folder and variables of its own.
    fn included(&mut self, document: &Node) -> Result<Option<Node>> {
        let Some(list) = Field::new(document, "").get("include") else { return Ok(None) };
        let mut all = IndexMap::new();
        for entry in list.items()? {
            let Some(mut project) = self.include(&entry)? else { continue };
            for kind in RESOURCES {
                let resources = project.get_mut(kind).and_then(Node::entries_mut).map(std::mem::take);
                let known: &mut IndexMap<String, Node> = all.entry(kind).or_default();
                for (name, resource) in resources.into_iter().flatten() {
                    if let Some(other) = known.get(&name).filter(|other| **other != resource) {
                        return Err(resource
                            .place
                            .error(format_args!("{kind}.{name:.64} differs from that at {}", other.place)));
                    }
                    known.entry(name).or_insert(resource);
                }
            }
        }
        let kinds = all
            .into_iter()
            .map(|(kind, resources)| (kind.into(), document.place.node(Value::Map(resources))));
        Ok(Some(document.place.node(Value::Map(kinds.collect()))))
    }

    fn include(&mut self, entry: &Field) -> Result<Option<Node>> {
        let paths_of = |field: Field| field.items()?.iter().map(existing).collect::<Result<Vec<_>>>();
        let (paths, mut env_files, mut folder) = (paths_of(entry.require("path")?)?, None, None);
        for (key, field) in entry.settings()? {
            match key {
                "path" => {}
                "env_file" => env_files = Some(paths_of(field)?),
                "project_directory" => folder = Some(field.path()?),
                _ => return Err(field.unread(key, "")),
            }
        }
        let Some(first) = paths.first() else { return Ok(None) };
        let folder = folder.unwrap_or_else(|| first.with_file_name(""));
        let variables = with_env_files(entry.variables(), &folder, env_files)?;
        let inputs: Vec<_> = paths.iter().cloned().map(Input::File).collect();
        self.follow(entry, first.display().to_string(), |loader| loader.project(&inputs, &folder, variables))
    }

    fn extend_all(&mut self, document: &mut Node) -> Result<()> {
        let services = Field::new(document, "").get("services").map(|all| all.entries()).transpose()?;
        let extending =
            services.into_iter().flatten().filter(|(_, service)| service.get("extends").is_some());
        let extended =
            extending.map(|(name, service)| Ok((name.to_owned(), self.extend(document, &service)?)));
        let extended = extended.collect::<Result<Vec<_>>>()?;
        if let Some(services) = document.get_mut("services").and_then(Node::entries_mut) {
            services.extend(extended);
        }
        Ok(())
    }

    /// A service of `document`, over the one that it extends.
    fn extend(&mut self, document: &Node, service: &Field) -> Result<Node> {
        self.budget.spend(service.node.measure().0, &service.node.place)?;
        let mut own = service.node.clone();
        let Some(extends) = service.get("extends") else { return Ok(own) };
        own.entries_mut().map(|entries| entries.shift_remove("extends"));
        if let Some((key, field)) =
            extends.settings()?.iter().find(|(key, _)| !matches!(*key, "service" | "file"))
        {
            return Err(field.unread(key, ""));
        }
        let name = extends.require("service")?.text()?;
        let other = extends.get("file").map(|file| {
            let (path, mut variables) = (existing(&file)?, file.node.place.source.variables.clone());
            self.documents(&Input::File(path.clone()), &path.with_file_name(""), &mut variables)
        });
        let other = other.transpose()?;
        let documents = other.as_deref().unwrap_or(std::slice::from_ref(document));
        let found =
            documents.iter().find_map(|it| Some((it, Field::new(it, "").get("services")?.get(name)?)));
        let (document, base) =
            found.ok_or_else(|| extends.error(format_args!("there is no service '{name:.64}'")))?;
        let link = format!("{name:.64} in {}", document.place.source.name);
        let mut base = self.follow(&extends, link, |loader| loader.extend(document, &base))?;
        merge(&mut base, own);
        // A context that nobody names is the folder of the service that extends.
        base.get_mut("build").into_iter().for_each(|build| build.place = service.node.place.clone());
        Ok(Node { merge: service.node.merge, ..base })
    }

    fn follow<T>(
        &mut self,
        field: &Field,
        link: String,
        load: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if let Some(start) = self.chain.iter().position(|earlier| *earlier == link) {
            return Err(
                field.error(format_args!("this is a cycle: {} -> {link}", self.chain[start..].join(" -> ")))
            );
        }
        if self.chain.len() == MAX_CHAIN {
            return Err(
                field.error(format_args!("extends and include may be nested at most {MAX_CHAIN} deep"))
            );
        }
        self.chain.push(link);
        let loaded = load(self);
        self.chain.pop();
        loaded
    }
}

/// The file that a field names, by its one true name.
pub fn existing(field: &Field) -> Result<PathBuf> {
    let path = field.path()?;
    path.canonicalize().map_err(|error| field.error(format_args!("{}: {error}", path.display())))
}

/// A folder stands for its usual file, and then that file's override.
fn files_of(input: &Input) -> Result<Vec<Input>> {
    let Input::File(folder) = input else { return Ok(vec![input.clone()]) };
    if !folder.is_dir() {
        return Ok(vec![input.clone()]);
    }
    let main = USUAL_NAMES.iter().map(|name| folder.join(name)).find(|path| path.exists());
    let main =
        main.ok_or_else(|| Fault::invalid(format!("{} has no {}", folder.display(), USUAL_NAMES[0])))?;
    let overrides = ["override.yaml", "override.yml"].map(|ending| main.with_extension(ending));
    Ok([main].into_iter().chain(overrides.into_iter().find(|path| path.exists())).map(Input::File).collect())
}

/// `outer`, over the variables of `files` or else of the folder's `.env`.
fn with_env_files(outer: &Variables, folder: &Path, files: Option<Vec<PathBuf>>) -> Result<Variables> {
    let mut found = Variables::new();
    for path in
        files.unwrap_or_else(|| Some(folder.join(".env")).into_iter().filter(|path| path.is_file()).collect())
    {
        env_file::parse(&path.to_string_lossy(), &read_text(&path)?, false, outer, &mut found)?;
    }
    found.extend(outer.clone());
    Ok(found)
}

fn absolute(folder: &Path) -> Result<PathBuf> {
    std::path::absolute(Path::new(".").join(folder))
        .map_err(|error| Fault::file(folder.display(), &error).by_caller())
}

fn is_plain(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "_-".contains(letter)
}
