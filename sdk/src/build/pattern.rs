//! Wildcards, as `COPY` and `.dockerignore` have them.

use std::path::{Component, Path, PathBuf};

use regex_lite::Regex;

#[derive(Debug)]
pub struct Pattern(Regex);

impl Pattern {
    pub fn new(text: &str) -> Result<Self, String> {
        let literal = |character: char| regex_lite::escape(character.encode_utf8(&mut [0; 4]));
        let (mut regex, mut rest, mut in_class) = (String::from("(?s)^"), text.chars().peekable(), false);
        while let Some(character) = rest.next() {
            match (character, in_class) {
                ('\\', _) => regex += &literal(rest.next().unwrap_or('\\')),
                ('*', false) if rest.next_if_eq(&'*').is_some() => {
                    regex += if rest.next_if_eq(&'/').is_some() { "(.*/)?" } else { ".*" };
                }
                ('*', false) => regex += "[^/]*",
                ('?', false) => regex += "[^/]",
                ('[', false) | (']', true) => {
                    in_class = !in_class;
                    regex.push(character);
                }
                ('^' | '-', true) => regex.push(character),
                _ => regex += &literal(character),
            }
        }
        Regex::new(&(regex + "$")).map(Self).map_err(|error| format!("bad pattern '{text:.256}': {error}"))
    }

    pub fn matches(&self, path: impl AsRef<Path>) -> bool {
        self.0.is_match(&path.as_ref().to_string_lossy())
    }
}

/// A pattern that matches just `name`.
pub fn literal(name: &str) -> String {
    name.replace('[', "[[]").replace('*', "[*]").replace('?', "[?]")
}

pub fn has_wildcard(path: impl AsRef<Path>) -> bool {
    path.as_ref().to_string_lossy().contains(['*', '?', '['])
}

/// `path` as seen from a root that cannot be left: relative, and with no `.` or `..`.
pub fn clean(path: impl AsRef<Path>) -> PathBuf {
    let mut cleaned = PathBuf::new();
    for component in path.as_ref().components() {
        match component {
            Component::Normal(name) => cleaned.push(name),
            Component::ParentDir => drop(cleaned.pop()),
            _ => {}
        }
    }
    cleaned
}

/// The rules of a `.dockerignore`. The last one that matches a path, or a folder above it, decides.
#[derive(Debug, Default)]
pub struct Ignore(Vec<Rule>);

#[derive(Debug)]
struct Rule {
    pattern: Pattern,
    /// For a rule that begins with `!`: the folder under which all its matches lie.
    keeps_under: Option<PathBuf>,
}

impl Ignore {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.contains('\0') {
            return Err("it has NUL bytes, as UTF-16 does: save it as UTF-8".into());
        }
        let mut rules = Vec::new();
        for (number, line) in
            (1..).zip(text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r')))
        {
            if line.starts_with('#') || line.trim().is_empty() {
                continue;
            }
            let kept = line.trim().strip_prefix('!');
            let path = clean(kept.unwrap_or(line).trim());
            let pattern =
                Pattern::new(&path.to_string_lossy()).map_err(|why| format!("line {number}: {why}"))?;
            rules.push(Rule { pattern, keeps_under: kept.map(|_| fixed_part(&path)) });
        }
        Ok(Self(rules))
    }

    pub fn excludes(&self, path: &Path) -> bool {
        let applies = |rule: &&Rule| path.ancestors().any(|part| part != "" && rule.pattern.matches(part));
        self.0.iter().rfind(applies).is_some_and(|rule| rule.keeps_under.is_none())
    }

    /// Whether nothing below `path` can be kept either.
    pub fn excludes_all_of(&self, path: &Path) -> bool {
        let mut exceptions = self.0.iter().filter_map(|rule| rule.keeps_under.as_ref());
        self.excludes(path) && !exceptions.any(|kept| kept.starts_with(path) || path.starts_with(kept))
    }
}

/// Which of a source's files are copied, and under what paths.
#[derive(Debug, Default)]
pub struct Scope {
    excludes: Ignore,
    /// With `--parents`: the path that the source keeps, and what below that its wildcards select.
    pub prefix: PathBuf,
    selection: Option<Pattern>,
}

impl Scope {
    /// Also gives the path to read.
    pub fn of(source: &str, excludes: &[String], keeps_parents: bool) -> Result<(Self, String), String> {
        let excludes = Ignore::parse(&excludes.join("\n"))?;
        if !keeps_parents {
            return Ok((Self { excludes, ..Self::default() }, source.to_owned()));
        }
        let (dropped, kept) = source.split_once("/./").unwrap_or(("", source));
        let (kept, prefix) = (clean(kept), fixed_part(&clean(kept)));
        let selection = has_wildcard(&kept).then(|| Pattern::new(&kept.to_string_lossy())).transpose()?;
        let path = clean(dropped).join(&prefix).to_string_lossy().into_owned();
        Ok((Self { excludes, prefix, selection }, path))
    }

    /// All of a source, the attributes of its own top included, under this name.
    pub fn under(name: &str) -> Self {
        Self { prefix: name.into(), ..Self::default() }
    }

    pub fn includes(&self, path: &Path) -> bool {
        let selects = |pattern: &Pattern| path.ancestors().any(|part| part != "" && pattern.matches(part));
        self.selection.as_ref().is_none_or(selects) && !self.excludes.excludes(path)
    }
}

/// The components before the first wildcard.
pub fn fixed_part(pattern: &Path) -> PathBuf {
    pattern.iter().take_while(|name| !has_wildcard(name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_stop_at_slashes_unless_doubled() {
        for (pattern, yes, no) in [
            ("*.py", ".a.py", "d/a.py"),
            ("**/*.py", "a.py", "apy"),
            ("a/**/b", "a/x/y/b", "a/xb"),
            ("?[a-c][^x]", "éby", "abx"),
            ("a[[]0]", "a[0]", "a0"),
            (r"{a,b}+\*", "{a,b}+*", "a+x"),
        ] {
            let compiled = Pattern::new(pattern).unwrap();
            assert!(compiled.matches(yes) && !compiled.matches(no), "{pattern}");
        }
        assert!(Pattern::new("[a").is_err());
    }

    #[test]
    fn the_last_rule_that_matches_decides() {
        let ignore =
            Ignore::parse("\u{feff}# note\r\n/build/ \r\n*.md\r\n\r\n! ./build/keep\r\n.git\r\n").unwrap();
        let excluded = |path: &str| ignore.excludes(Path::new(path));
        assert_eq!(["build", "build/a/b", "a.md", ".git/x"].map(excluded), [true; 4]);
        assert_eq!(["", "build/keep/x", "d/a.md", "d/build", "# note"].map(excluded), [false; 5]);
        assert!(ignore.excludes_all_of(Path::new(".git")) && !ignore.excludes_all_of(Path::new("build")));
    }
}
