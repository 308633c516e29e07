// The server keeps no history, so the page measures for as long as it is open. That is also how it knows it is cut off.

import { asCallError, type CallError, call, needsToken } from "../api/client";
import { refresh, refreshes } from "../api/load";
import type { NodeStatus, Samples } from "../api/types";
import { now } from "../lib/format";
import { Store } from "../lib/store";
import type { Panel, Series } from "./panels";

const PERIOD_MS = 2000;
const HIDDEN_PERIOD_MS = 15_000;
const TIMEOUT_MS = 10_000;
const KEPT_S = 1800;

export interface Moment {
  time: number;
  /** Since the one before. */
  seconds: number;
  /** Empty where there was no answer. */
  values: Map<Series, number | null>;
}

export interface History {
  moments: Moment[];
  latest?: { time: number; samples: Samples; nodes: NodeStatus[] };
  error?: CallError;
}

export const history = new Store<History>({ moments: [] });

/** Counters start over with an engine, and a gateway's sums jump when a node goes or comes. */
function areComparable(one: Samples, other: Samples): boolean {
  return ["engine_start_time_seconds", "shards"].every((key) => one[key] === other[key]);
}

async function measure(panels: Panel[]): Promise<void> {
  const { moments, latest, error } = history.value;
  const kept = moments.filter((moment) => moment.time > now() - KEPT_S);
  try {
    const { samples, nodes } = await call("overview", {}, AbortSignal.timeout(TIMEOUT_MS));
    const time = now();
    const before = latest && areComparable(latest.samples, samples) ? latest.samples : undefined;
    const interval = { now: samples, before, seconds: time - (latest?.time ?? time) };
    const values = new Map(panels.flatMap((panel) => panel.series).map((series) => [series, series.read(interval)]));
    history.set({ moments: [...kept, { time, seconds: interval.seconds, values }], latest: { time, samples, nodes } });
    if (error) refresh();
  } catch (thrown) {
    const gap = { time: now(), seconds: 0, values: new Map() };
    history.set({ moments: [...kept, gap], latest, error: asCallError(thrown) });
  }
}

export async function keepMeasuring(panels: Panel[]): Promise<void> {
  while (!needsToken.value) {
    const began = performance.now();
    await measure(panels);
    // A large cluster takes a while to measure, and so gets a longer rest.
    const busyRest = history.value.error ? 0 : 4 * (performance.now() - began);
    const rest = Math.max(busyRest, document.hidden ? HIDDEN_PERIOD_MS : PERIOD_MS);
    const rested = new AbortController();
    await new Promise<void>((wake) => {
      setTimeout(wake, rest);
      document.addEventListener("visibilitychange", () => wake(), { signal: rested.signal });
      rested.signal.addEventListener("abort", refreshes.listen(wake));
    });
    rested.abort();
  }
}
