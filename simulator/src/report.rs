//! A run as one HTML page, which needs no script and no other file.

use std::fmt::{self, Display, Formatter};

use html_escape::encode_text;

use crate::Outcome;
use crate::outcome::Sample;
use crate::scenario::Parameter;
use crate::scenario::units::Unit;

const STYLE: &str = "\
:root{color-scheme:light dark;font:15px/1.45 system-ui,sans-serif}body{max-width:1180px;margin:2em auto;padding:0 1em}\
table{border-collapse:collapse}td,th{text-align:left;padding:.2em 1.5em .2em 0;border-bottom:1px solid #8883;vertical-align:top}\
main{display:grid;grid-template-columns:repeat(auto-fit,minmax(min(100%,440px),1fr));gap:1em 2em;margin:2em 0}figure{margin:0}\
figcaption span{margin-left:1em;white-space:nowrap}svg text{font-size:12px;fill:currentColor}line{stroke:#8884}\
path{fill:none;stroke-width:1.4;stroke-linecap:round;stroke-linejoin:round}";

const COLOURS: [&str; 3] = ["#2b7bd6", "#e0701c", "#2a9d6f"];
/// Of the area inside a plot's axes.
const WIDTH: f64 = 460.0;
const HEIGHT: f64 = 190.0;

type Line = (&'static str, fn(&Sample) -> f64);

const PLOTS: [(&str, Unit, &[Line]); 6] = [
    ("Sandboxes", Unit::Count, &[("alive", |s| s.sandboxes), ("waiting for a seat", |s| s.waiting)]),
    ("Creates", Unit::Rate, &[("in the busiest second", |s| s.creates_per_second)]),
    ("Create latency", Unit::Time, &[("p99", |s| s.create_p99_s), ("p50", |s| s.create_p50_s)]),
    (
        "Sandboxes on a node",
        Unit::Count,
        &[
            ("most", |s| s.most_on_a_node),
            ("median", |s| s.median_on_a_node),
            ("fewest", |s| s.fewest_on_a_node),
        ],
    ),
    (
        "In use",
        Unit::Share,
        &[
            ("memory of the fullest node", |s| s.fullest_memory_share),
            ("all memory", |s| s.memory_share),
            ("cores", |s| s.cpu_share),
        ],
    ),
    ("Store traffic", Unit::Bandwidth, &[("mean between samples", |s| s.store_bytes_per_second)]),
];

#[derive(Debug)]
pub struct Report<'a> {
    pub title: &'a str,
    pub outcome: &'a Outcome,
}

impl Display for Report<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let (title, outcome) = (encode_text(self.title), self.outcome);
        writeln!(
            out,
            "<!DOCTYPE html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>"
        )?;
        writeln!(out, "<title>dsec sim: {title}</title><style>{STYLE}</style><h1>{title}</h1>")?;
        writeln!(
            out,
            "<p>Every figure is <b>simulated</b>, with seed {}. The load is an input.<table>",
            outcome.seed
        )?;
        outcome
            .summary()
            .iter()
            .try_for_each(|(name, figure)| writeln!(out, "<tr><th>{name}<td>{figure}"))?;
        writeln!(out, "</table><main>")?;
        PLOTS.iter().try_for_each(|(name, unit, lines)| plot(out, name, *unit, lines, &outcome.samples))?;
        writeln!(out, "</main><h2>Parameters</h2><table><tr><th>Key<th>Value<th>Source")?;
        for Parameter { key, value, source } in &outcome.parameters {
            writeln!(out, "<tr><td>{}<td>{}<td>{source}", encode_text(key), encode_text(value))?;
        }
        writeln!(out, "</table></html>")
    }
}

fn plot(out: &mut Formatter<'_>, name: &str, unit: Unit, lines: &[Line], samples: &[Sample]) -> fmt::Result {
    write!(out, "<figure><figcaption><b>{name}</b>")?;
    lines
        .iter()
        .zip(COLOURS)
        .try_for_each(|((label, _), colour)| write!(out, " <span style='color:{colour}'>{label}</span>"))?;
    write!(
        out,
        "</figcaption><svg role=img aria-label='{name}' viewBox='-72 -10 {} {}'>",
        WIDTH + 100.0,
        HEIGHT + 34.0
    )?;
    let highest = lines.iter().flat_map(|(_, value)| samples.iter().map(value)).fold(0.0, f64::max);
    let step =
        round_step(highest.max(if matches!(unit, Unit::Time | Unit::Share) { 1e-3 } else { 4.0 }) / 4.0);
    let top = (highest / step).ceil().max(1.0) * step;
    for value in (0..=(top / step).round() as u32).map(|count| f64::from(count) * step) {
        let (y, label) = (HEIGHT * (1.0 - value / top), unit.show(value));
        write!(
            out,
            "<line x2={WIDTH} y1={y:.1} y2={y:.1} /><text x=-6 y={:.1} text-anchor=end>{label}</text>",
            y + 4.0
        )?;
    }
    let [first, last] =
        [samples.first(), samples.last()].map(|sample| sample.map_or(0.0, |sample| sample.time_s));
    let span = (last - first).max(1e-3);
    let scale = [3600.0, 60.0].into_iter().find(|scale| span >= 5.0 * scale).unwrap_or(1.0);
    let tick = scale * round_step(span / scale / 7.0);
    let x = |time: f64| WIDTH * (time - first) / span;
    for time in ((first / tick).ceil() as u64..=(last / tick) as u64).map(|count| count as f64 * tick) {
        let label = if scale == 60.0 { format!("{} min", time / 60.0) } else { Unit::Time.show(time) };
        write!(out, "<text x={:.1} y={} text-anchor=middle>{label}</text>", x(time), HEIGHT + 18.0)?;
    }
    for ((_, value), colour) in lines.iter().zip(COLOURS) {
        write!(out, "<path stroke='{colour}' d='")?;
        let mut is_broken = true;
        for sample in samples {
            let (x, y) = (x(sample.time_s), HEIGHT * (1.0 - value(sample) / top));
            // A time with no creates has no latency, and one point between two such is still a dot.
            match (std::mem::replace(&mut is_broken, y.is_nan()), y.is_nan()) {
                (_, true) => {}
                (true, _) => write!(out, "M{x:.1} {y:.1}h0")?,
                (false, _) => write!(out, "L{x:.1} {y:.1}")?,
            }
        }
        write!(out, "'/>")?;
    }
    writeln!(out, "</svg></figure>")
}

/// The first of 1, 2, 5, 10, 20 and so on, or of their tenths, that is at least `least`.
fn round_step(least: f64) -> f64 {
    let power = 10_f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].map(|digit| digit * power).into_iter().find(|step| *step >= least).unwrap_or(10.0 * power)
}
