import { call } from "../api/client";
import { type Loaded, useCall, useLoad } from "../api/load";
import type { Sandbox, Step } from "../api/types";
import type { Tone } from "../parts/Badges";

const PERIOD_MS = 1500;
const MAX_STEPS = 50_000;

export interface Trajectory {
  steps: Step[];
  isCut: boolean;
  /** It was read after its sandbox had ended. */
  isFinal: boolean;
}

export const isRunning = (step: Step) => !step.exit && !step.fault;

export function verdict({ exit, fault }: Step): [text: string, tone: Tone] {
  if (fault) return [`${fault.blame} fault`, "fault"];
  if (!exit) return ["running", "busy"];
  if (exit.status === "exited") return [`exit ${exit.code}`, exit.code === 0 ? "good" : "bad"];
  return exit.status === "signaled" ? [`signal ${exit.code - 128}`, "bad"] : [exit.status, "warn"];
}

export function useSandbox(id: string): Loaded<Sandbox> {
  return useCall("sandbox", { sandbox: id }, { every: ({ summary }) => (summary.ended === null ? PERIOD_MS : null) });
}

/** Asks again only for what can have changed: the steps that were running, the last one's refusals, and new steps. */
export function useTrajectory(sandbox: Sandbox | undefined): Loaded<Trajectory> {
  const id = sandbox?.summary.id ?? null;
  const load = async (signal: AbortSignal, before?: Trajectory): Promise<Trajectory> => {
    const isFinal = sandbox?.summary.ended !== null;
    const known = before?.steps ?? [];
    let first = (known.find(isRunning) ?? known.at(-1))?.number ?? 0;
    let steps = known.filter((step) => step.number < first);
    for (;;) {
      const batch = await call("steps", { sandbox: id ?? "", step: first }, signal);
      steps = steps.concat(batch.steps);
      if (!batch.has_more || steps.length >= MAX_STEPS) return { steps, isCut: batch.has_more, isFinal };
      first = (steps.at(-1)?.number ?? 0) + 1;
    }
  };
  return useLoad(id, load, { every: ({ isFinal, isCut }) => (isFinal || isCut ? null : PERIOD_MS) });
}
