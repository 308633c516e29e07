import type { RefObject } from "preact";
import { useEffect, useState } from "preact/hooks";
import { type Loaded, useCall } from "../api/load";
import type { Ends, Part, Preview, Step, Summary } from "../api/types";
import { bytes, clock, now, seconds, words } from "../lib/format";
import { links } from "../lib/router";
import { Badge } from "../parts/Badges";
import { Pending } from "../parts/Notice";
import { Lines, Name } from "../parts/Text";
import { isRunning, verdict } from "./load";
import { Viewer } from "./Viewer";

/** A test's verdict is usually at the end. */
const HEAD_LINES = 4;
const TAIL_LINES = 14;
/** An output of no more is shown whole. */
const WHOLE_LINES = 40;
const COMMAND_LINES = 12;
const MAX_LINE_CHARS = 1000;

/** Whether the element has come near the window. */
export function useWasSeen(element: RefObject<Element | null>): boolean {
  const [wasSeen, setWasSeen] = useState(false);
  useEffect(() => {
    const note = (entries: IntersectionObserverEntry[]) => entries.some((it) => it.isIntersecting) && setWasSeen(true);
    const observer = new IntersectionObserver(note, { rootMargin: "300px" });
    if (element.current) observer.observe(element.current);
    return () => observer.disconnect();
  }, [element]);
  return wasSeen;
}

export function usePreview(sandbox: string, step: Step | undefined, isWanted: boolean): Loaded<Preview> {
  const request = step && isWanted && !isRunning(step) ? { sandbox, step: step.number } : null;
  return useCall("preview", request, { isFinal: true });
}

const linesOf = (text: string) => text.replace(/\r?\n$/, "").split(/\r?\n/);

function excerpt({ head, tail }: Ends) {
  const start = linesOf(head);
  const isLong = (line: string) => line.length > MAX_LINE_CHARS;
  if (!tail && start.length <= WHOLE_LINES && !start.some(isLong)) return { first: start };
  const last = (tail ? linesOf(tail) : start.slice(HEAD_LINES)).slice(-TAIL_LINES);
  return {
    first: start.slice(0, HEAD_LINES).map((line) => (isLong(line) ? `${line.slice(0, MAX_LINE_CHARS)}…` : line)),
    last: last.map((line) => (isLong(line) ? `…${line.slice(-MAX_LINE_CHARS)}` : line)),
  };
}

interface OutputProps {
  part: Part;
  ends: Ends;
  other?: Ends;
  onOpen: () => void;
}

function Output({ part, ends, other, onOpen }: OutputProps) {
  if (ends.bytes === 0) return null;
  const { first, last } = excerpt(ends);
  const theirs = other && excerpt(other);
  const known = theirs && new Set([...theirs.first, ...(theirs.last ?? [])]);
  const show = (lines: string[]) =>
    lines.map((line, index) => (
      <span key={index} class={known && !known.has(line) ? "line differs" : "line"}>
        <Lines>{`${line}\n`}</Lines>
      </span>
    ));
  return (
    <section class={`stream ${part}`} aria-label={part}>
      <button type="button" class="quiet tag" title="Open all of it" onClick={onOpen}>
        {part}
      </button>
      <pre class="output">
        {show(first)}
        {last && (
          <button type="button" class="gap" onClick={onOpen}>
            Show all {bytes(ends.bytes)}
          </button>
        )}
        {last && show(last)}
      </pre>
    </section>
  );
}

interface Props {
  summary: Summary;
  step: Step;
  preview: Loaded<Preview>;
  /** That of the step beside it. Lines that it lacks are set off. */
  other?: Preview;
  isChosen?: boolean;
}

export function StepCard({ summary, step, preview, other, isChosen }: Props) {
  const [opened, setOpened] = useState<Part | null>(null);
  const { exit, fault, refusals } = step;
  const [text, tone] = verdict(step);
  const lines = step.command.replace(/^\n+|\s+$/g, "").split("\n");
  const output = preview.data;
  const settings = [
    step.cwd && `in ${step.cwd}`,
    step.user && `as ${step.user}`,
    step.session !== null && `session ${step.session}`,
    step.timeout_s !== null && `timeout ${seconds(step.timeout_s)}`,
    step.variables.length > 0 && `with ${step.variables.join(", ")}`,
  ];
  return (
    <article class={`card step ${tone}${isChosen ? " chosen" : ""}`} aria-label={`Step ${step.number}`}>
      <header>
        <a class="id" data-row href={links.sandbox(summary.id, { step: step.number })}>
          #{step.number}
        </a>
        <Badge of={text} tone={tone} />
        <span class="muted settings">
          <time title={clock(step.started)}>+{seconds(step.started - summary.created)}</time>
          {settings.map((setting) => setting && <Name key={setting}>{setting}</Name>)}
        </span>
        <dl class="usage">
          {isRunning(step) && <Figure name="so far" value={seconds(now() - step.started)} />}
          {exit && exit.stalled_s > 0 && <Figure name="stall" value={seconds(exit.stalled_s)} />}
          {exit && <Figure name="time" value={seconds(exit.duration_s)} />}
          {exit && <Figure name="CPU" value={seconds(exit.cpu_s)} />}
          {exit && exit.max_rss_bytes > 0 && <Figure name="memory" value={bytes(exit.max_rss_bytes)} />}
        </dl>
      </header>
      <pre class="command">
        <Lines>{lines.slice(0, COMMAND_LINES).join("\n")}</Lines>
        {(step.is_clipped || lines.length > COMMAND_LINES) && (
          <button type="button" class="gap" onClick={() => setOpened("command")}>
            Show all {bytes(step.command_bytes)} of the command
          </button>
        )}
      </pre>
      {(["stdout", "stderr"] as const).map(
        (part) =>
          output && (
            <Output key={part} part={part} ends={output[part]} other={other?.[part]} onOpen={() => setOpened(part)} />
          ),
      )}
      {isRunning(step) && <p class="remark muted">Its output appears when it ends.</p>}
      {preview.error && <Pending of={preview} />}
      {output?.is_incomplete && <p class="remark muted">The node no longer has all of this step.</p>}
      {exit && exit.dropped_bytes > 0 && (
        <p class="remark muted">{bytes(exit.dropped_bytes)} of output were past the command's limit, and not kept.</p>
      )}
      {fault && (
        <p class="remark fault">
          <Name>{fault.message}</Name>
        </p>
      )}
      {refusals.length > 0 && (
        <ul class="remark warn" aria-label="Refusals">
          {refusals.map(({ kind, target, count }) => (
            <li key={kind + target}>
              {kind === "limit" ? "Reached its limit" : `Refused ${words(kind)}`}:{" "}
              <code>
                <Name>{target}</Name>
              </code>
              {count > 1 && ` ${count.toLocaleString("en")} times`}
            </li>
          ))}
        </ul>
      )}
      {opened && <Viewer sandbox={summary.id} step={step.number} part={opened} onClose={() => setOpened(null)} />}
    </article>
  );
}

function Figure({ name, value }: { name: string; value: string }) {
  return (
    <div class={name === "stall" ? "warn" : ""}>
      <dt>{name}</dt>
      <dd>{value}</dd>
    </div>
  );
}
