import { useEffect, useRef, useState } from "preact/hooks";
import type { Summary } from "../api/types";
import { links } from "../lib/router";
import { Empty } from "../parts/Notice";
import { Name } from "../parts/Text";
import { openShell } from "./shell";

/** Only a press of the button starts a shell, so that no link can. */
export function Terminal({ summary }: { summary: Summary }) {
  const { id } = summary;
  const [opening, setOpening] = useState(0);
  const [end, setEnd] = useState<{ problem?: string }>();
  const element = useRef<HTMLDivElement>(null);
  const button = useRef<HTMLButtonElement>(null);
  useEffect(() => {
    if (!opening || !element.current) return;
    const onLeave = () => button.current?.focus();
    const onEnd = (problem?: string) => {
      setEnd({ problem });
      if (element.current?.contains(document.activeElement)) onLeave();
    };
    return openShell(id, element.current, { onEnd, onLeave });
  }, [id, opening]);
  const open = () => {
    setEnd(undefined);
    setOpening(opening + 1);
  };

  if (!opening && summary.ended !== null) {
    return (
      <Empty title="It has ended, so it has no terminal">
        <p>
          If it has a durable checkpoint, <a href={links.sandbox(id, { tab: "tree" })}>restore that</a> and open a
          terminal in the copy.
        </p>
      </Empty>
    );
  }
  if (!opening) {
    return (
      <Empty title="A shell in this sandbox">
        <p>
          What you run there changes the sandbox, but is no step of its trajectory. To leave a rollout as it is, take a
          checkpoint, restore it, and use the copy.
          {summary.state === "paused" && " Opening a terminal resumes the sandbox."}
        </p>
        <button type="button" class="primary" data-row onClick={open}>
          Open a terminal
        </button>
      </Empty>
    );
  }
  return (
    <>
      <div class="toolbar">
        <span class="muted" role="status">
          {end ? (
            <Name>{end.problem ? `The terminal was cut off: ${end.problem}.` : "The shell has ended."}</Name>
          ) : (
            <>
              <kbd>Ctrl+]</kbd> leaves the terminal. The shell and all that it started end when you leave this rollout.
            </>
          )}
        </span>
        <button ref={button} type="button" onClick={end && summary.ended === null ? open : () => setOpening(0)}>
          {end && summary.ended === null ? "Open another" : "Close"}
        </button>
      </div>
      <div class="console">
        <div ref={element} />
      </div>
    </>
  );
}
