// What is plotted, and the search that each line leads to.

import type { Samples } from "../api/types";
import { bytes, number, percent, seconds } from "../lib/format";

/** Two measurements. `before` is missing if the counters cannot be compared. */
export interface Interval {
  now: Samples;
  before?: Samples;
  seconds: number;
}

type Reading = (interval: Interval) => number | null;

export interface Series {
  name: string;
  color: string;
  read: Reading;
  /** Finds the sandboxes behind it, together with a time. Null if they are no sandboxes yet, or never. */
  query: string | null;
  /** Finds those behind its present value, if that is a state. */
  present?: string;
}

export interface Panel {
  title: string;
  unit: string;
  format: (value: number) => string;
  /** Its events are rare, so the legend has their sum over the time shown. */
  sums?: boolean;
  /** The axis reaches at least this far. */
  least: number;
  series: Series[];
}

/** Of the samples whose keys begin and end so. */
export function sum(samples: Samples, start: string, end = ""): number {
  let total = 0;
  for (const [key, value] of Object.entries(samples)) {
    if ((key === start || key.startsWith(`${start} `)) && key.endsWith(end)) total += value;
  }
  return total;
}

function gauge(start: string): Reading {
  return ({ now }) => sum(now, start);
}

function rate(start: string, end?: string): Reading {
  return ({ now, before, seconds }) =>
    before ? Math.max(0, sum(now, start, end) - sum(before, start, end)) / seconds : null;
}

/** It is placed within its bucket as Prometheus does. */
function quantile(call: string, share: number): Reading {
  const start = `call_duration_seconds_bucket ${call} `;
  return ({ now, before }) => {
    if (!before) return null;
    const buckets = Object.entries(now)
      .filter(([key]) => key.startsWith(start))
      .map(([key, calls]) => ({
        bound: Number(key.slice(start.length).replace("Inf", "Infinity")),
        calls: calls - (before[key] ?? 0),
      }))
      .sort((one, other) => one.bound - other.bound);
    const rank = share * (buckets.at(-1)?.calls ?? 0);
    const index = buckets.findIndex(({ calls }) => calls >= rank);
    const [lower = { bound: 0, calls: 0 }, upper] = [buckets[index - 1], buckets[index]];
    if (rank <= 0 || !upper) return null;
    if (upper.bound === Number.POSITIVE_INFINITY) return lower.bound;
    return lower.bound + ((upper.bound - lower.bound) * (rank - lower.calls)) / (upper.calls - lower.calls);
  };
}

export const memoryUsed = (now: Samples) => sum(now, "memory_size_bytes") - sum(now, "memory_available_bytes");

const share = (part: number, whole: number) => (whole > 0 ? part / whole : null);

function latency(title: string, call: string): Panel {
  const series = [
    { name: "p50", color: "blue", read: quantile(call, 0.5), query: "" },
    { name: "p99", color: "amber", read: quantile(call, 0.99), query: "" },
  ];
  return { title, unit: "", format: seconds, least: 0.01, series };
}

const inState = (name: string, color: string): Series => ({
  name,
  color,
  read: gauge(`sandboxes ${name}`),
  query: "",
  present: `state:${name}`,
});

const STALL_CAUSES = { cpu: "blue", store: "violet", disk: "amber" };
const BLAMES = { platform: "violet", workload: "red", caller: "amber" };

const OF_NODES: Panel[] = [
  {
    title: "Sandboxes",
    unit: "",
    format: number,
    least: 4,
    series: [
      inState("running", "blue"),
      inState("paused", "amber"),
      inState("starting", "green"),
      { name: "queued", color: "red", read: gauge("queued sandbox"), query: null },
    ],
  },
  {
    title: "Density",
    unit: "in use",
    format: percent,
    least: 1,
    series: [
      {
        name: "memory",
        color: "blue",
        read: ({ now }) => share(memoryUsed(now), sum(now, "memory_size_bytes")),
        query: "",
        present: "state:live",
      },
      {
        name: "seats",
        color: "green",
        read: ({ now }) => share(sum(now, "seats_taken sandbox"), sum(now, "seats sandbox")),
        query: "",
        present: "state:live",
      },
    ],
  },
  {
    title: "Rates",
    unit: "per second",
    format: number,
    least: 4,
    series: [
      { name: "commands", color: "blue", read: rate("commands_total"), query: "" },
      { name: "creates", color: "green", read: rate("calls_total Create OK"), query: "" },
      { name: "function calls", color: "violet", read: rate("calls_total FnCall"), query: null },
    ],
  },
  latency("Create latency", "Create"),
  latency("Command time", "Exec"),
  {
    title: "Stall",
    unit: "rate, and total",
    format: seconds,
    sums: true,
    least: 0.1,
    series: Object.entries(STALL_CAUSES).map(([name, color]) => ({
      name,
      color,
      read: rate(`stalled_seconds_total ${name}`),
      query: "stalled:0.001",
    })),
  },
  {
    title: "Faults by blame",
    unit: "rate, and total",
    format: number,
    sums: true,
    least: 1,
    series: Object.entries(BLAMES).map(([name, color]) => ({
      name,
      color,
      read: rate("faults_total", ` ${name}`),
      query: `blame:${name}`,
    })),
  },
  {
    title: "Cut short",
    unit: "rate, and total",
    format: number,
    sums: true,
    least: 1,
    series: [
      { name: "timed out", color: "amber", read: rate("commands_total timed_out"), query: "outcome:timed_out" },
      {
        name: "out of memory",
        color: "red",
        read: rate("commands_total out_of_memory"),
        query: "outcome:out_of_memory",
      },
      {
        name: "lost",
        color: "violet",
        read: (interval) => {
          const [lost, tainted] = ["lost", "tainted"].map((why) => rate(`sandboxes_ended_total ${why}`)(interval));
          return lost == null || tainted == null ? null : lost + tainted;
        },
        query: "state:lost",
      },
    ],
  },
];

/** A project sees only what it uses. */
export function panelsFor(project: string | null): Panel[] {
  if (project === null) return OF_NODES;
  const held = (title: string, resource: string, format: Panel["format"], least: number): Panel => ({
    title,
    unit: "",
    format,
    least,
    series: [
      {
        name: "used",
        color: "blue",
        read: gauge(`project_used ${project} ${resource}`),
        query: "",
        present: "state:live",
      },
      {
        name: "quota",
        color: "red",
        read: ({ now }) => now[`project_quota ${project} ${resource}`] ?? null,
        query: null,
      },
    ],
  });
  return [
    held("Sandboxes", "sandboxes", number, 4),
    held("Cores, by their limits", "cpu_cores", number, 4),
    held("Memory, by their limits", "memory_bytes", bytes, 2 ** 30),
  ];
}
