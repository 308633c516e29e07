import type { Loaded } from "../api/load";
import type { Sandbox, Summary } from "../api/types";
import { shortId } from "../lib/format";
import { go, links } from "../lib/router";
import { Empty, Pending } from "../parts/Notice";
import { Name } from "../parts/Text";
import { ActionButton } from "./ActionButton";
import { Files } from "./Files";
import { Heading } from "./Heading";
import { useSandbox } from "./load";
import { Screen } from "./Screen";
import { Steps } from "./Steps";
import { Terminal } from "./Terminal";
import { Tree } from "./Tree";

const TABS = {
  steps: "Commands",
  files: "Changed files",
  tree: "Forks and checkpoints",
  terminal: "Terminal",
  screen: "Screen",
};

export function Missing({ id, loaded }: { id: string; loaded: Loaded<Sandbox> }) {
  if (loaded.error?.status !== 404) return <Pending of={loaded} />;
  return (
    <Empty title="This sandbox is not known here">
      <p>
        <Name>{loaded.error.message}</Name>
      </p>
      <p>
        A node forgets the oldest ended sandboxes when its journal is full, and a token shows only its own project.{" "}
        <a href={links.search(/^[0-9a-f]+$/.test(id) ? id : "")}>Search for it</a>
      </p>
    </Empty>
  );
}

export function Rollout({ id, parameters }: { id: string; parameters: URLSearchParams }) {
  const loaded = useSandbox(id);
  const sandbox = loaded.data;
  if (!sandbox) return <Missing id={id} loaded={loaded} />;

  const { summary } = sandbox;
  const tabs = Object.entries(TABS).filter(([name]) => name !== "screen" || summary.backend === "fullvm");
  const tab = tabs.find(([name]) => name === parameters.get("tab"))?.[0] ?? "steps";
  return (
    <>
      <Pending of={loaded} />
      <Heading sandbox={sandbox}>
        <Buttons summary={summary} />
      </Heading>
      <nav class="tabs" aria-label="Tabs">
        {tabs.map(([name, title], index) => (
          <a
            key={name}
            data-key={index + 1}
            href={links.sandbox(id, { tab: index ? name : null })}
            aria-current={name === tab ? "page" : undefined}
          >
            {title}
          </a>
        ))}
      </nav>
      {tab === "steps" && <Steps sandbox={sandbox} parameters={parameters} />}
      {tab === "files" && <Files summary={summary} parameters={parameters} />}
      {tab === "tree" && <Tree summary={summary} />}
      {tab === "screen" && <Screen summary={summary} />}
      {/* Its shell lasts while another tab is shown. */}
      <div hidden={tab !== "terminal"}>
        <Terminal summary={summary} />
      </div>
    </>
  );
}

function Buttons({ summary: { id: sandbox, state, ended, service } }: { summary: Summary }) {
  const isPaused = state === "paused";
  const stopped = service ? "It ends, and so may its group" : "It ends";
  return (
    <>
      <a class="button" href={`${links.search()}?with=${sandbox}`}>
        Compare with…
      </a>
      {ended === null && (
        <>
          <ActionButton
            name="Checkpoint"
            action={{ action: "checkpoint", sandbox }}
            onDone={() => go(links.sandbox(sandbox, { tab: "tree" }))}
          />
          <ActionButton
            name={isPaused ? "Resume" : "Pause"}
            action={{ action: isPaused ? "resume" : "pause", sandbox }}
          />
          <ActionButton
            name="Stop"
            action={{ action: "stop", sandbox }}
            warning={`${stopped}, and a trainer that is using ${shortId(sandbox)} gets an error. Its trajectory stays.`}
          />
        </>
      )}
    </>
  );
}
