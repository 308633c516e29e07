import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { call } from "../api/client";
import { useLoad } from "../api/load";
import type { Summary } from "../api/types";
import { count, words } from "../lib/format";
import { OUTCOMES, parse, STATES, toggled, valuesOf } from "../lib/query";
import { go, links } from "../lib/router";
import { toneOf } from "../parts/Badges";
import { Empty, Pending, Problem } from "../parts/Notice";
import { FirstSteps, SandboxTable } from "../parts/SandboxTable";

const PAGE_ROWS = 100;
const PERIOD_MS = 3000;

function problemWith(query: string): string | null {
  try {
    parse(query);
    return null;
  } catch (error) {
    return (error as Error).message;
  }
}

function cursor(text: string | null): [number, string] | undefined {
  const [created, id] = text?.split("_") ?? [];
  return id && Number(created) ? [Number(created), id] : undefined;
}

export function Search({ parameters }: { parameters: URLSearchParams }) {
  const query = parameters.get("q") ?? "";
  const after = cursor(parameters.get("after"));
  const problem = problemWith(query);
  const found = useLoad(
    problem ? null : `${query}\n${after}`,
    (signal) => call("search", { ...parse(query), after, limit: PAGE_ROWS + 1 }, signal),
    { every: () => PERIOD_MS },
  );
  const rows = found.data?.slice(0, PAGE_ROWS);
  const last = found.data && found.data.length > PAGE_ROWS ? rows?.at(-1) : undefined;

  const [ids, setIds] = useState<string[]>(() => parameters.getAll("with").slice(0, 1));
  const toggle = (id: string) => setIds(ids.includes(id) ? ids.filter((it) => it !== id) : [...ids.slice(-1), id]);
  const [a, b] = ids;

  return (
    <>
      <Field query={query} wantsFocus={parameters.has("type")} />
      <div class="facets">
        <Facet query={query} name="state" title="State" values={STATES} />
        <Facet query={query} name="outcome" title="Last command" values={OUTCOMES} />
      </div>
      {problem ? <Problem>{problem}</Problem> : <Pending of={found} />}
      {(problem || rows?.length === 0) && <Advice query={query} isValid={!problem} />}
      {rows && rows.length > 0 && (
        <>
          <div class="toolbar">
            <Tally rows={rows} hasMore={Boolean(last || after)} />
            {a && b ? (
              <a class="button primary" data-key="c" href={links.compare(a, b)}>
                Compare the two <kbd>c</kbd>
              </a>
            ) : (
              <span class="muted">Select {a ? "one more" : "two"} to compare them</span>
            )}
          </div>
          <SandboxTable rows={rows} within={query} selection={{ ids, toggle }} />
        </>
      )}
      <nav class="pager" aria-label="Pages">
        {after && (
          <a class="button" data-key="[" href={links.search(query)}>
            Newest
          </a>
        )}
        {last && (
          <a class="button" data-key="]" href={links.here({ after: `${last.created}_${last.id}` })}>
            Older
          </a>
        )}
      </nav>
    </>
  );
}

function Field({ query, wantsFocus }: { query: string; wantsFocus: boolean }) {
  const [text, setText] = useState(query);
  const input = useRef<HTMLInputElement>(null);
  useLayoutEffect(() => setText(query), [query]);
  useLayoutEffect(() => {
    if (!wantsFocus) return;
    input.current?.focus();
    go(links.search(), { replace: true });
  }, [wantsFocus]);
  const submit = (event: Event) => {
    event.preventDefault();
    input.current?.blur();
    go(links.search(text.trim()));
  };
  return (
    <form class="search" onSubmit={submit}>
      <input
        ref={input}
        type="search"
        data-key="/"
        aria-label="Search"
        placeholder="A label such as task=42, image:debian, since:1h, or the start of an id"
        spellcheck={false}
        autocomplete="off"
        value={text}
        onInput={(event) => setText(event.currentTarget.value)}
      />
      <button type="submit" class="primary">
        Search
      </button>
    </form>
  );
}

function Facet({ query, name, title, values }: { query: string; name: string; title: string; values: string[] }) {
  const chosen = valuesOf(query, name);
  return (
    <fieldset aria-label={title}>
      <span class="muted">{title}</span>
      {values.map((value) => (
        <button
          key={value}
          type="button"
          class="chip"
          aria-pressed={chosen.includes(value)}
          onClick={() => go(links.search(toggled(query, name, value)))}
        >
          {words(value)}
        </button>
      ))}
    </fieldset>
  );
}

function Tally({ rows, hasMore }: { rows: Summary[]; hasMore: boolean }) {
  const counts = OUTCOMES.map((name) => [name, rows.filter((row) => row.outcome === name).length] as const);
  return (
    <p class="tally">
      <strong>
        {count(rows.length, "sandbox", "sandboxes")}
        {hasMore && " on this page"}
      </strong>
      {counts.map(
        ([name, many]) =>
          many > 0 && (
            <span key={name} class={`state ${toneOf(name)}`}>
              {many} {words(name)}
            </span>
          ),
      )}
    </p>
  );
}

const SYNTAX = [
  ['task=42  note="two words"', "Has these labels"],
  ["3fa2", "Its id begins so"],
  ["image:debian", "Uses this image, workspace or toolkit"],
  ["state:running,paused  outcome:failed", "Is in one of these states, and its last command ended so"],
  ["blame:platform", "Met a fault of the platform, the workload or the caller"],
  ["stalled:0.5", "Was held back for at least so many seconds"],
  ["since:2h  until:2027-01-31T12:00", "Was alive in that time"],
  ["parent:ID  group:ID  node:ID", "Is a copy of, a service of, or on this one"],
];

function Advice({ query, isValid }: { query: string; isValid: boolean }) {
  if (!query) {
    return (
      <Empty title="No sandboxes yet">
        <FirstSteps />
      </Empty>
    );
  }
  return (
    <Empty title={isValid ? "No sandbox matches" : "How to search"}>
      {isValid && (
        <p>
          Every term must hold, so take one out, or <a href={links.search()}>show all</a>. A node forgets the oldest
          ended sandboxes when its journal is full.
        </p>
      )}
      <dl class="pairs">
        {SYNTAX.map(([example, meaning]) => (
          <div key={example}>
            <dt>
              <code>{example}</code>
            </dt>
            <dd>{meaning}</dd>
          </div>
        ))}
      </dl>
    </Empty>
  );
}
