import { useEffect, useRef, useState } from "preact/hooks";
import UPlot from "uplot";
import { clock, now } from "../lib/format";
import { timeTerms } from "../lib/query";
import { go, links } from "../lib/router";
import { useStore } from "../lib/store";
import { color, theme } from "../lib/theme";
import type { Moment } from "./history";
import type { Panel, Series } from "./panels";

const HEIGHT = 132;
const LEAST_SPAN_S = 60;
/** A press that moves further selects a span of time. */
const DRAG_PIXELS = 5;

const searchFor = (query: string, since: number, until?: number) =>
  links.search(`${query} ${timeTerms(since, until)}`.trim());

function options(panel: Panel, width: number, onHover: (index: number | null) => void): UPlot.Options {
  const axis = { stroke: color("muted"), font: "11px system-ui, sans-serif", ticks: { show: false } };
  return {
    width,
    height: HEIGHT,
    padding: [8, 8, 0, 0],
    legend: { show: false },
    cursor: {
      y: false,
      drag: { setScale: false, dist: DRAG_PIXELS },
      sync: { key: "overview", filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } },
    },
    scales: {
      x: { range: (_, first, last) => [Math.min(first, last - LEAST_SPAN_S), last] },
      y: { range: (_, __, most) => [0, most > panel.least ? most * 1.1 : panel.least] },
    },
    axes: [
      { ...axis, size: 22, space: 80, grid: { show: false }, values: (_, times) => times.map(clock) },
      {
        ...axis,
        size: 54,
        space: 28,
        grid: { stroke: color("line"), width: 1 },
        values: (_, values) => values.map(panel.format),
      },
    ],
    series: [
      {},
      ...panel.series.map((series) => ({
        stroke: color(series.color),
        fill: `${color(series.color)}14`,
        width: 1.5,
        // A value with no neighbour makes no line.
        points: {
          show: false,
          size: 4,
          fill: color(series.color),
          filter: (plot: UPlot, index: number) => lonely(plot.data[index]),
        },
      })),
    ],
    hooks: { setCursor: [(plot) => onHover(plot.cursor.idx ?? null)] },
  };
}

function lonely(values: ArrayLike<number | null | undefined> = []): number[] {
  const isLonely = (index: number) => values[index] != null && values[index - 1] == null && values[index + 1] == null;
  return Array.from(values, (_, index) => index).filter(isLonely);
}

/** Leads to the sandboxes of the line that is nearest to the pointer, at its time or in the span that was selected. */
function follow(plot: UPlot, panel: Panel, moments: Moment[], from: number, to: MouseEvent): void {
  const box = plot.over.getBoundingClientRect();
  const timeAt = (x: number) => plot.posToVal(Math.max(0, Math.min(box.width, x - box.left)), "x");
  const moment = moments[plot.posToIdx(to.clientX - box.left)];
  if (!moment) return;
  const isSpan = Math.abs(to.clientX - from) > DRAG_PIXELS;
  const since = isSpan ? timeAt(Math.min(from, to.clientX)) : moment.time - moment.seconds;
  const until = isSpan ? timeAt(Math.max(from, to.clientX)) : moment.time;
  const within = moments.filter(({ time }) => time > since && time <= until);
  const distance = (series: Series) => {
    const peak = Math.max(0, ...within.map(({ values }) => values.get(series) ?? 0));
    // A line that lies at zero has no sandboxes behind it.
    return Math.abs(plot.valToPos(peak, "y") - (to.clientY - box.top)) + (peak > 0 ? 0 : HEIGHT);
  };
  const [nearest] = panel.series.filter(({ query }) => query !== null).sort((a, b) => distance(a) - distance(b));
  go(searchFor(nearest?.query ?? "", since, until));
}

export function Plot({ panel, moments }: { panel: Panel; moments: Moment[] }) {
  const holder = useRef<HTMLDivElement>(null);
  const [plot, setPlot] = useState<UPlot | null>(null);
  const [hovered, setHovered] = useState<number | null>(null);
  const shown = useRef(moments);
  shown.current = moments;
  const colors = useStore(theme);

  // A canvas has to be drawn anew in another theme.
  useEffect(() => {
    const element = holder.current;
    if (!element) return;
    const made = new UPlot(options(panel, element.clientWidth, setHovered), [[]], element);
    let pressedAt: number | null = null;
    made.over.addEventListener("mousedown", (event) => {
      pressedAt = event.button === 0 ? event.clientX : null;
    });
    const release = (event: MouseEvent) => {
      if (pressedAt !== null) follow(made, panel, shown.current, pressedAt, event);
      pressedAt = null;
    };
    addEventListener("mouseup", release);
    const sizes = new ResizeObserver(() => made.setSize({ width: element.clientWidth, height: HEIGHT }));
    sizes.observe(element);
    setPlot(made);
    return () => {
      removeEventListener("mouseup", release);
      sizes.disconnect();
      made.destroy();
    };
  }, [panel, colors]);

  useEffect(() => {
    const lines = panel.series.map((series) => moments.map(({ values }) => values.get(series) ?? null));
    plot?.setData([moments.map(({ time }) => time), ...lines]);
  }, [plot, panel, moments]);

  const pointed = hovered === null ? undefined : moments[hovered];
  const reading = (series: Series) => {
    if (pointed) return pointed.values.get(series);
    if (!panel.sums) return moments.findLast(({ values }) => values.get(series) != null)?.values.get(series);
    return moments.reduce((total, { values, seconds }) => total + (values.get(series) ?? 0) * seconds, 0);
  };
  const start = moments[0]?.time ?? now();

  return (
    <section class="card plot" aria-label={panel.title}>
      <header>
        <h2>{panel.title}</h2>
        <span class="muted">{pointed ? clock(pointed.time) : panel.unit}</span>
      </header>
      <div ref={holder} class="canvas" />
      <ul class="legend">
        {panel.series.map((series) => {
          const value = reading(series);
          const text = (
            <>
              <i style={{ background: `var(--${series.color})` }} />
              {series.name} <strong>{value == null ? "–" : panel.format(value)}</strong>
            </>
          );
          const href = series.present ? links.search(series.present) : searchFor(series.query ?? "", start);
          return <li key={series.name}>{series.query === null ? <span>{text}</span> : <a href={href}>{text}</a>}</li>;
        })}
      </ul>
    </section>
  );
}
