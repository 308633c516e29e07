//! A Dockerfile's text as statements: continuations joined, comments dropped, heredocs attached.

use std::borrow::Cow;

use super::word::split;
use crate::error::BuildFailure;

#[derive(Debug)]
pub struct Statement {
    /// Where it begins, from 1.
    pub line: usize,
    /// In capitals.
    pub keyword: String,
    pub arguments: String,
    pub heredocs: Vec<Heredoc>,
}

#[derive(Debug)]
pub struct Heredoc {
    /// The word that opens it, such as `<<-"EOF"`.
    pub marker: String,
    pub name: String,
    /// False if its name is quoted.
    pub expands: bool,
    pub body: String,
}

impl Statement {
    pub fn text(&self) -> String {
        format!("{} {}", self.keyword, self.arguments)
    }
}

/// Gives the statements and the file's escape character.
pub fn read(bytes: &[u8]) -> Result<(Vec<Statement>, char), BuildFailure> {
    let text = String::from_utf8_lossy(bytes);
    // Comments may be in any encoding.
    let is_damaged = |part: &str| matches!(text, Cow::Owned(_)) && part.contains(char::REPLACEMENT_CHARACTER);
    let text = text.trim_start_matches('\u{feff}');
    if text.contains('\0') {
        return Err(BuildFailure::at(1, "the Dockerfile has NUL bytes, as UTF-16 does: save it as UTF-8"));
    }
    if text.contains('\r') && !text.contains('\n') {
        return Err(BuildFailure::at(1, "the Dockerfile's lines end in CR alone: save it with LF or CRLF"));
    }

    let escape = escape_directive(text)?;
    let mut lines = (1..).zip(text.lines().map(|line| line.trim_end_matches('\r')));
    let mut statements = Vec::new();
    while let Some((line, first)) = lines.find(has_code) {
        let (mut joined, mut piece) = (String::new(), first);
        while let Some(continued) = before_continuation(piece, escape) {
            joined += continued;
            piece = lines.find(has_code).map_or("", |(_, next)| next);
        }
        joined += piece;
        let (keyword, arguments) = first_word(&joined);
        let keyword = keyword.to_ascii_uppercase();

        let mut heredocs = Vec::new();
        let instruction = if keyword == "ONBUILD" { first_word(arguments).0 } else { &keyword };
        if ["RUN", "COPY", "ADD"].iter().any(|known| known.eq_ignore_ascii_case(instruction)) {
            for marker in markers(arguments) {
                let heredoc = heredoc(marker, &mut lines.by_ref().map(|(_, text)| text));
                heredocs.push(heredoc.map_err(|reason| BuildFailure::at(line, reason))?);
            }
        }
        if is_damaged(&joined) || heredocs.iter().any(|heredoc| is_damaged(&heredoc.body)) {
            return Err(BuildFailure::at(line, "this is not UTF-8: save the Dockerfile as UTF-8"));
        }
        statements.push(Statement { line, keyword, arguments: arguments.to_owned(), heredocs });
    }
    Ok((statements, escape))
}

/// The first word and the rest, both trimmed.
pub fn first_word(text: &str) -> (&str, &str) {
    let text = text.trim();
    text.split_once([' ', '\t']).map_or((text, ""), |(first, rest)| (first, rest.trim_start()))
}

fn has_code((_, line): &(usize, &str)) -> bool {
    line.trim_start().chars().next().is_some_and(|first| first != '#')
}

fn before_continuation(line: &str, escape: char) -> Option<&str> {
    line.trim_end_matches([' ', '\t']).strip_suffix(escape).filter(|before| !before.ends_with(escape))
}

/// Directives are comments of the form `# name=value` that nothing else comes before.
fn escape_directive(text: &str) -> Result<char, BuildFailure> {
    let directives = text.lines().map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
    for (line, (name, value)) in (1..).zip(directives) {
        match (name.trim().to_ascii_lowercase().as_str(), value.trim()) {
            ("escape", "`") => return Ok('`'),
            ("escape", "\\") => break,
            ("escape", other) => {
                return Err(BuildFailure::at(line, format!("the escape must be \\ or `, not '{other:.16}'")));
            }
            ("syntax" | "check", _) => {}
            _ => break,
        }
    }
    Ok('\\')
}

