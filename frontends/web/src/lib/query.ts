// The search's text, such as `rollout=42 image:debian outcome:failed,timed_out since:10m`.

import type { Filter } from "../api/types";
import { now } from "./format";

const QUOTED = /"(?:[^"\\]|\\.)*"/.source;
const TERM = new RegExp(`(?:${QUOTED}|\\S)+`, "g");
const PAIR = new RegExp(`^(${QUOTED}|[^=:"]+)([=:])(.*)$`, "s");
const UNITS_S: Record<string, number> = { s: 1, m: 60, h: 3600, d: 86_400 };

export const STATES = ["live", "running", "paused", "stopped", "lost"];
export const OUTCOMES = ["succeeded", "failed", "timed_out", "out_of_memory", "faulted", "running", "no_command"];
const OTHER_STATES = ["starting", "halted", "moving", "stopping"];

const escaped = (letter: string) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`;

function quote(text: string, plain = /^[\w./:@+-]+$/): string {
  return plain.test(text) ? text : JSON.stringify(text).replace(/[^ -~]/g, escaped);
}

function unquote(text: string): string {
  if (!text.startsWith('"')) return text;
  try {
    return JSON.parse(text);
  } catch {
    throw new Error(`${text} is not a whole string in double quotes.`);
  }
}

export const labelTerm = (name: string, value: string) => `${quote(name, /^[\w./-]+$/)}=${quote(value)}`;
export const imageTerm = (name: string) => `image:${quote(name)}`;

const stamp = (time: number) => new Date(time * 1000).toISOString().replace(".000", "");

export function timeTerms(since: number, until?: number): string {
  return `since:${stamp(Math.floor(since))}${until === undefined ? "" : ` until:${stamp(Math.ceil(until))}`}`;
}

function time(text: string): number {
  const [, amount, unit] = /^(\d+(?:\.\d+)?)([smhd])$/.exec(text) ?? [];
  const absolute = /^\d{4}-/.test(text) ? Date.parse(text) / 1000 : Number.NaN;
  const found = unit ? now() - Number(amount) * (UNITS_S[unit] ?? 1) : absolute;
  if (Number.isNaN(found)) throw new Error(`A time is like 10m, 2h or 2027-01-31T12:00, not ${text}.`);
  return found;
}

function among(known: string[], what: string, text: string): string[] {
  const unknown = text.split(",").find((name) => !known.includes(name));
  if (unknown !== undefined) throw new Error(`${what} is one of ${known.join(", ")}, not ${unknown}.`);
  return text.split(",");
}

/** Throws an error that says what is wrong. */
export function parse(text: string): Filter {
  const filter: Filter = { labels: [], states: [], outcomes: [] };
  for (const term of text.match(TERM) ?? []) {
    const [, name = "", sign, rest = ""] = PAIR.exec(term) ?? [];
    const value = unquote(rest);
    if (sign === "=") filter.labels.push([unquote(name), value]);
    else if (/^[0-9a-f]{1,32}$/i.test(term)) filter.id = term.toLowerCase();
    else if (name === "state") filter.states.push(...among([...STATES, ...OTHER_STATES], "A state", value));
    else if (name === "outcome") filter.outcomes.push(...among(OUTCOMES, "An outcome", value));
    else if (name === "since" || name === "until") filter[name] = time(value);
    else if (name === "stalled" && Number(value) >= 0) filter.stalled_s = Number(value);
    else if (name === "image" || name === "blame" || name === "parent" || name === "group" || name === "node")
      filter[name] = value;
    else throw new Error(`${term} is not a label as NAME=VALUE, a filter such as image:NAME, or the start of an id.`);
  }
  return filter;
}

export function valuesOf(text: string, name: string): string[] {
  const own = (text.match(TERM) ?? []).filter((term) => term.startsWith(`${name}:`));
  return own.flatMap((term) => term.slice(name.length + 1).split(","));
}

/** Adds a value to a filter that takes several, or takes it out. */
export function toggled(text: string, name: string, value: string): string {
  const before = valuesOf(text, name);
  const after = before.includes(value) ? before.filter((other) => other !== value) : [...before, value];
  const others = (text.match(TERM) ?? []).filter((term) => !term.startsWith(`${name}:`));
  return [...others, ...(after.length ? [`${name}:${after.join(",")}`] : [])].join(" ");
}

export function narrowed(text: string, term: string): string {
  const terms: string[] = text.match(TERM) ?? [];
  return terms.includes(term) ? text : [...terms, term].join(" ");
}
