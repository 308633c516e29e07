import { useState } from "preact/hooks";
import { CallError, call } from "../api/client";
import { useCall, useLoad } from "../api/load";
import type { Copy, Point, Summary } from "../api/types";
import { count, date, shortCheckpoint, shortId } from "../lib/format";
import { go, links } from "../lib/router";
import { Badge, SandboxLink, State, When } from "../parts/Badges";
import { Pending } from "../parts/Notice";
import { ActionButton } from "./ActionButton";

const MAX_ANCESTORS = 64;
/** Each unfolded sandbox costs a search, so the rest unfold on request. */
const MAX_UNFOLDED_COPIES = 8;

/** From the oldest ancestor that is still known, down to `own`. */
async function lineage(own: Summary, signal: AbortSignal): Promise<Summary[]> {
  const line = [own];
  try {
    for (let parent = own.parent; parent && line.length <= MAX_ANCESTORS; parent = line[0]?.parent ?? null) {
      line.unshift((await call("sandbox", { sandbox: parent }, signal)).summary);
    }
  } catch (error) {
    if (!(error instanceof CallError) || error.isCutOff) throw error;
  }
  return line;
}

export function Tree({ summary }: { summary: Summary }) {
  const loaded = useLoad(summary.id, (signal) => lineage(summary, signal));
  const line = loaded.data && [...loaded.data.slice(0, -1), summary];
  const root = line?.[0];
  if (!line || !root) return <Pending of={loaded} />;
  return (
    <div class="card tree">
      {root.parent && (
        <p class="muted">
          Above this is <SandboxLink id={root.parent} />, which may have been forgotten.
        </p>
      )}
      <ul aria-label="Forks and checkpoints">
        <Branch summary={root} line={line} kind="" />
      </ul>
    </div>
  );
}

interface BranchProps {
  summary: Summary;
  line: Summary[];
  kind: string;
  startsOpen?: boolean;
}

function Branch({ summary, line, kind, startsOpen = false }: BranchProps) {
  const { id } = summary;
  const own = line.at(-1)?.id ?? id;
  const depth = line.findIndex((ancestor) => ancestor.id === id);
  const [isOpen, setIsOpen] = useState(depth >= 0 || startsOpen);
  const loaded = useCall("branches", isOpen ? { sandbox: id } : null);
  const { marks = [], copies: found = [], has_more } = loaded.data ?? {};

  // The way down to this page's sandbox is shown, however many copies came after it.
  const heir = depth >= 0 && loaded.data ? line[depth + 1] : undefined;
  const isMissing = heir && !found.some((copy) => copy.summary.id === heir.id);
  const copies = isMissing ? [...found, { summary: heir, checkpoint: null }] : found;

  const branch = ({ summary: copy, checkpoint }: Copy) => (
    <Branch
      key={copy.id}
      summary={line.find((known) => known.id === copy.id) ?? copy}
      line={line}
      kind={checkpoint ? "restored" : "fork"}
      startsOpen={id === own && copies.length <= MAX_UNFOLDED_COPIES}
    />
  );
  const isFrom = (copy: Copy, { mark }: Point) => mark.kind === "checkpoint" && mark.checkpoint === copy.checkpoint;
  const entries = [
    ...marks.map((point) => ({
      time: point.mark.time,
      item: (
        <li key={point.mark.time}>
          <PointRow point={point} owner={summary} />
          <ul>
            {copies
              .filter((copy) => isFrom(copy, point))
              .map(branch)
              .reverse()}
          </ul>
        </li>
      ),
    })),
    ...copies
      .filter((copy) => !marks.some((point) => isFrom(copy, point)))
      .map((copy) => ({ time: copy.summary.created, item: branch(copy) })),
  ].sort((a, b) => a.time - b.time);
  const isLeaf = loaded.data && entries.length === 0;

  return (
    <li>
      <div class="row" aria-current={id === own || undefined}>
        <button
          type="button"
          class="quiet fold"
          disabled={isLeaf}
          aria-expanded={isOpen}
          aria-label={`Branches of ${shortId(id)}`}
          onClick={() => setIsOpen(!isOpen)}
        >
          {isLeaf ? "•" : isOpen ? "▾" : "▸"}
        </button>
        <a class="id" data-row href={links.sandbox(id)}>
          {shortId(id)}
        </a>
        <Badge of={summary.outcome} />
        <State of={summary.state} />
        <span class="muted">
          {kind && `${kind} · `}
          {count(summary.commands, "command")} · <When time={summary.created} />
        </span>
        {id === own ? <strong>this one</strong> : <a href={links.compare(own, id)}>Compare</a>}
      </div>
      {isOpen && loaded.error && <Pending of={loaded} />}
      {isLeaf && line.length === 1 && id === own && (
        <p class="hint">
          It has no forks or checkpoints. <code>sandbox.fork(n)</code> and <code>sandbox.checkpoint()</code> make them.
        </p>
      )}
      <ul>
        {entries.map(({ item }) => item)}
        {has_more && (
          <li>
            <a class="row" href={links.search(`parent:${id}`)}>
              All its copies
            </a>
          </li>
        )}
      </ul>
    </li>
  );
}

function PointRow({ point: { mark, kept }, owner }: { point: Point; owner: Summary }) {
  const checkpoint = mark.checkpoint ?? "";
  const isRollback = mark.kind === "rollback";
  return (
    <div class="row">
      <span class="fold point">{isRollback ? "↺" : "◆"}</span>
      <span>
        {isRollback ? "Rolled back to" : "Checkpoint"} <code title={checkpoint}>{shortCheckpoint(checkpoint)}</code>
      </span>
      <span class="muted">
        <a href={links.sandbox(owner.id, { step: mark.after_step })}>
          {mark.after_step ? `after step ${mark.after_step}` : "before any step"}
        </a>
        {kept?.has_processes && " · with processes"}
        {kept?.expires && ` · in the store until ${date(kept.expires)}`}
        {!kept && !isRollback && " · no longer kept"}
      </span>
      {kept && (
        <ActionButton
          name="Restore"
          action={{ action: "restore", checkpoint }}
          onDone={(id) => go(links.sandbox(id))}
        />
      )}
      {kept && owner.ended === null && (
        <ActionButton
          name="Roll back"
          action={{ action: "rollback", sandbox: owner.id, checkpoint }}
          warning={`${shortId(owner.id)} loses all that it has done since this checkpoint. To keep that, restore a copy instead.`}
        />
      )}
    </div>
  );
}
