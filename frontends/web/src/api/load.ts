// Loading, and loading again. What took long is asked for less often, so an open page is a small part of a node's work.

import { useEffect, useRef, useState } from "preact/hooks";
import { Store } from "../lib/store";
import { asCallError, type CallError, call } from "./client";
import type { Calls } from "./types";

/** A load is followed by a rest so many times as long, up to the limit. */
const REST_FACTOR = 40;
const MAX_REST_MS = 15_000;
const RETRY_MS = 2000;
const TIMEOUT_MS = 30_000;

/** Has every view load again, as after a button has changed something. */
export const refreshes = new Store(0);
export const refresh = () => refreshes.set(refreshes.value + 1);

export interface Loaded<T> {
  /** It stays while a later load fails. */
  data?: T;
  error?: CallError;
}

export interface Pace<T> {
  /** The least time until the next load, or null for none. */
  every?: (data: T) => number | null;
  /** What it has loaded cannot change. */
  isFinal?: boolean;
  /** It may take any time to arrive. */
  isLarge?: boolean;
}

/** Loads whenever `key` changes, but not while that is null. `load` also gets what it gave last time. */
export function useLoad<T>(
  key: string | null,
  load: (signal: AbortSignal, before?: T) => Promise<T>,
  pace: Pace<T> = {},
): Loaded<T> {
  const [state, setState] = useState<Loaded<T> & { key?: string }>({});
  const latest = useRef({ load, pace });
  latest.current = { load, pace };

  useEffect(() => {
    if (key === null) return;
    let running = new AbortController();
    let timer: number | undefined;
    let isDue = false;
    let data: T | undefined;

    const later = (ms: number | null) => {
      if (ms === null) return;
      timer = setTimeout(() => {
        isDue = true;
        if (!document.hidden) run();
      }, ms);
    };
    const run = async () => {
      clearTimeout(timer);
      running.abort();
      const own = new AbortController();
      running = own;
      isDue = false;
      const began = performance.now();
      try {
        const limits = latest.current.pace.isLarge ? [] : [AbortSignal.timeout(TIMEOUT_MS)];
        const signal = AbortSignal.any([own.signal, ...limits]);
        const loaded = await latest.current.load(signal, data);
        if (own.signal.aborted) return;
        data = loaded;
        setState({ key, data });
        const least = latest.current.pace.every?.(data) ?? null;
        later(least && Math.max(least, Math.min(MAX_REST_MS, REST_FACTOR * (performance.now() - began))));
      } catch (thrown) {
        if (own.signal.aborted) return;
        const error = asCallError(thrown);
        setState({ key, data, error });
        later(error.isCutOff ? RETRY_MS : data === undefined ? null : (latest.current.pace.every?.(data) ?? null));
      }
    };
    const catchUp = () => isDue && run();

    run();
    document.addEventListener("visibilitychange", catchUp);
    const unlisten = refreshes.listen(() => (latest.current.pace.isFinal && data !== undefined) || run());
    return () => {
      clearTimeout(timer);
      running.abort();
      document.removeEventListener("visibilitychange", catchUp);
      unlisten();
    };
  }, [key]);

  return state.key === key ? state : {};
}

export function useCall<Name extends keyof Calls>(
  name: Name,
  request: Calls[Name][0] | null,
  pace?: Pace<Calls[Name][1]>,
): Loaded<Calls[Name][1]> {
  const key = request && name + JSON.stringify(request);
  return useLoad(key, (signal) => call(name, request as Calls[Name][0], signal), pace);
}
