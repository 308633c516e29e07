//! Keeps secrets out of a step's output, however that is cut into pieces.

const MASK: &[u8] = b"****";

#[derive(Default)]
pub struct Redactor<'a> {
    secrets: Vec<&'a [u8]>,
    /// What may be the start of one.
    held: Vec<u8>,
}

impl<'a> Redactor<'a> {
    pub fn new(secrets: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let secrets = secrets.into_iter().map(<[u8]>::trim_ascii).filter(|secret| !secret.is_empty());
        let mut secrets: Vec<_> = secrets.collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self { secrets, held: Vec::new() }
    }

    /// Gives what can be shown so far.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(bytes);
        self.take(false)
    }

    pub fn finish(&mut self) -> Vec<u8> {
        self.take(true)
    }

    fn take(&mut self, is_last: bool) -> Vec<u8> {
        let (mut shown, mut rest) = (Vec::new(), &self.held[..]);
        while let [first, after @ ..] = rest {
            let may_begin =
                |secret: &&&[u8]| rest.starts_with(secret) || (!is_last && secret.starts_with(rest));
            rest = match self.secrets.iter().find(may_begin).map(|secret| rest.strip_prefix(*secret)) {
                Some(None) => break,
                Some(Some(after)) => {
                    shown.extend_from_slice(MASK);
                    after
                }
                None => {
                    shown.push(*first);
                    after
                }
            };
        }
        self.held = rest.to_vec();
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_wherever_the_output_is_cut() {
        let output = b"to token, a tokenised tok";
        for cut in 0..=output.len() {
            let mut redactor = Redactor::new([&b"token\n"[..], b"tokenised", b""]);
            let shown = [redactor.push(&output[..cut]), redactor.push(&output[cut..]), redactor.finish()];
            assert_eq!(shown.concat(), b"to ****, a **** tok", "{cut}");
        }
    }
}
