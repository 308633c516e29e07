//! A Dockerfile as stages of checked instructions. What is not supported is refused here.

use super::lines::{self, Heredoc, Statement, first_word};
use super::word::{Word, split};
use crate::error::BuildFailure;

#[derive(Debug, Default)]
pub struct Dockerfile {
    /// The `ARG`s before the first `FROM`, with their lines.
    pub globals: Vec<(usize, Arg)>,
    pub stages: Vec<Stage>,
}

#[derive(Debug)]
pub struct Stage {
    pub line: usize,
    pub text: String,
    pub base: Word,
    /// In lower case.
    pub name: Option<String>,
    pub steps: Vec<Step>,
}

#[derive(Debug)]
pub struct Step {
    pub line: usize,
    pub text: String,
    pub instruction: Instruction,
}

#[derive(Debug, PartialEq)]
pub enum Instruction {
    Run(Program, Network),
    /// A `RUN` of one heredoc that begins with `#!`.
    RunScript(String, Network),
    Copy(Transfer),
    Workdir(Word),
    User(Word),
    Env(Vec<(Word, Word)>),
    Label(Vec<(Word, Word)>),
    Arg(Vec<Arg>),
    Shell(Vec<String>),
    Cmd(Program),
    Entrypoint(Program),
    Expose(Vec<Word>),
}

#[derive(Debug, PartialEq)]
pub struct Arg {
    pub name: String,
    pub default: Option<Word>,
}

#[derive(Debug, PartialEq)]
pub enum Program {
    Exec(Vec<String>),
    Shell(String),
}

/// The `--network` of a `RUN`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Network {
    /// What the build's rules allow.
    Default,
    None,
}

/// A `COPY` or an `ADD`.
#[derive(Debug, Default, PartialEq)]
pub struct Transfer {
    pub is_add: bool,
    pub from: Option<Word>,
    pub chown: Option<Word>,
    pub chmod: Option<Word>,
    pub paths: Vec<Word>,
    /// Each heredoc's name and body.
    pub inline: Vec<(String, Word)>,
    pub destination: Word,
}

impl Dockerfile {
    pub fn parse(bytes: &[u8]) -> Result<Self, BuildFailure> {
        let (statements, escape) = lines::read(bytes)?;
        let mut dockerfile = Self::default();
        for statement in &statements {
            let added = dockerfile.add(&Parser { statement, escape });
            added.map_err(|reason| BuildFailure::at(statement.line, reason))?;
        }
        if dockerfile.stages.is_empty() {
            return Err(BuildFailure::at(1, "the Dockerfile has no FROM"));
        }
        Ok(dockerfile)
    }

    pub fn stage_named(&self, name: &str) -> Option<usize> {
        self.stages
            .iter()
            .position(|stage| stage.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name)))
    }

    fn add(&mut self, parser: &Parser) -> Result<(), String> {
        let Statement { line, keyword, .. } = parser.statement;
        if keyword == "FROM" {
            let stage = parser.stage()?;
            if let Some(name) = stage.name.as_ref().filter(|name| self.stage_named(name).is_some()) {
                return Err(format!("an earlier stage is named '{name}' too"));
            }
            self.stages.push(stage);
            return Ok(());
        }
        match (self.stages.last_mut(), parser.instruction()?) {
            (Some(stage), instruction) => {
                stage.steps.push(Step { line: *line, text: parser.statement.text(), instruction });
            }
            (None, Instruction::Arg(args)) => self.globals.extend(args.into_iter().map(|arg| (*line, arg))),
            (None, _) => return Err(format!("only ARG may come before the first FROM, not {keyword}")),
        }
        Ok(())
    }
}

struct Parser<'a> {
    statement: &'a Statement,
    escape: char,
}

