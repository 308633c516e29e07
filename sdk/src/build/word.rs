//! An instruction's arguments: quotes, escapes and variables. A word is parsed before anything runs, and
//! expanded when its step comes.

use std::iter::Peekable;
use std::str::Chars;

use regex_lite::{NoExpand, Regex};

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
    /// `${name#pattern}` and its kin.
    Edit {
        name: String,
        place: Place,
        /// Written with its sign twice: the longest match goes, or every match.
        is_doubled: bool,
        pattern: Word,
    },
}

#[derive(Clone, Debug, PartialEq)]
enum Place {
    Prefix,
    Suffix,
    /// With the replacement.
    Anywhere(Word),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operator {
    Default,
    Alternative,
    Required,
}

impl Word {
    pub fn parse(text: &str, escape: char) -> Result<Self, String> {
        Lexer { rest: text.chars().peekable(), escape, quotes: true, is_pattern: false }.word(0, None)
    }

    /// The body of a heredoc, where quotes are ordinary characters.
    pub fn parse_body(text: &str) -> Result<Self, String> {
        Lexer { rest: text.chars().peekable(), escape: '\\', quotes: false, is_pattern: false }.word(0, None)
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
                Part::Edit { name, place, is_doubled, pattern } => {
                    let (value, pattern) = (lookup(name).unwrap_or_default(), pattern.expand(lookup)?);
                    let (star, rest) = if *is_doubled { (".*", ".*?") } else { (".*?", ".*") };
                    expanded += &match place {
                        Place::Prefix => regex("^", &pattern, star, "")?.replace(value, ""),
                        Place::Suffix => {
                            regex(&format!("^({rest})"), &pattern, ".*", "$")?.replace(value, "$1")
                        }
                        Place::Anywhere(with) => {
                            let (with, most) = (with.expand(lookup)?, usize::from(!is_doubled));
                            if most == 0 && with.len().saturating_mul(value.len()) > 64 * MAX_BYTES {
                                return Err(format!("{name} is too long to replace each match in it"));
                            }
                            regex("", &pattern, ".*", "")?.replacen(value, most, NoExpand(&with))
                        }
                    };
                }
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

/// A pattern has `*` and `?`, which a backslash makes ordinary.
fn regex(before: &str, pattern: &str, star: &str, after: &str) -> Result<Regex, String> {
    let (mut regex, mut rest) = (format!("(?s){before}"), pattern.chars());
    while let Some(character) = rest.next() {
        match character {
            '*' => regex += star,
            '?' => regex.push('.'),
            '\\' => regex += &regex_lite::escape(&rest.next().unwrap_or('\\').to_string()),
            other => regex += &regex_lite::escape(&other.to_string()),
        }
    }
    Regex::new(&(regex + after)).map_err(|error| format!("bad pattern '{pattern:.64}': {error}"))
}

struct Lexer<'a> {
    rest: Peekable<Chars<'a>>,
    escape: char,
    quotes: bool,
    /// Escapes stay, for [`regex`].
    is_pattern: bool,
}

impl Lexer<'_> {
    /// Reads to `end`, or else all that there is. It is inside `depth` braces.
    fn word(&mut self, depth: usize, end: Option<char>) -> Result<Word, String> {
        let (mut word, mut quote) = (Word::default(), None);
        while let Some(character) = self.rest.next() {
            match (character, quote) {
                _ if Some(character) == quote => quote = None,
                (_, Some('\'')) => word.push(character),
                ('\'' | '"', None) if self.quotes => quote = Some(character),
                (_, None) if Some(character) == end => return Ok(word),
                ('$', _) => self.variable(&mut word, depth)?,
                _ if character == self.escape && self.is_pattern => {
                    ['\\'].into_iter().chain(self.rest.next()).for_each(|kept| word.push(kept));
                }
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
            None if end == Some('/') => Err("a ${name/pattern needs a second /".into()),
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
        if depth >= MAX_DEPTH {
            return Err(format!("variables are nested more than {MAX_DEPTH} deep"));
        }
        let colon = self.rest.next_if_eq(&':').is_some();
        let operator = match self.rest.next() {
            Some('}') if !colon => return Ok(Part::Variable(name)),
            Some(sign @ ('#' | '%' | '/')) if !colon => return self.edit(name, sign, depth + 1),
            Some('-') => Operator::Default,
            Some('+') => Operator::Alternative,
            Some('?') => Operator::Required,
            Some(other) => {
                return Err(format!("'{other}' after ${{{name} is not supported: use :-, :+, :?, #, % or /"));
            }
            None => return Err("a ${ is never closed".into()),
        };
        Ok(Part::Choice { name, colon, operator, word: self.word(depth + 1, Some('}'))? })
    }

    fn edit(&mut self, name: String, sign: char, depth: usize) -> Result<Part, String> {
        let is_doubled = self.rest.next_if_eq(&sign).is_some();
        let was_pattern = std::mem::replace(&mut self.is_pattern, true);
        let pattern = self.word(depth, Some(if sign == '/' { '/' } else { '}' }))?;
        self.is_pattern = was_pattern;
        let place = match sign {
            '#' => Place::Prefix,
            '%' => Place::Suffix,
            _ => Place::Anywhere(self.word(depth, Some('}'))?),
        };
        Ok(Part::Edit { name, place, is_doubled, pattern })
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
        [("a", "1"), ("empty", ""), ("odd", "'$a'"), ("v", "a.b*/a.b")]
            .iter()
            .find(|pair| pair.0 == name)
            .map(|pair| pair.1)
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
            ("${v#*.} ${v##*.} ${v%.*} ${v%%.*} ${v#x}", "b*/a.b b a.b*/a a a.b*/a.b"),
            (r"${v/a/$a} ${v//a/$a} ${v/\*\//-} ${v/?.*/}", "1.b*/a.b 1.b*/1.b a.b-a.b "),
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
            ("${a:1}", "not supported"),
            ("${a/b}", "a second /"),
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
