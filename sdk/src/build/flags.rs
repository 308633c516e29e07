//! The `--name=value` words at the start of an instruction.

use super::lines::Statement;
use super::word::{Word, split};

/// Each is taken by its name, and one that is left over is refused.
#[derive(Debug)]
pub struct Flags<'a> {
    keyword: &'a str,
    given: Vec<(String, Option<String>)>,
}

impl<'a> Flags<'a> {
    /// Also gives the arguments after them.
    pub fn of(Statement { keyword, arguments, .. }: &'a Statement) -> (Self, &'a str) {
        let (mut flags, mut rest) = (Self { keyword, given: Vec::new() }, arguments.as_str());
        for word in split(arguments, '\\').into_iter().take_while(|word| word.starts_with("--")) {
            rest = rest[word.len()..].trim_start();
            if word == "--" {
                break;
            }
            let word = unquote(word);
            let (name, value) =
                word.split_once('=').map_or((&*word, None), |(name, value)| (name, Some(value)));
            flags.given.push((name.to_owned(), value.map(str::to_owned)));
        }
        (flags, rest)
    }

    /// For one that may be given many times.
    pub fn texts(&mut self, name: &str) -> Result<Vec<String>, String> {
        let found = self.given.extract_if(.., |(own, _)| own == name);
        found.map(|(_, value)| value.ok_or_else(|| format!("write {name}=VALUE"))).collect()
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>, String> {
        let mut texts = self.texts(name)?;
        if texts.len() > 1 {
            Err(format!("give {name} once"))
        } else {
            Ok(texts.pop().filter(|text| !text.is_empty()))
        }
    }

    pub fn word(&mut self, name: &str) -> Result<Option<Word>, String> {
        self.text(name)?.as_deref().map(Word::parse_body).transpose()
    }

    /// With no value, it is true.
    pub fn switch(&mut self, name: &str) -> Result<Option<bool>, String> {
        self.given
            .iter_mut()
            .filter(|(own, _)| own == name)
            .for_each(|(_, value)| _ = value.get_or_insert("true".into()));
        self.text(name)?.map(|text| boolean(name, &text)).transpose()
    }

    pub fn finish(self) -> Result<(), String> {
        self.given
            .first()
            .map_or(Ok(()), |(name, _)| Err(format!("{} {name:.64} is not supported", self.keyword)))
    }
}

pub fn boolean(name: &str, text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err(format!("{name} is true or false, not '{text:.64}'")),
    }
}

/// A flag loses its quotes before its variables are expanded.
fn unquote(word: &str) -> String {
    let (mut plain, mut rest, mut quote) = (String::new(), word.chars(), None);
    while let Some(character) = rest.next() {
        match character {
            '\\' => plain.extend(rest.next()),
            _ if quote == Some(character) => quote = None,
            '"' | '\'' if quote.is_none() => quote = Some(character),
            _ => plain.push(character),
        }
    }
    plain
}
