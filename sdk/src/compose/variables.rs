//! `${NAME:-default}` and its kin.

const MAX_DEPTH: usize = 16;
const MAX_VALUE_BYTES: usize = 1 << 20;

/// `unset` hears of each variable that has neither a value nor a default.
pub fn interpolate<'a>(
    text: &str,
    look_up: &dyn Fn(&str) -> Option<&'a String>,
    unset: &mut dyn FnMut(&str),
) -> Result<String, String> {
    let mut expansion = Expansion { look_up, unset, out: String::new() };
    expansion.text(text, 0).map(|()| expansion.out)
}

struct Expansion<'a, 'b> {
    look_up: &'b dyn Fn(&str) -> Option<&'a String>,
    unset: &'b mut dyn FnMut(&str),
    out: String,
}

impl Expansion<'_, '_> {
    fn text(&mut self, mut rest: &str, depth: usize) -> Result<(), String> {
        while let Some((before, after)) = rest.split_once('$') {
            self.out += before;
            let (name, after_name) = split_name(after);
            rest = if let Some(inside) = after.strip_prefix('{') {
                let end =
                    closing_brace(inside).ok_or("a ${ is not closed: write $$ for a $ that is only text")?;
                self.braced(&inside[..end], depth + 1)?;
                &inside[end + 1..]
            } else if name.is_empty() {
                self.out.push('$');
                after.strip_prefix('$').unwrap_or(after)
            } else {
                self.braced(name, depth + 1)?;
                after_name
            };
            if self.out.len() > MAX_VALUE_BYTES {
                return Err(format!("a value may grow to at most {MAX_VALUE_BYTES} bytes"));
            }
        }
        self.out += rest;
        Ok(())
    }

    fn braced(&mut self, inside: &str, depth: usize) -> Result<(), String> {
        let (name, modifier) = split_name(inside);
        let value = (self.look_up)(name).filter(|value| !(modifier.starts_with(':') && value.is_empty()));
        let operation = modifier.strip_prefix(':').unwrap_or(modifier).split_at_checked(1);
        let malformed = || "what is in ${...} is no variable: write $$ for a $ that is only text".to_owned();
        match (operation, value) {
            _ if depth > MAX_DEPTH => {
                return Err(format!("variables may be nested at most {MAX_DEPTH} deep"));
            }
            _ if name.is_empty() => return Err(malformed()),
            (Some(("-", other)), None) | (Some(("+", other)), Some(_)) => self.text(other, depth)?,
            (Some(("?", why)), None) => {
                return Err(format!("the variable {name:.64} is required: {why:.256}"));
            }
            (Some(("-" | "?", _)), Some(value)) => self.out += value,
            (Some(("+", _)), None) => {}
            _ if !modifier.is_empty() => return Err(malformed()),
            (_, Some(value)) => self.out += value,
            (_, None) => (self.unset)(name),
        }
        Ok(())
    }
}

fn split_name(text: &str) -> (&str, &str) {
    let length = text.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_').count();
    text.split_at(if text.starts_with(|first: char| first.is_ascii_digit()) { 0 } else { length })
}

fn closing_brace(inside: &str) -> Option<usize> {
    let mut open = 1_usize;
    inside.bytes().position(|byte| {
        open = open + usize::from(byte == b'{') - usize::from(byte == b'}');
        open == 0
    })
}

#[cfg(test)]
mod tests {
    use super::super::node::Variables;
    use super::*;

    fn expand(text: &str) -> Result<String, String> {
        let variables = Variables::from([("A".into(), "a".into()), ("EMPTY".into(), String::new())]);
        interpolate(text, &|name| variables.get(name), &mut |_| ())
    }

    #[test]
    fn every_form_has_the_value_that_compose_gives() {
        for (text, value) in [
            ("$A ${A}b $Ab", "a ab "),
            ("$$A $$$A 5$ $1 $(x)", "$A $a 5$ $1 $(x)"),
            ("${EMPTY:-x} ${EMPTY-x} ${NONE-x}", "x  x"),
            ("${EMPTY:+x} ${EMPTY+x} ${NONE+x}", " x "),
            ("${NONE:-${EMPTY:-$A}}}", "a}"),
            (r#"${NONE:-{"k": 1}}"#, r#"{"k": 1}"#),
            ("${A:?why}${EMPTY?why}", "a"),
        ] {
            assert_eq!(expand(text).as_deref(), Ok(value), "{text}");
        }
    }

    #[test]
    fn what_is_no_variable_is_refused() {
        let deep = "${X:-".repeat(17) + &"}".repeat(17);
        for text in ["${", "${}", "${1}", "${A:}", "${A/x/y}", "${A é}", "${Aé}", "${EMPTY:?why}", &deep] {
            assert!(expand(text).is_err(), "{text}");
        }
    }
}
