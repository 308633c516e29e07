import { useCall } from "../api/load";
import type { NodeStatus, Samples } from "../api/types";
import { bytes, count, number, percent } from "../lib/format";
import { links } from "../lib/router";
import { useStore } from "../lib/store";
import { State } from "../parts/Badges";
import { Empty, Pending } from "../parts/Notice";
import { FirstSteps, SandboxTable } from "../parts/SandboxTable";
import { Name } from "../parts/Text";
import { history } from "./history";
import { Plot } from "./Plot";
import { memoryUsed, type Panel, sum } from "./panels";

const LATEST_ROWS = 8;
const LATEST_PERIOD_MS = 4000;
const MAX_NODES = 200;

export function Overview({ panels, project }: { panels: Panel[]; project: string | null }) {
  const { moments, latest } = useStore(history);
  const recent = useCall("search", { limit: LATEST_ROWS }, { every: () => LATEST_PERIOD_MS });
  return (
    <>
      {latest && project === null && <Figures samples={latest.samples} nodes={latest.nodes} />}
      {latest && sum(latest.samples, "journal_failing") > 0 && (
        <p class="notice bad">A journal cannot be written. See whether a node's disk is full.</p>
      )}
      <div class={project === null ? "plots" : "plots few"}>
        {panels.map((panel) => (
          <Plot key={panel.title} panel={panel} moments={moments} />
        ))}
      </div>
      <p class="hint">
        Click a plot, or drag over a span of it, for the sandboxes behind it. The plots begin when the page is opened.
        {project !== null && " The nodes' own figures are for the operator's token."}
      </p>

      <div class="toolbar">
        <h2>Latest sandboxes</h2>
        <a href={links.search()}>Search all</a>
      </div>
      <Pending of={recent} />
      {recent.data?.length === 0 && (
        <Empty title="No sandboxes yet">
          <FirstSteps />
        </Empty>
      )}
      {recent.data && recent.data.length > 0 && <SandboxTable rows={recent.data} />}
      {latest && project === null && <Nodes nodes={latest.nodes} />}
    </>
  );
}

function Figures({ samples, nodes }: { samples: Samples; nodes: NodeStatus[] }) {
  const live = sum(samples, "sandboxes");
  const ready = nodes.filter((node) => node.state === "ready").length;
  const [used, size] = [memoryUsed(samples), sum(samples, "memory_size_bytes")];
  const lost = sum(samples, "sandboxes_ended_total lost") + sum(samples, "sandboxes_ended_total tainted");
  const figures = [
    [number(live), "live sandboxes", `of ${count(sum(samples, "seats sandbox"), "seat")}`, "state:live"],
    [number(ready ? live / ready : 0), "per node", `${ready} of ${count(nodes.length, "node")} ready`, "state:live"],
    [bytes(used), "in use", `of ${bytes(size)} of memory`, "state:live"],
    [number(sum(samples, "commands_total")), "commands", "since the engines started", ""],
    [number(lost), "sandboxes lost", "since the engines started", "state:lost"],
  ];
  return (
    <div class="figures">
      {figures.map(([value, name, note, query]) => (
        <a key={name} class="card" href={links.search(query)}>
          <strong>{value}</strong> {name}
          <span class="muted">{note}</span>
        </a>
      ))}
    </div>
  );
}

function Meter({ part, whole, format }: { part: number; whole: number; format: (value: number) => string }) {
  if (!whole) return <span class="muted">–</span>;
  return (
    <span class="meter">
      <span title={percent(part / whole)}>
        <i style={{ width: percent(Math.min(1, part / whole)) }} />
      </span>
      {format(part)} <span class="muted">of {format(whole)}</span>
    </span>
  );
}

function Nodes({ nodes }: { nodes: NodeStatus[] }) {
  if (nodes.length === 0) {
    return (
      <Empty title="This gateway has no nodes">
        <p>
          Start one with <code>dsec serve --etcd URL</code>, or name it to the gateway with <code>--node</code>.
        </p>
      </Empty>
    );
  }
  const isReady = (node: NodeStatus) => Number(node.state === "ready");
  const troubledFirst = nodes.toSorted((a, b) => isReady(a) - isReady(b) || (a.id ?? "").localeCompare(b.id ?? ""));
  return (
    <>
      <div class="toolbar">
        <h2>Nodes</h2>
        {nodes.length > MAX_NODES && (
          <span class="muted">
            {MAX_NODES} of {nodes.length}: <code>dsec node ls</code> has all
          </span>
        )}
      </div>
      <div class="card scrolls">
        <table aria-label="Nodes">
          <thead>
            <tr>
              <th>Node</th>
              <th>Name</th>
              <th>State</th>
              <th>Seats</th>
              <th>Memory</th>
              <th class="number">Queued</th>
              <th>Backends</th>
            </tr>
          </thead>
          <tbody>
            {troubledFirst.slice(0, MAX_NODES).map((node) => (
              <tr key={node.id ?? node.name}>
                <td>
                  {node.id && (
                    <a class="id" data-row href={links.search(`node:${node.id}`)}>
                      {node.id}
                    </a>
                  )}
                </td>
                <td>
                  <Name>{node.name ?? ""}</Name>
                </td>
                <td>
                  <State of={node.state ?? "unknown"} />
                </td>
                <td>
                  <Meter part={node.seats_taken} whole={node.seats} format={number} />
                </td>
                <td>
                  <Meter
                    part={node.memory_bytes - node.memory_available_bytes}
                    whole={node.memory_bytes}
                    format={bytes}
                  />
                </td>
                <td class="number">{node.queued}</td>
                <td class="muted">{node.backends.join(", ")}</td>
              </tr>
            ))}
          </tbody>
        </table>
      </div>
    </>
  );
}
