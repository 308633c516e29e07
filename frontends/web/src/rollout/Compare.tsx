import { diffArrays } from "diff";
import { useMemo, useRef, useState } from "preact/hooks";
import { useCall } from "../api/load";
import type { ChangedFile, Step, Summary } from "../api/types";
import { count } from "../lib/format";
import { links } from "../lib/router";
import { Empty, Pending } from "../parts/Notice";
import { Pager, pageOf } from "../parts/Pager";
import { Change, PAGE_FILES, Path, sizeOf } from "./Files";
import { Heading } from "./Heading";
import { useSandbox, useTrajectory, verdict } from "./load";
import { Missing } from "./Rollout";
import { StepCard, usePreview, useWasSeen } from "./StepCard";
import { spanOf, Timeline } from "./Timeline";

const PAGE_ROWS = 50;
/** Trajectories that differ by more are matched in order, since the time grows with its square. */
const MAX_EDITS = 1000;

type Two<T> = [T, T];
type Row = Two<Step | undefined>;

/** Puts equal commands side by side, and what lies between them too. */
function align(a: Step[], b: Step[]): Row[] {
  const commands = (steps: Step[]) => steps.map((step) => step.fingerprint);
  const runs = diffArrays(commands(a), commands(b), { maxEditLength: MAX_EDITS }) ?? [];
  const rows: Row[] = [];
  let [doneA, doneB, atA, atB] = [0, 0, 0, 0];
  const takeUpTo = (endA: number, endB: number) => {
    while (doneA < endA || doneB < endB) {
      rows.push([doneA < endA ? a[doneA++] : undefined, doneB < endB ? b[doneB++] : undefined]);
    }
  };
  for (const { added, removed, count } of runs) {
    if (!added && !removed) takeUpTo(atA, atB);
    if (!added) atA += count;
    if (!removed) atB += count;
    if (!added && !removed) takeUpTo(atA, atB);
  }
  takeUpTo(a.length, b.length);
  return rows;
}

function difference([a, b]: Row): string | null {
  if (!a || !b) return "Only one ran this";
  if (a.fingerprint !== b.fingerprint) return "The commands differ";
  return verdict(a)[0] === verdict(b)[0] ? null : "The same command, with another result";
}

export function Compare({ parameters }: { parameters: URLSearchParams }) {
  const [idA, idB] = [parameters.get("a") ?? "", parameters.get("b") ?? ""];
  const [a, b] = [useSandbox(idA), useSandbox(idB)];
  const [stepsA, stepsB] = [useTrajectory(a.data), useTrajectory(b.data)];
  const [wanted, setWanted] = useState(0);
  const [listA, listB] = [stepsA.data?.steps, stepsB.data?.steps];
  const rows = useMemo(() => listA && listB && align(listA, listB), [listA, listB]);
  if (!a.data) return <Missing id={idA} loaded={a} />;
  if (!b.data) return <Missing id={idB} loaded={b} />;

  const summaries: Two<Summary> = [a.data.summary, b.data.summary];
  const span = Math.max(spanOf(a.data, listA ?? []), spanOf(b.data, listB ?? []));
  const { page, pages, shown } = pageOf(rows ?? [], PAGE_ROWS, wanted);
  const showsFiles = parameters.get("tab") === "files";
  const first = rows?.findIndex(difference) ?? -1;
  return (
    <>
      <div class="sides">
        <Heading sandbox={a.data} />
        <Heading sandbox={b.data} />
      </div>
      <nav class="tabs" aria-label="Tabs">
        <a data-key="1" href={links.here({ tab: null })} aria-current={showsFiles ? undefined : "page"}>
          Commands
        </a>
        <a data-key="2" href={links.here({ tab: "files" })} aria-current={showsFiles ? "page" : undefined}>
          Changed files
        </a>
      </nav>
      {showsFiles ? (
        <BothFiles summaries={summaries} />
      ) : (
        <>
          <div class="sides">
            <div>
              {listA?.length ? <Timeline sandbox={a.data} steps={listA} span={span} /> : <Pending of={stepsA} />}
            </div>
            <div>
              {listB?.length ? <Timeline sandbox={b.data} steps={listB} span={span} /> : <Pending of={stepsB} />}
            </div>
          </div>
          {rows && (
            <div class="toolbar">
              <strong>
                {rows.length === 0
                  ? "Neither has run a command."
                  : first < 0
                    ? "Both ran the same commands, with the same exit codes."
                    : first === 0
                      ? "They differ from the first step."
                      : `They part after ${count(first, "step")}.`}
              </strong>
              <Pager page={page} pages={pages} onChange={setWanted} />
            </div>
          )}
          {shown.map((row) => (
            <Pair key={row.map((step) => step?.number).join()} summaries={summaries} row={row} />
          ))}
        </>
      )}
    </>
  );
}

function Pair({ summaries: [a, b], row }: { summaries: Two<Summary>; row: Row }) {
  const element = useRef<HTMLDivElement>(null);
  const wasSeen = useWasSeen(element);
  const [left, right] = row;
  const [outputA, outputB] = [usePreview(a.id, left, wasSeen), usePreview(b.id, right, wasSeen)];
  const isSame = left?.fingerprint === right?.fingerprint;
  const note = difference(row);
  return (
    <div ref={element} class="sides pair">
      {note && <p class="mark-line warn">{note}</p>}
      <div>
        {left && <StepCard summary={a} step={left} preview={outputA} other={isSame ? outputB.data : undefined} />}
      </div>
      <div>
        {right && <StepCard summary={b} step={right} preview={outputB} other={isSame ? outputA.data : undefined} />}
      </div>
    </div>
  );
}

function BothFiles({ summaries }: { summaries: Two<Summary> }) {
  const [a, b] = [useCall("changes", { sandbox: summaries[0].id }), useCall("changes", { sandbox: summaries[1].id })];
  const [wanted, setWanted] = useState(0);
  if (!a.data || !b.data) return <Pending of={a.data ? b : a} />;

  const byPath = (files: ChangedFile[]) => new Map(files.map((file) => [file.path, file]));
  const [left, right] = [byPath(a.data.files), byPath(b.data.files)];
  const likeness = (file?: ChangedFile) => file && `${file.difference} ${file.mode} ${file.size_bytes}`;
  const isAlike = ({ path }: ChangedFile) => Number(likeness(left.get(path)) === likeness(right.get(path)));
  const files = [...new Map([...left, ...right]).values()];
  if (files.length === 0) return <Empty title="Neither has changed a file" />;

  files.sort((one, other) => isAlike(one) - isAlike(other) || (one.path < other.path ? -1 : 1));
  const { page, pages, shown } = pageOf(files, PAGE_FILES, wanted);
  const side = (file?: ChangedFile) => (
    <td>
      {file && <Change of={file} />} {file && sizeOf(file)}
    </td>
  );
  return (
    <>
      <div class="card scrolls">
        <table aria-label="Changed files">
          <thead>
            <tr>
              <th class="grows">Path</th>
              <th>Left</th>
              <th>Right</th>
            </tr>
          </thead>
          <tbody>
            {shown.map((file) => (
              <tr key={file.path} class={isAlike(file) ? "" : "differs"}>
                <td class="grows">
                  <Path of={file} />
                </td>
                {side(left.get(file.path))}
                {side(right.get(file.path))}
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      <Pager page={page} pages={pages} onChange={setWanted} />
      <p class="hint">
        Files that differ in size or mode come first. Their contents are not compared.
        {(a.data.is_abridged || b.data.is_abridged) && " There are too many to list, so the deepest are left out."}
      </p>
    </>
  );
}
