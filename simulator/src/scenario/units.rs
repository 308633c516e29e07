//! Figures with units, as people write them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Count,
    Time,
    Bytes,
    Bandwidth,
    Rate,
    Share,
}

const TIMES: &str = "ns=1e-9 us=1e-6 µs=1e-6 μs=1e-6 ms=1e-3 s=1 sec=1 second=1 min=60 minute=60 h=3600 hr=3600 hour=3600 \
    d=86400 day=86400";
const SIZES: &str =
    "B=1 kB=1e3 KB=1e3 MB=1e6 GB=1e9 TB=1e12 PB=1e15 KiB=1024 MiB=1048576 GiB=1073741824 TiB=1099511627776";
const BITS: &str = "Mbps=125e3 Gbps=125e6 Tbps=125e9 Mbit/s=125e3 Gbit/s=125e6 Tbit/s=125e9";

impl Unit {
    pub fn parse(self, text: &str) -> Result<f64, String> {
        let text = text.trim();
        let is_numeric = |letter: char| letter.is_ascii_digit() || "+-._,e".contains(letter);
        let (number, unit) = text.split_at(text.find(|letter| !is_numeric(letter)).unwrap_or(text.len()));
        if number.contains(',') {
            return Err(format!(
                "{text:?} has a comma, which could mean thousands or a fraction; write 1500 or 1.5"
            ));
        }
        let unit: String = unit.split_whitespace().collect();
        let value = number
            .replace('_', "")
            .parse::<f64>()
            .ok()
            .zip(self.scale(&unit))
            .map(|(number, scale)| number * scale);
        let is_fit = |value: &f64| value.is_finite() && (self != Self::Count || value.fract() == 0.0);
        value.filter(is_fit).ok_or_else(|| format!("{text:?} is not {}", self.hint()))
    }

    pub fn show(self, value: f64) -> String {
        let steps: &[(f64, &str)] = match self {
            Self::Count => return grouped(value),
            Self::Rate => return format!("{}/s", grouped(value)),
            Self::Bandwidth => return Self::Bytes.show(value) + "/s",
            Self::Share => &[(0.01, "%")],
            Self::Time if value == 0.0 => &[(1.0, " s")],
            Self::Time => &[(1e-6, " us"), (1e-3, " ms"), (1.0, " s"), (60.0, " min"), (3600.0, " h")],
            Self::Bytes => {
                &[(1.0, " B"), (1e3, " kB"), (1e6, " MB"), (1e9, " GB"), (1e12, " TB"), (1e15, " PB")]
            }
        };
        let (scale, unit) = steps.iter().rfind(|(scale, _)| value >= *scale).unwrap_or(&steps[0]);
        let number = value / scale;
        let decimals = if number > 0.0 { (2.0 - number.log10().floor()).clamp(0.0, 6.0) as usize } else { 0 };
        let digits = format!("{number:.decimals$}");
        format!(
            "{}{unit}",
            if decimals > 0 { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits }
        )
    }

    fn scale(self, unit: &str) -> Option<f64> {
        let find = |table: &str, unit: &str| {
            table
                .split_whitespace()
                .find_map(|entry| entry.strip_prefix(unit)?.strip_prefix('=')?.parse::<f64>().ok())
        };
        let time = |unit: &str| {
            find(TIMES, unit).or_else(|| find(TIMES, unit.strip_suffix('s').filter(|unit| unit.len() > 1)?))
        };
        match (self, unit) {
            (Self::Count | Self::Share, "") => Some(1.0),
            (Self::Share, "%") => Some(0.01),
            (Self::Count | Self::Share, _) | (_, "") => None,
            (Self::Time, _) => time(unit),
            (Self::Bytes, _) => find(SIZES, unit),
            (Self::Bandwidth, _) => find(BITS, unit).or_else(|| find(SIZES, unit.strip_suffix("/s")?)),
            (Self::Rate, _) => Some(1.0 / time(unit.strip_prefix('/')?)?),
        }
    }

    fn hint(self) -> &'static str {
        match self {
            Self::Count => "a whole number, such as 160 or 3_000_000",
            Self::Time => "a time, such as \"17.4 min\"; the units are us, ms, s, min, h and d",
            Self::Bytes => {
                "a size, such as \"250 TB\"; the units are B, kB, MB, GB, TB and PB, or KiB to TiB"
            }
            Self::Bandwidth => "a bandwidth, such as \"5 GB/s\" or \"400 Gbps\"",
            Self::Rate => "a rate, such as \"3000/s\" or \"10/min\"",
            Self::Share => "a share, such as \"80%\" or 0.8",
        }
    }
}

fn grouped(value: f64) -> String {
    let digits = format!("{value:.0}");
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}
