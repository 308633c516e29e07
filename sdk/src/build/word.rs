//! An instruction's arguments: quotes, escapes and variables. A word is parsed before anything runs, and
//! expanded when its step comes.

use std::iter::Peekable;
use std::str::Chars;

/// Of `${a:-${b:-...}}`.
const MAX_DEPTH: usize = 32;

/// Of a word once it is expanded. Each `ENV a=$a$a` doubles one.
const MAX_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Word(Vec<Part>);

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Text(String),
    Variable(String),
    /// `${name:-word}` and its kin. With the colon, an empty variable counts as unset.
    Choice {
        name: String,
        colon: bool,
        operator: Operator,
        word: Word,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operator {
    Default,
    Alternative,
    Required,
}

impl Word {
    pub fn parse(text: &str, escape: char) -> Result<Self, String> {
        Lexer { rest: text.chars().peekable(), escape, quotes: true }.word(0)
    }

    /// The body of a heredoc, where quotes are ordinary characters.
    pub fn parse_body(text: &str) -> Result<Self, String> {
        Lexer { rest: text.chars().peekable(), escape: '\\', quotes: false }.word(0)
    }

    pub fn literal(text: &str) -> Self {
        Self(vec![Part::Text(text.to_owned())])
    }

    /// What it says, if it has no variables.
    pub fn constant(&self) -> Option<&str> {
        match &self.0[..] {
            [] => Some(""),
            [Part::Text(text)] => Some(text),
            _ => None,
        }
    }

    pub fn expand<'a>(&self, lookup: &impl Fn(&str) -> Option<&'a str>) -> Result<String, String> {
        let mut expanded = String::new();
        for part in &self.0 {
            match part {
                Part::Text(text) => expanded += text,
                Part::Variable(name) => expanded += lookup(name).unwrap_or_default(),
                Part::Choice { name, colon, operator, word } => {
                    match (operator, lookup(name).filter(|value| !(*colon && value.is_empty()))) {
                        (Operator::Default | Operator::Required, Some(value)) => expanded += value,
                        (Operator::Default, None) | (Operator::Alternative, Some(_)) => {
                            expanded += &word.expand(lookup)?;
                        }
                        (Operator::Alternative, None) => {}
                        (Operator::Required, None) => {
                            return Err(format!("{name} needs a value. {}", word.expand(lookup)?)
                                .trim()
                                .into());
                        }
                    }
                }
            }
            if expanded.len() > MAX_BYTES {
                return Err(format!("a value expands to more than {MAX_BYTES} bytes"));
            }
        }
        Ok(expanded)
    }

    fn push(&mut self, character: char) {
        match self.0.last_mut() {
            Some(Part::Text(text)) => text.push(character),
            _ => self.0.push(Part::Text(character.into())),
        }
    }
}

struct Lexer<'a> {
    rest: Peekable<Chars<'a>>,
    escape: char,
    quotes: bool,
}

