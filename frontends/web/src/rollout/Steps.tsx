import { Fragment } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import type { Mark, Sandbox, Step, Summary } from "../api/types";
import { count, shortCheckpoint } from "../lib/format";
import { go, links } from "../lib/router";
import { SandboxLink } from "../parts/Badges";
import { Empty, Pending } from "../parts/Notice";
import { Pager, pageOf } from "../parts/Pager";
import { useTrajectory, verdict } from "./load";
import { StepCard, usePreview, useWasSeen } from "./StepCard";
import { Timeline } from "./Timeline";

const PAGE_STEPS = 50;

const isTrouble = (step: Step) => !["good", "busy"].includes(verdict(step)[1]) || step.refusals.length > 0;

export function Steps({ sandbox, parameters }: { sandbox: Sandbox; parameters: URLSearchParams }) {
  const loaded = useTrajectory(sandbox);
  const [turned, setTurned] = useState<{ from: number; page: number }>();
  if (!loaded.data) return <Pending of={loaded} />;

  const { summary, marks } = sandbox;
  const all = loaded.data.steps;
  const chosen = Number(parameters.get("step"));
  const onlyTrouble = parameters.has("trouble");
  const steps = onlyTrouble ? all.filter(isTrouble) : all;
  const pageOfChosen = Math.floor(steps.findIndex((step) => step.number === chosen) / PAGE_STEPS);
  const { page, pages, shown } = pageOf(steps, PAGE_STEPS, turned?.from === chosen ? turned.page : pageOfChosen);
  const pager = <Pager page={page} pages={pages} onChange={(page) => setTurned({ from: chosen, page })} />;
  const marksBetween = (from: number, to: number) =>
    marks
      .filter((mark) => mark.after_step >= from && mark.after_step < to)
      .map((mark, index) => <MarkLine key={index} mark={mark} sandbox={summary.id} />);
  const numberAt = (index: number) => steps[page * PAGE_STEPS + index]?.number ?? Number.POSITIVE_INFINITY;

  if (all.length === 0) {
    return (
      <>
        {marksBetween(0, Number.POSITIVE_INFINITY)}
        <Empty title="No commands">
          <p>
            {summary.ended === null ? "Each appears here as it starts." : "It ended without running any."} Reading and
            writing files, and a main process, are not commands.
          </p>
        </Empty>
      </>
    );
  }
  return (
    <>
      <Pending of={loaded} />
      <Timeline sandbox={sandbox} steps={all} chosen={chosen} />
      <div class="toolbar">
        <label>
          <input
            type="checkbox"
            checked={onlyTrouble}
            onChange={() => go(links.here({ trouble: onlyTrouble ? null : 1, step: null }))}
          />
          Only what failed or was refused ({all.filter(isTrouble).length} of {count(all.length, "step")})
        </label>
        {pager}
      </div>
      {page === 0 && marksBetween(0, numberAt(0))}
      {shown.map((step, index) => (
        <Fragment key={step.number}>
          <Single summary={summary} step={step} isChosen={step.number === chosen} />
          {marksBetween(step.number, numberAt(index + 1))}
        </Fragment>
      ))}
      {loaded.data.isCut && (
        <p class="notice">
          These are the first {count(all.length, "step")}. <code>dsec log</code> has all.
        </p>
      )}
      {pager}
    </>
  );
}

function Single({ summary, step, isChosen }: { summary: Summary; step: Step; isChosen: boolean }) {
  const element = useRef<HTMLDivElement>(null);
  const preview = usePreview(summary.id, step, useWasSeen(element));
  useEffect(() => {
    if (!isChosen) return;
    element.current?.querySelector("a")?.focus({ preventScroll: true });
    element.current?.scrollIntoView({ block: "start" });
  }, [isChosen]);
  return (
    <div ref={element} class="place">
      <StepCard summary={summary} step={step} preview={preview} isChosen={isChosen} />
    </div>
  );
}

function MarkLine({ mark: { kind, checkpoint, parent, node }, sandbox }: { mark: Mark; sandbox: string }) {
  const point = checkpoint && <a href={links.sandbox(sandbox, { tab: "tree" })}>{shortCheckpoint(checkpoint)}</a>;
  const original = parent && <SandboxLink id={parent} />;
  return (
    <p class="mark-line">
      {kind === "fork" && <>Forked from {original}</>}
      {kind === "restore" && (
        <>
          Restored from the checkpoint {point} of {original}
        </>
      )}
      {kind === "checkpoint" && <>Checkpoint {point}</>}
      {kind === "rollback" && <>Rolled back to {point}</>}
      {kind === "move" && `Moved to the node ${node}`}
    </p>
  );
}
