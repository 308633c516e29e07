import type { Pairs } from "../api/types";
import { ago, date, shortId, words } from "../lib/format";
import { labelTerm, narrowed } from "../lib/query";
import { links } from "../lib/router";
import { Name, plainly } from "./Text";

export type Tone = "good" | "bad" | "warn" | "fault" | "busy" | "plain";

const TONES: Record<string, Tone> = {
  succeeded: "good",
  ready: "good",
  failed: "bad",
  timed_out: "warn",
  out_of_memory: "warn",
  paused: "warn",
  draining: "warn",
  slow: "warn",
  faulted: "fault",
  lost: "fault",
  unreachable: "fault",
  running: "busy",
  starting: "busy",
  moving: "busy",
};

export const toneOf = (name: string): Tone => TONES[name] ?? "plain";

export function Badge({ of, tone = toneOf(of) }: { of: string; tone?: Tone }) {
  return <span class={`badge ${tone}`}>{words(of)}</span>;
}

export function State({ of }: { of: string }) {
  return <span class={`state ${toneOf(of)}`}>{of}</span>;
}

export function When({ time }: { time: number }) {
  return <time title={date(time)}>{ago(time)}</time>;
}

export function SandboxLink({ id }: { id: string }) {
  return (
    <a class="id" href={links.sandbox(id)}>
      {shortId(id)}
    </a>
  );
}

export function Label({ pair: [name, value] }: { pair: Pairs[number] }) {
  return (
    <>
      <span class="muted">
        <Name>{name}</Name>=
      </span>
      <Name>{value}</Name>
    </>
  );
}

/** Each leads to the sandboxes that have it, among those of the search `within`. */
export function Labels({ of, within = "", most = of.length }: { of: Pairs; within?: string; most?: number }) {
  return (
    <span class="labels">
      {of.slice(0, most).map((pair) => (
        <a
          key={pair[0]}
          class="label"
          title={plainly(pair.join("="))}
          href={links.search(narrowed(within, labelTerm(...pair)))}
        >
          <Label pair={pair} />
        </a>
      ))}
      {of.length > most && <span class="muted">+{of.length - most}</span>}
    </span>
  );
}
