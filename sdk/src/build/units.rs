//! Modes, durations, sizes and platforms, as Docker writes them.

/// The value of `--chmod`.
#[derive(Clone, Debug, PartialEq)]
pub enum Mode {
    Octal(u32),
    /// As `chmod` takes it, such as `u=rwX,go=rX`.
    Symbolic(String),
}

impl Mode {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mode = octal(text).map_or_else(|| Self::Symbolic(text.to_owned()), Self::Octal);
        let wrong = || format!("--chmod takes a mode such as 755 or u+x, not '{text:.64}'");
        mode.apply(0, false).map(|_| mode).ok_or_else(wrong)
    }

    /// Gives `None` only for one that [`Self::parse`] refuses.
    pub fn apply(&self, mut mode: u32, is_folder: bool) -> Option<u32> {
        let clauses = match self {
            Self::Octal(mode) => return Some(*mode),
            Self::Symbolic(clauses) => clauses.split(','),
        };
        for clause in clauses {
            let (classes, actions) = clause.split_at(clause.find(['+', '-', '='])?);
            let class = |class| "ugoa".find(class).map(|index| [0o4700, 0o2070, 0o1007, 0o7777][index]);
            let mask = classes.chars().try_fold(0, |mask, name| Some(mask | class(name)?))?;
            let mask = if mask == 0 { 0o7777 } else { mask };
            let signs = actions.matches(['+', '-', '=']);
            for (sign, rights) in signs.zip(actions[1..].split(['+', '-', '='])) {
                let right = |name| match name {
                    'X' => Some(if is_folder || mode & 0o111 != 0 { 0o111 } else { 0 }),
                    'u' | 'g' | 'o' => Some((mode >> (3 * "ogu".find(name)?) & 7) * 0o111),
                    _ => "rwxst".find(name).map(|index| [0o444, 0o222, 0o111, 0o6000, 0o1000][index]),
                };
                let bits = rights.chars().try_fold(0, |bits, name| Some(bits | right(name)?))? & mask;
                mode = match sign {
                    "+" => mode | bits,
                    "-" => mode & !bits,
                    _ => mode & !mask | bits,
                };
            }
        }
        Some(mode)
    }
}

pub fn octal(text: &str) -> Option<u32> {
    u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777 && !text.starts_with('+'))
}

/// Such as `1m30s` or `0.5s`.
pub fn nanoseconds(text: &str) -> Result<u64, String> {
    const UNITS: [(&str, u64); 7] = [
        ("ns", 1),
        ("us", 1000),
        ("µs", 1000),
        ("ms", 1_000_000),
        ("s", 1_000_000_000),
        ("m", 60_000_000_000),
        ("h", 3_600_000_000_000),
    ];
    let parse = || {
        let (mut total, mut rest) = (0_u64, if text == "0" { "" } else { text });
        while !rest.is_empty() {
            let (number, after) = rest.split_at(rest.find(char::is_alphabetic)?);
            let (name, unit) = UNITS.iter().find(|(name, _)| after.starts_with(name))?;
            (total, rest) = (total.checked_add(scale(number, *unit)?)?, &after[name.len()..]);
        }
        Some(total)
    };
    parse().ok_or_else(|| format!("'{text:.64}' is not a time such as 30s or 1m30s"))
}

/// Such as `512m` or `1.5GiB`. Each unit is 1,024 of the last.
pub fn bytes(text: &str) -> Result<u64, String> {
    let lower = text.to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let unit = unit.trim_end_matches('b').trim_end_matches('i');
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == unit);
    power
        .and_then(|power| scale(number.trim(), 1 << (10 * power)))
        .ok_or_else(|| format!("'{text:.64}' is not a size such as 64m"))
}

/// A decimal number of `unit`s.
fn scale(number: &str, unit: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = u128::from(format!("{whole}{fraction}").parse::<u64>().ok()?);
    (digits * u128::from(unit) / 10_u128.checked_pow(fraction.len().try_into().ok()?)?).try_into().ok()
}

/// The one on which sandboxes run.
pub const PLATFORM: &str = "linux/amd64";

pub fn check_platform(text: &str) -> Result<(), String> {
    let lower = text.to_ascii_lowercase();
    let machine = lower.strip_prefix("linux/").unwrap_or(&lower);
    let (architecture, variant) = machine.split_once('/').unwrap_or((machine, "v1"));
    let is_ours = matches!(architecture, "linux" | "amd64" | "x86_64" | "x86-64")
        && matches!(variant, "v1" | "v2" | "v3" | "v4");
    is_ours
        .then_some(())
        .ok_or_else(|| format!("--platform='{text:.64}' cannot run here: sandboxes are {PLATFORM}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_are_those_of_chmod() {
        for (text, before, is_folder, after) in [
            ("0644", 0o777, false, 0o644),
            ("+x", 0o640, false, 0o751),
            ("u=rwX,go=rX", 0o600, false, 0o644),
            ("u=rwX,go=rX", 0o700, false, 0o755),
            ("a=rX", 0o600, true, 0o555),
            ("g=u-w,o=,u+s", 0o707, false, 0o4750),
        ] {
            assert_eq!(Mode::parse(text).unwrap().apply(before, is_folder), Some(after), "{text}");
        }
        for text in ["", "888", "17777", "+755", "z+x", "u+x,", "rwx"] {
            assert!(Mode::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_and_sizes_have_units() {
        let ms = |text| nanoseconds(text).ok().map(|ns| ns / 1_000_000);
        assert_eq!(["0", "1m30s", ".5s", "20ms", "1.5h"].map(ms), [0, 90_000, 500, 20, 5_400_000].map(Some));
        assert_eq!(["5", "s", "-1s", "1d", "1sec", "99999999999h"].map(ms), [None; 6]);
        assert_eq!(
            ["512", "64m", "1.5GiB", "2 kB"].map(|text| bytes(text).unwrap()),
            [512, 64 << 20, 3 << 29, 2048]
        );
        assert!(["", "m", "1x", "-1"].iter().all(|text| bytes(text).is_err()));
    }

    #[test]
    fn a_platform_has_several_names() {
        assert!(
            ["linux/amd64", "linux/x86_64", "amd64", "linux/amd64/v2"]
                .iter()
                .all(|it| check_platform(it).is_ok())
        );
        assert!(["", "linux/arm64", "windows/amd64"].iter().all(|text| check_platform(text).is_err()));
    }
}