/// The words that open heredocs: `<<NAME`, `3<<-NAME`, `<< 'NAME'`, but not `<<<text` or `$((1 << 2))`.
fn markers(arguments: &str) -> Vec<String> {
    let (mut markers, mut in_arithmetic) = (Vec::new(), false);
    let mut words = split(arguments, '\\').into_iter();
    while let Some(word) = words.next() {
        if word.contains("((") || word.contains("))") {
            in_arithmetic = word.rfind("((") > word.rfind("))");
        }
        let opening = word.trim_start_matches(|first: char| first.is_ascii_digit());
        match opening.strip_prefix("<<") {
            Some(name) if in_arithmetic || name.contains('<') || word.contains("))") => {}
            Some("" | "-") => markers.extend(words.next().map(|name| format!("{opening}{name}"))),
            Some(_) => markers.push(opening.to_owned()),
            None => {}
        }
    }
    markers
}

fn heredoc<'a>(marker: String, lines: &mut impl Iterator<Item = &'a str>) -> Result<Heredoc, String> {
    let (quoted_name, strips_tabs) =
        marker.strip_prefix("<<-").map_or((&marker[2..], false), |name| (name, true));
    let name = quoted_name.replace(['\'', '"', '\\'], "");
    let (expands, mut body) = (name == quoted_name, String::new());
    for line in lines {
        let line = if strips_tabs { line.trim_start_matches('\t') } else { line };
        if line.trim_end_matches([' ', '\t']) == name {
            return Ok(Heredoc { marker, name, expands, body });
        }
        body.extend([line, "\n"]);
    }
    Err(format!("the heredoc never ends: no line has just '{name:.64}', with no space before it"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn statements(text: impl AsRef<[u8]>) -> Vec<String> {
        let show = |statement: Statement| {
            let bodies: String = statement.heredocs.iter().map(|doc| format!("[{}]", doc.body)).collect();
            format!("{} {} {}{bodies}", statement.line, statement.keyword, statement.arguments)
        };
        read(text.as_ref()).unwrap().0.into_iter().map(show).collect()
    }

    #[test]
    fn the_way_a_file_was_saved_changes_nothing() {
        let plain = "FROM a\nRUN b \\\n\n\n c\nCOPY <<E /f\nx\nE\n";
        let expected = ["1 FROM a", "2 RUN b  c", "6 COPY <<E /f[x\n]"];
        for text in [
            plain.to_owned(),
            plain.replace('\n', "\r\n"),
            format!("\u{feff}{}", plain.trim_end()),
            plain.replace("\nE\n", "\nE \n"),
            plain.replace("FROM ", "  from\t").replace("RUN", "Run"),
            plain.replace("\\\n\n", "\\ \t\n  # why \\\n"),
        ] {
            assert_eq!(statements(&text), expected, "{text:?}");
        }
    }

    #[test]
    fn the_escape_directive_counts_only_at_the_top() {
        assert_eq!(statements("# syntax=x\n#Escape = `\nRUN a\\\nRUN b`\nc"), ["3 RUN a\\", "4 RUN bc"]);
        assert_eq!(statements("# note\n# escape=`\nRUN a\\\nb"), ["3 RUN ab"]);
    }

    #[test]
    fn heredocs_are_found_anywhere_in_a_command() {
        let text = "RUN cat <<A >a && cat 3<<-'B' << C\n# 1\\\nA\n\t2\n\tB\nC\nRUN x";
        assert_eq!(statements(text), ["1 RUN cat <<A >a && cat 3<<-'B' << C[# 1\\\n][2\n][]", "7 RUN x"]);
    }

    #[test]
    fn look_alikes_open_no_heredoc() {
        for command in ["cat <<<a", "echo '<<A' \"b <<C\"", "echo $((1 << 2)) $(( 1 <<2 )) $((1 <<2))"] {
            assert_eq!(markers(command), [""; 0], "{command}");
        }
    }

    #[test]
    fn only_comments_may_be_in_another_encoding() {
        assert_eq!(statements(b"# caf\xe9\nFROM a"), ["2 FROM a"]);
        assert_eq!(read(b"FROM a\nRUN caf\xe9").unwrap_err().line, 2);
    }
}
