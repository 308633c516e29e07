import { useState } from "preact/hooks";
import type { Sandbox, Step } from "../api/types";
import { bytes, now, seconds } from "../lib/format";
import { go, links } from "../lib/router";
import { Name } from "../parts/Text";
import { isRunning, verdict } from "./load";

/** Of the drawing, which is stretched to its box. */
const WIDTH = 1000;
const LEAST_WIDTH = 2.5;
const LANE = 20;
const TICKS = [0, 0.25, 0.5, 0.75, 1];

interface Props {
  sandbox: Sandbox;
  steps: Step[];
  chosen?: number;
  /** The time that it spans, if two timelines are to have one scale. */
  span?: number;
}

const duration = (step: Step) => step.exit?.duration_s ?? (isRunning(step) ? now() - step.started : 0);

/** From its creation to the last thing that it did, since it may have idled for hours after. */
export function spanOf({ summary, marks }: Sandbox, steps: Step[]): number {
  const ends = [...steps.map((step) => step.started + duration(step)), ...marks.map((mark) => mark.time)];
  return ends.reduce((latest, end) => Math.max(latest, end - summary.created), 0.001);
}

export function Timeline({ sandbox, steps, chosen, span = spanOf(sandbox, steps) }: Props) {
  const [pointed, setPointed] = useState<Step>();
  const { summary, marks } = sandbox;
  const left = (time: number) => Math.max(0, ((time - summary.created) / span) * (WIDTH - LEAST_WIDTH));
  const width = (time: number) => Math.max(LEAST_WIDTH, (time / span) * (WIDTH - LEAST_WIDTH));
  const peak = steps.reduce((most, step) => Math.max(most, step.exit?.max_rss_bytes ?? 0), 0);

  const bar = (step: Step, share = 1, time = duration(step)) =>
    `M${left(step.started).toFixed(1)} ${LANE}h${width(time).toFixed(1)}v${(-LANE * share).toFixed(1)}h-${width(time).toFixed(1)}z`;
  // One path for all bars of a colour, each drawn once, however many steps there are.
  const path = (tone: string, bars: string[]) => <path key={tone} class={tone} d={[...new Set(bars)].join("")} />;
  const toned = (tone: string) => steps.filter((step) => verdict(step)[1] === tone).map((step) => bar(step));
  const memory = steps.map((step) => bar(step, (step.exit?.max_rss_bytes ?? 0) / (peak || 1)));
  const stalls = steps.flatMap((step) => (step.exit?.stalled_s ? [bar(step, 1, step.exit.stalled_s)] : []));
  const refusals = steps.flatMap((step) => (step.refusals.length ? [bar(step, 1, 0)] : []));
  const lanes = [
    ["Commands", ["good", "busy", "bad", "warn", "fault"].map((tone) => path(tone, toned(tone)))],
    ["Memory", path("plain", memory)],
    ...(stalls.length ? [["Stall", path("warn", stalls)] as const] : []),
    ...(refusals.length ? [["Refusals", path("warn", refusals)] as const] : []),
  ] as const;

  const nearest = (event: MouseEvent) => {
    const box = (event.currentTarget as Element).getBoundingClientRect();
    const x = ((event.clientX - box.left) / box.width) * WIDTH;
    // Among those that overlap, the shortest.
    const distance = (step: Step) => {
      const [start, length] = [left(step.started), width(duration(step))];
      return Math.max(0, start - x, x - start - length) + length / WIDTH;
    };
    return steps.reduce((best, step) => (distance(step) < distance(best) ? step : best));
  };
  const shown = pointed ?? steps.find((step) => step.number === chosen);
  const place = (time: number) => `${left(time) / (WIDTH / 100)}%`;

  return (
    <section class="card timeline" aria-label="Timeline">
      <div class="names">
        {lanes.map(([name]) => (
          <span key={name}>{name}</span>
        ))}
      </div>
      {/* biome-ignore lint/a11y: with the keyboard, j and k lead to the same steps */}
      <div
        class="lanes"
        onMouseMove={(event) => setPointed(nearest(event))}
        onMouseLeave={() => setPointed(undefined)}
        onClick={(event) => go(links.sandbox(summary.id, { step: nearest(event).number }))}
      >
        {lanes.map(([name, paths]) => (
          <svg key={name} viewBox={`0 0 ${WIDTH} ${LANE}`} preserveAspectRatio="none" role="img" aria-label={name}>
            {paths}
          </svg>
        ))}
        {marks.map((mark, index) => (
          <i key={index} class="mark" style={{ left: place(mark.time) }} title={mark.kind} />
        ))}
        {shown && (
          <i
            class="frame"
            style={{ left: place(shown.started), width: `${width(duration(shown)) / (WIDTH / 100)}%` }}
          />
        )}
      </div>
      <div class="ticks">
        {TICKS.map((share) => (
          <span key={share}>{seconds(share * span)}</span>
        ))}
      </div>
      <p class="caption">
        {shown ? (
          <code>
            #{shown.number} <Name>{shown.command.trim().slice(0, 200)}</Name>
          </code>
        ) : (
          peak > 0 && `The largest process took ${bytes(peak)}. Click a bar for its step.`
        )}
      </p>
    </section>
  );
}