impl Lexer<'_> {
    /// Reads to the end or, inside `depth` braces, to the one that closes.
    fn word(&mut self, depth: usize) -> Result<Word, String> {
        let (mut word, mut quote) = (Word::default(), None);
        while let Some(character) = self.rest.next() {
            match (character, quote) {
                _ if Some(character) == quote => quote = None,
                (_, Some('\'')) => word.push(character),
                ('\'' | '"', None) if self.quotes => quote = Some(character),
                ('}', None) if depth > 0 => return Ok(word),
                ('$', _) => self.variable(&mut word, depth)?,
                _ if character == self.escape => {
                    let escapes_all = self.quotes && quote.is_none();
                    let special = |next: &char| *next == '$' || *next == character || Some(*next) == quote;
                    word.push(self.rest.next_if(|next| escapes_all || special(next)).unwrap_or(character));
                }
                _ => word.push(character),
            }
        }
        match quote {
            Some(quote) => Err(format!("a {quote} is never closed")),
            None if depth > 0 => Err("a ${ is never closed".into()),
            None => Ok(word),
        }
    }

    fn variable(&mut self, word: &mut Word, depth: usize) -> Result<(), String> {
        let braced = self.rest.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| self.rest.next_if(|next| next.is_alphanumeric() || *next == '_')).collect();
        match (braced, name.is_empty()) {
            (false, true) => word.push('$'),
            (true, true) => return Err("a ${ has no name after it".into()),
            (false, false) => word.0.push(Part::Variable(name)),
            (true, false) => word.0.push(self.braced(name, depth)?),
        }
        Ok(())
    }

    fn braced(&mut self, name: String, depth: usize) -> Result<Part, String> {
        let colon = self.rest.next_if_eq(&':').is_some();
        let operator = match self.rest.next() {
            Some('}') if !colon => return Ok(Part::Variable(name)),
            Some('-') => Operator::Default,
            Some('+') => Operator::Alternative,
            Some('?') => Operator::Required,
            Some(other) => {
                return Err(format!("'{other}' after ${{{name} is not supported: use :-, :+, :?, -, + or ?"));
            }
            None => return Err("a ${ is never closed".into()),
        };
        if depth >= MAX_DEPTH {
            return Err(format!("variables are nested more than {MAX_DEPTH} deep"));
        }
        Ok(Part::Choice { name, colon, operator, word: self.word(depth + 1)? })
    }
}

/// Cuts `text` at the spaces that are neither quoted nor escaped. The pieces keep their quotes.
pub fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut escaped) = (None, false);
    let separates = |character: char| {
        match quote {
            _ if escaped => escaped = false,
            Some(open) if character == open => quote = None,
            Some('\'') => {}
            _ if character == escape => escaped = true,
            None if matches!(character, '\'' | '"') => quote = Some(character),
            None => return character.is_ascii_whitespace(),
            Some(_) => {}
        }
        false
    };
    text.split(separates).filter(|piece| !piece.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lookup(name: &str) -> Option<&'static str> {
        [("a", "1"), ("empty", ""), ("odd", "'$a'")].iter().find(|pair| pair.0 == name).map(|pair| pair.1)
    }

    fn expand(text: &str) -> Result<String, String> {
        Word::parse(text, '\\')?.expand(&lookup)
    }

    #[test]
    fn variables_and_quotes_work_as_in_a_shell() {
        for (text, expected) in [
            ("$a/${a}x/$ax", "1/1x/"),
            ("${no:-d} ${empty:-d} ${empty-d} ${a:-d}", "d d  1"),
            ("${no:+d} ${empty:+d} ${empty+d} ${a:+d}", "  d d"),
            ("${no:-${empty:-'}'$a}}", "}1"),
            (r#"'$a' "$a" \$a "\$a" "\n" \n "it's""#, r"$a 1 $a $a \n n it's"),
            ("$odd", "'$a'"),
            ("5$ $(x) } é", "5$ $(x) } é"),
        ] {
            assert_eq!(expand(text).as_deref(), Ok(expected), "{text}");
        }
    }

    #[test]
    fn what_is_malformed_is_named() {
        let deep = "${a:-".repeat(10_000);
        for (text, cause) in [
            ("'a", "never closed"),
            ("${a", "never closed"),
            ("${a:-b", "never closed"),
            ("${}", "no name"),
            ("${a#b}", "not supported"),
            ("${empty:?say which}", "empty needs a value. say which"),
            (&deep, "nested"),
        ] {
            assert!(expand(text).unwrap_err().contains(cause), "{text:.20}");
        }
    }

    #[test]
    fn a_heredoc_keeps_its_quotes() {
        let body = Word::parse_body("'$a' \"\\n\" \\$a it's\n").unwrap();
        assert_eq!(body.expand(&lookup).unwrap(), "'1' \"\\n\" $a it's\n");
    }

    #[test]
    fn another_escape_frees_the_backslash() {
        assert_eq!(Word::parse(r"c:\d`$a", '`').unwrap().constant(), Some(r"c:\d$a"));
    }

    #[test]
    fn splitting_respects_quotes_and_escapes() {
        assert_eq!(split(" a=\"b c\"\td\\ e  'f\\' g", '\\'), ["a=\"b c\"", "d\\ e", "'f\\'", "g"]);
    }
}
