import type { Summary } from "../api/types";
import { now, seconds, shortId } from "../lib/format";
import { imageTerm, narrowed } from "../lib/query";
import { links } from "../lib/router";
import { Badge, Labels, State, When } from "./Badges";
import { Name, plainly } from "./Text";

const MAX_LABELS = 4;

interface Props {
  rows: Summary[];
  /** The search that a click on a label narrows. */
  within?: string;
  selection?: { ids: string[]; toggle: (id: string) => void };
}

export function SandboxTable({ rows, within = "", selection }: Props) {
  const hasProjects = rows.some((row) => row.project !== rows[0]?.project);
  return (
    <div class="card scrolls">
      <table aria-label="Sandboxes">
        <thead>
          <tr>
            {selection && <th aria-label="Selected" />}
            <th>Sandbox</th>
            <th>Last command</th>
            <th>State</th>
            {hasProjects && <th>Project</th>}
            <th>Image</th>
            <th class="grows">Labels</th>
            <th class="number">Commands</th>
            <th class="number">CPU</th>
            <th class="number">Stall</th>
            <th class="number">Lived</th>
            <th class="number">Created</th>
          </tr>
        </thead>
        <tbody>
          {rows.map((row) => (
            <tr key={row.id}>
              {selection && (
                <td>
                  <input
                    type="checkbox"
                    aria-label={`Select ${shortId(row.id)}`}
                    checked={selection.ids.includes(row.id)}
                    onChange={() => selection.toggle(row.id)}
                  />
                </td>
              )}
              <td>
                <a class="id" data-row href={links.sandbox(row.id)}>
                  {shortId(row.id)}
                </a>
                {row.parent && <span class="muted"> copy</span>}
              </td>
              <td>
                <Badge of={row.outcome} />
              </td>
              <td>
                <State of={row.state} />
              </td>
              {hasProjects && (
                <td>
                  <Name>{row.project}</Name>
                </td>
              )}
              <td>
                <a
                  class="clipped"
                  title={plainly(row.image)}
                  href={links.search(narrowed(within, imageTerm(row.image)))}
                >
                  <Name>{row.image}</Name>
                </a>
              </td>
              <td class="grows">
                <Labels of={row.labels} within={within} most={MAX_LABELS} />
              </td>
              <td class="number">{row.commands}</td>
              <td class="number">{seconds(row.cpu_s)}</td>
              <td class="number">{row.stalled_s > 0 ? seconds(row.stalled_s) : <span class="muted">–</span>}</td>
              <td class="number">{seconds((row.ended ?? now()) - row.created)}</td>
              <td class="number muted">
                <When time={row.created} />
              </td>
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

export function FirstSteps() {
  return (
    <>
      <p>Start one, and it appears here. It stays after it has ended, with all that it ran.</p>
      <pre>dsec run --label task=hello debian -- echo hello</pre>
    </>
  );
}
