//! A `command` that is written as one text.

/// Splits it as Compose does, which is not quite as a shell would: a backslash escapes anything, `#` is text, and the
/// command ends at an operator. That and the rest of the text come second.
pub fn split(text: &str) -> Result<(Vec<String>, &str), &'static str> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut letters = text.char_indices();
    while let Some((at, letter)) = letters.next() {
        match (quote, letter) {
            (None | Some('"'), '\\') => {
                word.get_or_insert_default().push(letters.next().ok_or("it ends in a backslash")?.1)
            }
            (None, '"' | '\'') => (quote, word) = (Some(letter), word.or(Some(String::new()))),
            (Some(open), _) if open == letter => quote = None,
            (None, ' ' | '\t' | '\r' | '\n') => words.extend(word.take()),
            (None, ';' | '&' | '|' | '<' | '>') => {
                let is_descriptor =
                    |word: &String| letter == '>' && word.starts_with(|first: char| first.is_ascii_digit());
                words.extend(word.filter(|word| !is_descriptor(word)));
                return Ok((words, &text[at..]));
            }
            _ => word.get_or_insert_default().push(letter),
        }
    }
    words.extend(word);
    if quote.is_some() { Err("a quote is not closed") } else { Ok((words, "")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_those_that_compose_gives() {
        for (text, words, rest) in [
            (r#"sh -c "a \"b\" 'c'" '' d\ e #f"#, &["sh", "-c", r#"a "b" 'c'"#, "", "d e", "#f"][..], ""),
            ("tail -f /dev/null && true", &["tail", "-f", "/dev/null"], "&& true"),
            ("serve 2>log", &["serve"], ">log"),
        ] {
            let found = split(text).unwrap();
            assert_eq!(
                (found.0.iter().map(String::as_str).collect::<Vec<_>>(), found.1),
                (words.to_vec(), rest)
            );
        }
        assert!(split("a 'b").is_err() && split("a \\").is_err());
    }
}
