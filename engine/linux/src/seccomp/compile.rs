//! Rules as classic BPF. A program is written from its end, since every jump goes forward.
//!
//! The kernel compiles a filter anew for each sandbox, so equal verdicts share their code.

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter,
};

use super::{Abi, Verdict};

const NUMBER_OFFSET: u32 = 0;
const ARCH_OFFSET: u32 = 4;
const ARGUMENTS_OFFSET: u32 = 16;

const UNKNOWN: Verdict = Verdict::Return(libc::ENOSYS);

/// An instruction, by how many follow it.
type Label = usize;

struct Writer {
    reversed: Vec<sock_filter>,
    written: Vec<(Verdict, Label)>,
    has_listener: bool,
}

pub fn program(abis: &[Abi], has_listener: bool) -> Vec<sock_filter> {
    let mut writer = Writer { reversed: Vec::new(), written: Vec::new(), has_listener };
    let mut next = writer.emit_verdict(UNKNOWN);
    for abi in abis.iter().rev() {
        let search = writer.search(&ranges(abi));
        let body = writer.load(NUMBER_OFFSET, u32::MAX, search);
        next = writer.branch(BPF_JEQ, abi.arch, body, next);
    }
    writer.load(ARCH_OFFSET, u32::MAX, next);
    writer.reversed.reverse();
    writer.reversed
}

/// Each verdict with the first number that it holds for.
fn ranges(abi: &Abi) -> Vec<(u32, Verdict)> {
    let named = abi.verdicts.range(..abi.first_unknown).map(|(number, verdict)| (*number, *verdict));
    let (mut ranges, mut next) = (Vec::new(), 0);
    for (number, verdict) in named.chain([(abi.first_unknown, UNKNOWN)]) {
        ranges.extend((next < number).then_some((next, Verdict::Allow)));
        ranges.push((number, verdict));
        next = number + 1;
    }
    ranges.dedup_by_key(|(_, verdict)| *verdict);
    ranges
}

impl Writer {
    fn search(&mut self, ranges: &[(u32, Verdict)]) -> Label {
        if let [(_, verdict)] = ranges {
            return self.emit_verdict(*verdict);
        }
        let (below, above) = ranges.split_at(ranges.len() / 2);
        let (upper, lower) = (self.search(above), self.search(below));
        if upper == lower { upper } else { self.branch(BPF_JGE, above[0].0, upper, lower) }
    }

    fn emit_verdict(&mut self, verdict: Verdict) -> Label {
        let verdict = match verdict {
            Verdict::Report(_) | Verdict::Withhold if self.has_listener => Verdict::Ask,
            Verdict::Withhold => Verdict::Return(libc::ENOSYS),
            Verdict::Report(_) => Verdict::Return(libc::EPERM),
            Verdict::Ask if !self.has_listener => Verdict::Allow,
            other => other,
        };
        if let Some((_, place)) = self.written.iter().find(|(other, _)| *other == verdict) {
            return *place;
        }
        let place = match verdict {
            Verdict::Allow => self.write(BPF_RET, libc::SECCOMP_RET_ALLOW, [0, 0]),
            Verdict::Return(errno) => {
                self.write(BPF_RET, libc::SECCOMP_RET_ERRNO | errno.cast_unsigned(), [0, 0])
            }
            Verdict::Report(_) | Verdict::Withhold | Verdict::Ask => {
                self.write(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, [0, 0])
            }
            Verdict::Match { word, mask, cases, otherwise } => {
                let otherwise = self.emit_verdict(*otherwise);
                let first = cases.iter().rfold(otherwise, |next, (value, verdict)| {
                    let matched = self.emit_verdict(*verdict);
                    self.branch(BPF_JEQ, *value, matched, next)
                });
                self.load(ARGUMENTS_OFFSET + 4 * u32::from(word), mask, first)
            }
        };
        self.written.push((verdict, place));
        place
    }

    fn load(&mut self, offset: u32, mask: u32, then: Label) -> Label {
        self.bring_within(0, then);
        if mask != u32::MAX {
            self.write(BPF_ALU | BPF_AND, mask, [0, 0]);
        }
        self.write(BPF_LD | BPF_W | BPF_ABS, offset, [0, 0])
    }

