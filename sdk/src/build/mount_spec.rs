//! The value of `RUN --mount`.

use super::flags::boolean;
use super::units;
use super::word::Word;

/// As it is written. It may have variables.
#[derive(Debug, PartialEq)]
pub struct MountFlag(Vec<(String, Word)>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Bind,
    Cache,
    Tmpfs,
    Secret,
    Ssh,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MountSpec {
    pub kind: Kind,
    pub source: Option<String>,
    pub target: Option<String>,
    pub id: Option<String>,
    /// The variable that gets a secret.
    pub env: Option<String>,
    pub read_only: Option<bool>,
    pub is_required: bool,
    pub size_bytes: Option<u64>,
    pub mode: Option<u32>,
    pub owner: (u64, u64),
}

impl MountFlag {
    /// One that has no variables is checked whole.
    pub fn parse(text: &str) -> Result<Self, String> {
        let field = |field: &str| {
            let (key, value) = field.split_once('=').unwrap_or((field, "true"));
            if !field.contains('=') && !["ro", "rw", "readonly", "readwrite", "required"].contains(&key) {
                return Err(format!("--mount: write '{key:.64}' as KEY=VALUE"));
            }
            Ok((key.to_ascii_lowercase(), Word::parse_body(value)?))
        };
        let flag = Self(text.split(',').map(field).collect::<Result<_, _>>()?);
        if flag.0.iter().all(|(_, value)| value.constant().is_some()) {
            flag.expand(|word| word.expand(&|_| None))?;
        }
        Ok(flag)
    }

    pub fn from(&self) -> Option<&Word> {
        self.0.iter().rfind(|(key, _)| key == "from").map(|(_, value)| value)
    }

    pub fn expand(&self, expand: impl Fn(&Word) -> Result<String, String>) -> Result<MountSpec, String> {
        let mut spec = MountSpec::default();
        for (key, value) in &self.0 {
            spec.set(key, expand(value)?).map_err(|why| format!("--mount: {why}"))?;
        }
        let own_keys: &[&str] = match spec.kind {
            Kind::Bind | Kind::Tmpfs => &["from", "size"][..=usize::from(spec.kind == Kind::Tmpfs)],
            Kind::Cache => &["from", "sharing", "mode", "uid", "gid"],
            Kind::Secret | Kind::Ssh => &["required", "mode", "uid", "gid"],
        };
        let is_foreign = |key: &&str| self.0.iter().any(|(given, _)| given == key) && !own_keys.contains(key);
        if let Some(key) =
            ["from", "size", "sharing", "mode", "uid", "gid", "required"].into_iter().find(is_foreign)
        {
            return Err(format!("--mount: this type takes no {key}"));
        }
        match (spec.kind, &spec.target, spec.id.as_ref().or(spec.source.as_ref())) {
            (Kind::Ssh, ..) if spec.is_required => {
                Err("--mount=type=ssh is not supported: pass a key as a secret".into())
            }
            (Kind::Ssh, ..) | (Kind::Secret, _, Some(_)) | (_, Some(_), _) => Ok(spec),
            (Kind::Secret, ..) => Err("--mount: a secret needs an id or a target".into()),
            _ => Err("--mount needs a target".into()),
        }
    }
}

impl MountSpec {
    fn set(&mut self, key: &str, value: String) -> Result<(), String> {
        let wrong = |what: &str| format!("{key} takes {what}, not '{value:.64}'");
        let text = Some(value.clone()).filter(|value| !value.is_empty());
        match (key, value.to_ascii_lowercase().as_str()) {
            ("type", "bind") => self.kind = Kind::Bind,
            ("type", "cache") => self.kind = Kind::Cache,
            ("type", "tmpfs") => self.kind = Kind::Tmpfs,
            ("type", "secret") => self.kind = Kind::Secret,
            ("type", "ssh") => self.kind = Kind::Ssh,
            ("type", _) => return Err(wrong("bind, cache, tmpfs, secret or ssh")),
            // Each step works on a copy of a cache, which meets all three.
            ("from", _) | ("sharing", "shared" | "private" | "locked") => {}
            ("sharing", _) => return Err(wrong("shared, private or locked")),
            ("source" | "src", _) => self.source = text,
            ("target" | "dst" | "destination", _) => self.target = text,
            ("id", _) => self.id = text,
            ("env", _) => self.env = text,
            ("readonly" | "ro", _) => self.read_only = Some(boolean(key, &value)?),
            ("readwrite" | "rw", _) => self.read_only = Some(!boolean(key, &value)?),
            ("required", _) => self.is_required = boolean(key, &value)?,
            ("size", _) => self.size_bytes = Some(units::bytes(&value)?),
            ("mode", _) => self.mode = Some(units::octal(&value).ok_or_else(|| wrong("an octal mode"))?),
            ("uid", _) => self.owner.0 = value.parse().map_err(|_| wrong("a number"))?,
            ("gid", _) => self.owner.1 = value.parse().map_err(|_| wrong("a number"))?,
            _ => return Err(format!("'{key:.64}' is not one of its keys")),
        }
        Ok(())
    }
}
