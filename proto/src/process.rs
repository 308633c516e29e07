//! What Docker's names for signals, restarts and capabilities mean.

/// Those that root holds in a sandbox.
pub const CAPABILITIES: [&str; 14] = [
    "AUDIT_WRITE",
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "MKNOD",
    "NET_BIND_SERVICE",
    "NET_RAW",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

/// In the order of their numbers, from 1.
const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT/IOT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD/CLD CONT STOP \
                       TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO/POLL PWR SYS";
const FIRST_REAL_TIME: i32 = 34;
const LAST_REAL_TIME: i32 = 64;

/// Linux's number for a signal such as `SIGTERM`, `quit`, `9` or `SIGRTMIN+3`.
pub fn signal_number(text: &str) -> Result<i32, String> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let named = (1..).zip(SIGNALS.split(' ')).find(|(_, names)| names.split('/').any(|known| known == name));
    let offset = |base: &str, sign: &str| match name.strip_prefix(base)? {
        "" => Some(0),
        rest => rest.strip_prefix(sign)?.parse().ok().filter(|offset| (1..16).contains(offset)),
    };
    (text
        .parse()
        .ok()
        .filter(|number| (1..32).contains(number) || (FIRST_REAL_TIME..=LAST_REAL_TIME).contains(number)))
    .or(named.map(|(number, _)| number))
    .or(offset("RTMIN", "+").map(|offset: i32| FIRST_REAL_TIME + offset))
    .or(offset("RTMAX", "-").map(|offset| LAST_REAL_TIME - offset))
    .ok_or_else(|| format!("'{text:.64}' is not a signal such as SIGTERM or 9"))
}

/// When a main process is started again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restart {
    Never,
    /// At most so often.
    OnFailure(u32),
    Always,
}

impl Restart {
    pub fn parse(text: &str) -> Result<Self, String> {
        match (text, text.strip_prefix("on-failure:").and_then(|count| count.parse().ok())) {
            ("no", _) => Ok(Self::Never),
            ("always" | "unless-stopped", _) => Ok(Self::Always),
            ("on-failure", _) | (_, Some(0)) => Ok(Self::OnFailure(u32::MAX)),
            (_, Some(count)) => Ok(Self::OnFailure(count)),
            _ => Err(format!(
                "'{text:.64}' is none of no, always, unless-stopped, on-failure and on-failure:N"
            )),
        }
    }

    pub fn applies(self, exit_code: i32, restarts: u32) -> bool {
        match self {
            Self::Never => false,
            Self::OnFailure(most) => exit_code != 0 && restarts < most,
            Self::Always => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_has_several_names() {
        let numbers = ["SIGTERM", "quit", "9", "SIGRTMIN+3", "RTMAX", "IOT", "SYS"].map(signal_number);
        assert_eq!(numbers, [15, 3, 9, 37, 64, 6, 31].map(Ok));
        assert!(
            ["", "0", "32", "SIG9", "SIGNOPE", "RTMIN-1"].iter().all(|text| signal_number(text).is_err())
        );
    }
}
