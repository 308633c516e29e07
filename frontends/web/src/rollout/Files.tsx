import { useState } from "preact/hooks";
import { useCall } from "../api/load";
import type { ChangedFile, Summary } from "../api/types";
import { bytes, count } from "../lib/format";
import { Badge, type Tone } from "../parts/Badges";
import { Filter } from "../parts/Filter";
import { Empty, Pending } from "../parts/Notice";
import { Pager, pageOf } from "../parts/Pager";
import { Name } from "../parts/Text";

export const PAGE_FILES = 200;

const TONES: Record<string, Tone> = { added: "good", modified: "warn", deleted: "bad" };
const KINDS: Record<number, string> = { 1: "pipe", 2: "device", 4: "folder", 6: "device", 10: "link", 12: "socket" };

const isFolder = (file: ChangedFile) => KINDS[file.mode >> 12] === "folder";

export function sizeOf(file: ChangedFile): string {
  if (file.difference === "deleted") return "";
  return KINDS[file.mode >> 12] ?? bytes(file.size_bytes);
}

export function Change({ of: { difference } }: { of: ChangedFile }) {
  return <Badge of={difference} tone={TONES[difference]} />;
}

export function Path({ of: file }: { of: ChangedFile }) {
  const cut = file.path.lastIndexOf("/") + 1;
  return (
    <code class="path">
      <span class="muted">
        <Name>{file.path.slice(0, cut)}</Name>
      </span>
      <Name>{file.path.slice(cut)}</Name>
      {isFolder(file) && <span class="muted">{file.is_abridged ? "/…" : "/"}</span>}
    </code>
  );
}

export function Files({ summary, parameters }: { summary: Summary; parameters: URLSearchParams }) {
  const loaded = useCall("changes", { sandbox: summary.id });
  const [wanted, setWanted] = useState(0);
  const text = parameters.get("path") ?? "";
  if (!loaded.data) return <Pending of={loaded} />;
  if (loaded.data.files.length === 0) return <Empty title="It has changed no file" />;

  const files = loaded.data.files.filter((file) => file.path.includes(text));
  const { page, pages, shown } = pageOf(files, PAGE_FILES, wanted);
  return (
    <>
      <Filter parameter="path" text={text} placeholder="Filter by path" />
      <div class="toolbar">
        <p class="tally">
          <strong>{count(files.length, "change")}</strong>
          <span class="muted">
            since it started, {summary.ended === null ? "as of the last refresh" : "when it ended"}
          </span>
        </p>
      </div>
      {loaded.data.is_abridged && (
        <p class="notice">There are too many to list, so the deepest are left out. A folder with “…” has more.</p>
      )}
      <div class="card scrolls">
        <table aria-label="Changed files">
          <tbody>
            {shown.map((file) => (
              <tr key={file.path}>
                <td>
                  <Change of={file} />
                </td>
                <td class="grows">
                  <Path of={file} />
                </td>
                <td class="number muted">
                  <code>{file.difference !== "deleted" && (file.mode & 0o7777).toString(8)}</code>
                </td>
                <td class="number">{sizeOf(file)}</td>
              </tr>
            ))}
          </tbody>
        </table>
      </div>
      <Pager page={page} pages={pages} onChange={setWanted} />
    </>
  );
}