    fn branch(&mut self, test: u32, value: u32, if_true: Label, if_false: Label) -> Label {
        // The second may put one more instruction in the way of the first.
        let places = [self.bring_within(u8::MAX - 1, if_true), self.bring_within(u8::MAX, if_false)];
        let skips = places.map(|place| self.distance(place).try_into().expect("it is within reach"));
        self.write(BPF_JMP | test, value, skips)
    }

    /// `place`, or a long jump to it if the next instruction would have to skip more than `most`.
    fn bring_within(&mut self, most: u8, place: Label) -> Label {
        match self.distance(place) {
            distance if distance <= most.into() => place,
            distance => self.write(BPF_JMP | BPF_JA, distance, [0, 0]),
        }
    }

    fn distance(&self, place: Label) -> u32 {
        (self.reversed.len() - place - 1).try_into().expect("a filter is short")
    }

    fn write(&mut self, code: u32, k: u32, [jt, jf]: [u8; 2]) -> Label {
        self.reversed.push(sock_filter { code: code.try_into().expect("an opcode is one byte"), jt, jf, k });
        self.reversed.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use super::super::{ARCH_X86_64, Policy};
    use super::*;

    const REPORT: u32 = libc::SECCOMP_RET_USER_NOTIF;

    fn interpret(program: &[sock_filter], arch: u32, number: u32, arguments: [u64; 6]) -> u32 {
        let halves = arguments.into_iter().flat_map(|it| [it & 0xffff_ffff, it >> 32]);
        let words: Vec<_> =
            [number, arch, 0, 0].into_iter().chain(halves.map(|it| it.try_into().unwrap())).collect();
        let (mut at, mut held) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = program[at];
            at += 1;
            match u32::from(code) {
                BPF_RET => return k,
                code if code == BPF_LD | BPF_W | BPF_ABS => held = words[k as usize / 4],
                code if code == BPF_ALU | BPF_AND => held &= k,
                code if code == BPF_JMP | BPF_JA => at += k as usize,
                code if code == BPF_JMP | BPF_JEQ => at += usize::from(if held == k { jt } else { jf }),
                _ => at += usize::from(if held >= k { jt } else { jf }),
            }
        }
    }

    fn check(abis: &[Abi]) {
        let program = program(abis, true);
        let seconds = (0..12).chain([0x586d, 0x5412, 0x4004_9409, 0xc018_9436, 0x9408, 0x5401]);
        let samples: Vec<_> = [0, 1, 2, 10, 16, 17, 40, 0x1000_0000]
            .into_iter()
            .flat_map(|a| {
                seconds.clone().flat_map(move |b| {
                    [(0, 1), (6, 1 << 23), (132, 1 << 32)].map(|(c, d)| [a, b, c, d, d, 0])
                })
            })
            .collect();
        for (abi, number) in abis.iter().flat_map(|abi| (0..1000).map(move |number| (abi, number))) {
            let unnamed = if number < abi.first_unknown { Verdict::Allow } else { UNKNOWN };
            let verdict = *abi.verdicts.get(&number).unwrap_or(&unnamed);
            for arguments in &samples {
                let expected = match verdict.given(arguments) {
                    Verdict::Allow => libc::SECCOMP_RET_ALLOW,
                    Verdict::Return(errno) => libc::SECCOMP_RET_ERRNO | errno.cast_unsigned(),
                    _ => REPORT,
                };
                assert_eq!(
                    interpret(&program, abi.arch, number, *arguments),
                    expected,
                    "{number} {arguments:?}"
                );
            }
        }
    }

    #[test]
    fn the_program_agrees_with_the_policy() {
        check(&Policy::default().0);
    }

    #[test]
    fn a_program_may_be_longer_than_a_jump() {
        let verdicts = (0..900_u16).map(|number| (number.into(), Verdict::Return((number % 7).into())));
        check(&[Abi { arch: ARCH_X86_64, first_unknown: 950, verdicts: verdicts.collect() }]);
    }
}