impl Parser<'_> {
    fn stage(&self) -> Result<Stage, String> {
        let (base, name) = match split(self.arguments()?, self.escape)[..] {
            [base] => (base, None),
            [base, keyword, name] if keyword.eq_ignore_ascii_case("as") => (base, Some(name.to_lowercase())),
            _ => return Err("write FROM IMAGE, or FROM IMAGE AS NAME".into()),
        };
        if name.as_ref().is_some_and(|name| !name.starts_with(|first: char| first.is_ascii_alphabetic())) {
            return Err("a stage's name must begin with a letter".into());
        }
        Ok(Stage {
            line: self.statement.line,
            text: self.statement.text(),
            base: self.word(base)?,
            name,
            steps: Vec::new(),
        })
    }

    fn instruction(&self) -> Result<Instruction, String> {
        Ok(match self.statement.keyword.as_str() {
            "RUN" => self.run()?,
            "COPY" => Instruction::Copy(self.transfer(false)?),
            "ADD" => Instruction::Copy(self.transfer(true)?),
            "WORKDIR" => Instruction::Workdir(self.word(self.arguments()?)?),
            "USER" => Instruction::User(self.word(self.arguments()?)?),
            "ENV" => Instruction::Env(self.pairs()?),
            "LABEL" => Instruction::Label(self.pairs()?),
            "ARG" => Instruction::Arg(self.each(|piece| self.arg(piece))?),
            "EXPOSE" => Instruction::Expose(self.each(|piece| self.word(piece))?),
            "CMD" => Instruction::Cmd(program(self.arguments()?)),
            "ENTRYPOINT" => Instruction::Entrypoint(program(self.arguments()?)),
            "SHELL" => match program(self.arguments()?) {
                Program::Exec(argv) if !argv.is_empty() => Instruction::Shell(argv),
                _ => return Err(r#"SHELL takes a JSON list, such as ["/bin/bash", "-c"]"#.into()),
            },
            known @ ("HEALTHCHECK" | "MAINTAINER" | "ONBUILD" | "STOPSIGNAL" | "VOLUME") => {
                return Err(format!("{known} is not supported: remove it"));
            }
            other => {
                return Err(format!("'{}' is not an instruction", format!("{other:.64}").escape_debug()));
            }
        })
    }

    fn run(&self) -> Result<Instruction, String> {
        let (network, command) = match first_word(&self.statement.arguments) {
            ("--network=default", rest) => (Network::Default, rest),
            ("--network=none", rest) => (Network::None, rest),
            (flag, _) if flag.starts_with("--network") => {
                return Err(
                    "RUN takes --network=none or --network=default, which is the build's rules".into()
                );
            }
            _ => (Network::Default, self.statement.arguments.as_str()),
        };
        let command = self.without_flags(command)?;
        let is_all = |heredoc: &Heredoc| command.replace([' ', '\t'], "") == heredoc.marker;
        let program = match (&self.statement.heredocs[..], program(command)) {
            ([], Program::Exec(argv)) if argv.is_empty() => return Err("RUN needs a program".into()),
            ([], program) => program,
            ([only], _) if is_all(only) && only.body.starts_with("#!") => {
                return Ok(Instruction::RunScript(only.body.clone(), network));
            }
            ([only], _) if is_all(only) => Program::Shell(only.body.clone()),
            (heredocs, _) => {
                let bodies = heredocs.iter().map(|heredoc| format!("{}{}\n", heredoc.body, heredoc.name));
                Program::Shell(format!("{command}\n{}", bodies.collect::<String>()))
            }
        };
        Ok(Instruction::Run(program, network))
    }

    fn transfer(&self, is_add: bool) -> Result<Transfer, String> {
        let mut transfer = Transfer { is_add, ..Transfer::default() };
        let mut rest = self.statement.arguments.as_str();
        while rest.starts_with("--") {
            let flag;
            (flag, rest) = first_word(rest);
            let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
            let slot = match name {
                "--from" if !is_add => &mut transfer.from,
                "--chown" => &mut transfer.chown,
                "--chmod" => &mut transfer.chmod,
                _ => return Err(self.unsupported(name)),
            };
            if value.is_empty() || slot.replace(self.word(value)?).is_some() {
                return Err(format!("give {name} once, as {name}=VALUE"));
            }
        }
        transfer.chmod.as_ref().and_then(Word::constant).map(mode).transpose()?;

        let pieces = match program(rest) {
            Program::Exec(pieces) => pieces,
            Program::Shell(_) => split(rest, self.escape).into_iter().map(str::to_owned).collect(),
        };
        let Some((destination, sources @ [_, ..])) = pieces.split_last() else {
            return Err(format!("{} needs a source and a destination", self.statement.keyword));
        };
        transfer.destination = self.word(destination)?;
        let mut heredocs = self.statement.heredocs.iter().peekable();
        for source in sources {
            if let Some(Heredoc { name, expands, body, .. }) = heredocs.next_if(|next| next.marker == *source)
            {
                let body = if *expands { Word::parse_body(body)? } else { Word::literal(body) };
                transfer.inline.push((name.clone(), body));
            } else {
                check_local(source)?;
                transfer.paths.push(self.word(source)?);
            }
        }
        match heredocs.next() {
            Some(stray) => Err(format!("write {} as a source, with no space in it", stray.marker)),
            None => Ok(transfer),
        }
    }

    /// `NAME=VALUE ...`, or the older `NAME the whole value`.
    fn pairs(&self) -> Result<Vec<(Word, Word)>, String> {
        match first_word(self.arguments()?) {
            (name, value) if !split(self.arguments()?, self.escape)[0].contains('=') && !value.is_empty() => {
                Ok(vec![(self.word(name)?, self.word(value)?)])
            }
            _ => self.each(|piece| match piece.split_once('=') {
                Some((name, value)) if !name.is_empty() => Ok((self.word(name)?, self.word(value)?)),
                _ => Err(format!("expected NAME=VALUE, not '{piece:.64}': quote a value that has spaces")),
            }),
        }
    }

    fn arg(&self, piece: &str) -> Result<Arg, String> {
        match piece.split_once('=') {
            Some(("", _)) => Err("write ARG NAME or ARG NAME=DEFAULT, with no space around the =".into()),
            Some((name, default)) => Ok(Arg { name: name.to_owned(), default: Some(self.word(default)?) }),
            None => Ok(Arg { name: piece.to_owned(), default: None }),
        }
    }

    fn each<T>(&self, parse: impl Fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
        split(self.arguments()?, self.escape).into_iter().map(parse).collect()
    }

    /// For an instruction that takes no flags.
    fn arguments(&self) -> Result<&str, String> {
        self.without_flags(&self.statement.arguments)
    }

    fn without_flags<'a>(&self, arguments: &'a str) -> Result<&'a str, String> {
        match arguments {
            "" => Err(format!("{} needs an argument", self.statement.keyword)),
            flagged if flagged.starts_with("--") => {
                Err(self.unsupported(flagged.split(['=', ' ', '\t']).next().unwrap_or(flagged)))
            }
            arguments => Ok(arguments),
        }
    }

    fn unsupported(&self, flag: &str) -> String {
        format!("{} {flag:.64} is not supported", self.statement.keyword)
    }

    fn word(&self, text: &str) -> Result<Word, String> {
        Word::parse(text, self.escape)
    }
}

