// All of one stream. It is kept as bytes and shown a page at a time, so its size does not slow the browser.

import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { stream } from "../api/client";
import { useLoad } from "../api/load";
import type { Part } from "../api/types";
import { bytes, shortId } from "../lib/format";
import { Dialog } from "../parts/Dialog";
import { Pending } from "../parts/Notice";
import { Pager } from "../parts/Pager";
import { Lines } from "../parts/Text";

const PAGE_BYTES = 32 << 10;
/** A page begins with a line, if one begins within so much of its place. */
const SLACK_BYTES = 2 << 10;
const NEWLINE = 10;

function pageStart(data: Uint8Array, page: number): number {
  let start = page * PAGE_BYTES;
  if (page === 0 || start >= data.length) return Math.min(start, data.length);
  const line = data.subarray(start - SLACK_BYTES, start).lastIndexOf(NEWLINE);
  if (line >= 0) return start - SLACK_BYTES + line + 1;
  for (let back = 0; back < 3 && ((data[start] ?? 0) & 0xc0) === 0x80; back++) start--;
  return start;
}

/** One character for each byte, so that the browser's own search applies and gives offsets. */
const asLetters = (data: Uint8Array) => new TextDecoder("latin1").decode(data);

const decoded = (data: Uint8Array) => new TextDecoder("utf-8", { ignoreBOM: true }).decode(data);

interface Props {
  sandbox: string;
  step: number;
  part: Part;
  onClose: () => void;
}

export function Viewer({ sandbox, step, part, onClose }: Props) {
  const load = async (signal: AbortSignal) =>
    new Uint8Array(await (await stream("text", { sandbox, step, part }, signal)).arrayBuffer());
  const loaded = useLoad(`${sandbox} ${step} ${part}`, load, { isFinal: true, isLarge: true });
  return (
    <Dialog title={`Step ${step}: ${part}`} isWide onClose={onClose}>
      <Pending of={loaded} />
      {loaded.data && <Pages data={loaded.data} name={`${shortId(sandbox)}-${step}-${part}.txt`} />}
    </Dialog>
  );
}

function Pages({ data, name }: { data: Uint8Array<ArrayBuffer>; name: string }) {
  const [page, setPage] = useState(0);
  const [match, setMatch] = useState<{ start: number; end: number } | "none" | null>(null);
  const [url, setUrl] = useState<string>();
  const field = useRef<HTMLInputElement>(null);
  const text = useRef<HTMLPreElement>(null);
  const letters = useMemo(() => {
    let made: string | undefined;
    return () => (made ??= asLetters(data));
  }, [data]);

  useLayoutEffect(() => {
    // With any other type, a browser could run it as a document of this origin.
    const made = URL.createObjectURL(new Blob([data], { type: "application/octet-stream" }));
    setUrl(made);
    text.current?.focus();
    return () => URL.revokeObjectURL(made);
  }, [data]);

  useLayoutEffect(() => {
    text.current?.scrollTo(0, 0);
    text.current?.querySelector("mark")?.scrollIntoView({ block: "center" });
  }, [page, match]);

  const [start, end] = [pageStart(data, page), pageStart(data, page + 1)];
  const shown = match && match !== "none" && match.start >= start && match.start < end ? match : null;
  const find = (event: Event) => {
    event.preventDefault();
    const wanted = asLetters(new TextEncoder().encode(field.current?.value));
    if (!wanted) return setMatch(null);
    const onward = letters().indexOf(wanted, shown ? shown.start + 1 : start);
    const at = onward >= 0 ? onward : letters().indexOf(wanted);
    if (at < 0) return setMatch("none");
    const near = Math.floor(at / PAGE_BYTES);
    setPage(at >= pageStart(data, near + 1) ? near + 1 : near);
    setMatch({ start: at, end: at + wanted.length });
  };
  const piece = (from: number, to: number) => <Lines>{decoded(data.subarray(from, to))}</Lines>;

  return (
    <>
      <div class="toolbar">
        <form class="search" onSubmit={find}>
          <input ref={field} type="text" data-key="/" aria-label="Find" placeholder="Find in all of it" />
          <button type="submit">Find next</button>
        </form>
        {match === "none" && <span role="status">Not found</span>}
        <Pager page={page} pages={Math.ceil(data.length / PAGE_BYTES)} onChange={setPage} />
        <a class="button" href={url} download={name}>
          Download {bytes(data.length)}
        </a>
      </div>
      {/* biome-ignore lint/a11y/noNoninteractiveTabindex: the keyboard scrolls it */}
      <pre ref={text} class="output whole" tabIndex={0}>
        {piece(start, shown?.start ?? end)}
        {shown && <mark>{piece(shown.start, shown.end)}</mark>}
        {shown && piece(shown.end, end)}
      </pre>
    </>
  );
}
