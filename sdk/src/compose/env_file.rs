//! `.env`, and the files of `env_file` and `label_file`.

use dsec_proto::{Fault, Result};

use super::node::Variables;
use super::variables::interpolate;

/// Of all that one file's values grow to.
const MAX_BYTES: usize = 16 << 20;

/// Adds the file's variables to `found`. In values, those of `outer` come before them. A `raw` value is taken as it is.
pub fn parse(name: &str, text: &str, is_raw: bool, outer: &Variables, found: &mut Variables) -> Result<()> {
    let (mut rest, mut bytes) = (text.trim_start(), 0);
    while !rest.is_empty() {
        let at_line = |why: String| {
            let line = 1 + text[..text.len() - rest.len()].matches('\n').count();
            Fault::invalid(format!("{name}:{line}: {why}"))
        };
        let (variable, after) = statement(rest, is_raw, outer, found).map_err(at_line)?;
        bytes += variable.as_ref().map_or(0, |(_, value)| value.len());
        if bytes > MAX_BYTES {
            return Err(at_line(format!("the values expand to over the limit of {MAX_BYTES} bytes")));
        }
        found.extend(variable);
        rest = after.trim_start();
    }
    Ok(())
}

type Statement<'a> = (Option<(String, String)>, &'a str);

/// The variable that `text` begins with, if any, and what follows it.
fn statement<'a>(
    text: &'a str,
    is_raw: bool,
    outer: &Variables,
    found: &Variables,
) -> Result<Statement<'a>, String> {
    let look_up = |name: &str| outer.get(name).or(found.get(name));
    let expand = |value: &str| interpolate(value, &look_up, &mut |_| ());
    if text.starts_with('#') {
        return Ok((None, split_line(text).1));
    }
    let text = text.strip_prefix("export").filter(|after| after.starts_with([' ', '\t'])).unwrap_or(text);
    let (name, after) = text.split_at(text.find(['=', ':', '\n']).unwrap_or(text.len()));
    let name = name.trim();
    if name.is_empty() || !name.chars().all(|letter| letter.is_alphanumeric() || "_.-[]".contains(letter)) {
        // The line is not shown, since it may be a secret.
        return Err("a line must be NAME=VALUE, with only letters, digits and _ . - in the name".into());
    }
    let Some(after) = after.strip_prefix(['=', ':']) else {
        return Ok((look_up(name).map(|value| (name.to_owned(), value.clone())), after));
    };
    let written = after.trim_start_matches([' ', '\t']);
    let (value, after) = match written.chars().next() {
        _ if is_raw => (split_line(after).0.to_owned(), split_line(after).1),
        Some('\'') => quoted(written, '\'')?,
        Some('"') => quoted(written, '"').and_then(|(value, after)| Ok((expand(&value)?, after)))?,
        _ => {
            let (line, after) = split_line(written);
            (expand(line.split_once(" #").map_or(line, |(value, _)| value).trim_end())?, after)
        }
    };
    Ok((Some((name.to_owned(), value)), after))
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

fn quoted(text: &str, quote: char) -> Result<(String, &str), String> {
    const ESCAPES: [(char, &str); 9] = [
        ('a', "\x07"),
        ('b', "\x08"),
        ('f', "\x0c"),
        ('n', "\n"),
        ('r', "\r"),
        ('t', "\t"),
        ('v', "\x0b"),
        ('\\', "\\"),
        ('$', "$$"),
    ];
    let (mut value, mut letters) = (String::new(), text[1..].chars());
    while let Some(letter) = letters.next() {
        if letter == quote {
            return Ok((value, letters.as_str()));
        }
        match (letter == '\\').then(|| letters.next()).flatten() {
            None => value.push(letter),
            Some(next) if next == quote => value.push(next),
            Some(next) => match ESCAPES.iter().find(|(known, _)| *known == next && quote == '"') {
                Some((_, meaning)) => value += meaning,
                None => value.extend([letter, next]),
            },
        }
    }
    Err(format!("a {quote} is not closed"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value_of(text: &str) -> Result<String> {
        let (outer, mut found) = (Variables::from([("OUTER".into(), "out".into())]), Variables::new());
        parse(".env", text, false, &outer, &mut found).map(|()| found.remove("A").unwrap_or_default())
    }

    #[test]
    fn every_form_has_the_value_that_compose_gives() {
        for (text, value) in [
            ("# A=0\n\nexport A = 1 # why", "1"),
            ("A: x#y", "x#y"),
            ("B=b\nOUTER=in\nA=$B-${OUTER}", "b-out"),
            (r"A='$B \n \'' # why", r"$B \n '"),
            (r#"A="\$B\t\"$OUTER\" \d""#, "$B\t\"out\" \\d"),
            ("A=\"two\nlines\"\nB=1", "two\nlines"),
            ("A=1\nA=", ""),
        ] {
            assert_eq!(value_of(text).unwrap(), value, "{text}");
        }
    }

    #[test]
    fn an_error_names_the_line_and_not_the_value() {
        for text in ["A=1\n\nB='secret", "A=1\n\nsecret word=1"] {
            let message = value_of(text).unwrap_err().message;
            assert!(message.starts_with(".env:3: ") && !message.contains("secret"), "{message}");
        }
    }
}