/// What is not a JSON list of strings is for the shell, such as `[ -e file ]`.
fn program(text: &str) -> Program {
    serde_json::from_str(text).map_or_else(|_| Program::Shell(text.to_owned()), Program::Exec)
}

/// The value of `--chmod`.
pub fn mode(text: &str) -> Result<u32, String> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777 && !text.starts_with('+'));
    mode.ok_or_else(|| format!("--chmod takes an octal mode such as 755, not '{text:.64}'"))
}

pub fn check_local(source: &str) -> Result<(), String> {
    if source.contains("://") || source.starts_with("git@") {
        return Err("a source cannot be a URL: download it into the context first".into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn instruction(text: &str) -> Instruction {
        let mut dockerfile = Dockerfile::parse(format!("FROM a\n{text}").as_bytes()).unwrap();
        dockerfile.stages.remove(0).steps.remove(0).instruction
    }

    fn shell(script: &str) -> Instruction {
        Instruction::Run(Program::Shell(script.into()), Network::Default)
    }

    #[test]
    fn run_has_five_forms() {
        assert_eq!(
            instruction(r#"RUN ["a", "$b"]"#),
            Instruction::Run(Program::Exec(vec!["a".into(), "$b".into()]), Network::Default)
        );
        assert_eq!(instruction("RUN [ -e a ] # b"), shell("[ -e a ] # b"));
        assert_eq!(instruction("RUN <<E\na\nb\nE"), shell("a\nb\n"));
        assert_eq!(instruction("RUN python3 <<'E' >out\na\nE"), shell("python3 <<'E' >out\na\nE\n"));
        assert_eq!(
            instruction("RUN <<E\n#!/bin/x\nE"),
            Instruction::RunScript("#!/bin/x\n".into(), Network::Default)
        );
    }

    #[test]
    fn run_takes_a_network() {
        assert_eq!(instruction("RUN --network=default a --b"), shell("a --b"));
        let alone = Instruction::Run(Program::Shell("a\n".into()), Network::None);
        assert_eq!(instruction("RUN --network=none <<E\na\nE"), alone);
    }

    #[test]
    fn env_has_two_forms() {
        let pair = |name, value| (Word::literal(name), Word::literal(value));
        assert_eq!(instruction("ENV a b  c=d"), Instruction::Env(vec![pair("a", "b  c=d")]));
        assert_eq!(
            instruction(r#"ENV a="b c" d=e=\ f"#),
            Instruction::Env(vec![pair("a", "b c"), pair("d", "e= f")])
        );
    }

    #[test]
    fn copy_takes_flags_and_a_list() {
        let expected = Transfer {
            from: Some(Word::literal("b")),
            chmod: Some(Word::literal("755")),
            paths: vec![Word::literal("x y")],
            destination: Word::literal("/z/"),
            ..Transfer::default()
        };
        assert_eq!(instruction(r#"COPY --from=b  --chmod=755 ["x y", "/z/"]"#), Instruction::Copy(expected));
    }

    #[test]
    fn a_refusal_names_its_line_and_cause() {
        for (text, cause) in [
            ("VOLUME /a", "VOLUME is not supported"),
            ("&& make", "'&&' is not an instruction"),
            ("RUN --mount=type=cache,target=/a b", "RUN --mount is not supported"),
            ("RUN --network=none --mount=type=cache a", "RUN --mount is not supported"),
            ("RUN --network=host a", "--network=none"),
            ("RUN --network=none", "needs an argument"),
            ("FROM --platform=linux/arm64 a", "FROM --platform is not supported"),
            ("FROM b AS FIRST", "named 'first' too"),
            ("COPY --link a b", "COPY --link is not supported"),
            ("ADD --from=a b c", "ADD --from is not supported"),
            ("ADD https://example.invalid/$a /b", "URL"),
            ("COPY a", "a source and a destination"),
            ("COPY --chmod=+x a b", "octal"),
            ("COPY <<E /a\nb\n E", "never ends"),
            ("ENV a=b c", "NAME=VALUE"),
            ("ENV a", "NAME=VALUE"),
            ("SHELL bash -c", "JSON"),
            ("WORKDIR", "needs an argument"),
            ("RUN []", "needs a program"),
        ] {
            let failure = Dockerfile::parse(format!("FROM a AS first\n\n{text}").as_bytes()).unwrap_err();
            assert!(failure.line == 3 && failure.reason.contains(cause), "{text}: {failure:?}");
        }
        assert_eq!(Dockerfile::parse(b"ARG a\nRUN b\nFROM c").unwrap_err().line, 2);
        assert!(Dockerfile::parse(b"# nothing\n").is_err());
    }
}
