import { useState } from "preact/hooks";
import { asCallError, call } from "../api/client";
import { refresh } from "../api/load";
import type { Action } from "../api/types";
import { Dialog } from "../parts/Dialog";
import { Problem } from "../parts/Notice";

interface Props {
  name: string;
  action: Action;
  /** Asked first, for what cannot be undone. */
  warning?: string;
  /** Gets the id of what was made. */
  onDone?: (made: string) => void;
}

export function ActionButton({ name, action, warning, onDone }: Props) {
  const [phase, setPhase] = useState<"idle" | "asking" | "busy">("idle");
  const [problem, setProblem] = useState<string>();
  const act = async () => {
    setPhase("busy");
    try {
      const made = await call("act", action).finally(refresh);
      onDone?.(made ?? "");
    } catch (thrown) {
      const { message, isCutOff } = asCallError(thrown);
      setProblem(isCutOff ? `${message}. It may have been done all the same.` : message);
    }
    setPhase("idle");
  };
  return (
    <>
      <button
        type="button"
        class={warning ? "danger" : ""}
        aria-busy={phase === "busy"}
        onClick={() => phase === "idle" && (warning ? setPhase("asking") : act())}
      >
        {name}
      </button>
      {phase === "asking" && (
        <Dialog title={`${name}?`} onClose={() => setPhase((now) => (now === "asking" ? "idle" : now))}>
          <p>{warning}</p>
          <footer>
            <button type="button" class="danger primary" onClick={act}>
              {name}
            </button>
          </footer>
        </Dialog>
      )}
      {problem && (
        <Dialog title={`${name} failed`} onClose={() => setProblem(undefined)}>
          <Problem>{problem}</Problem>
        </Dialog>
      )}
    </>
  );
}
