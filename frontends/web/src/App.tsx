import { useEffect, useErrorBoundary, useMemo, useState } from "preact/hooks";
import { type CallError, needsToken, setToken, token } from "./api/client";
import { refresh, useCall } from "./api/load";
import type { Session } from "./api/types";
import { Images } from "./images/Images";
import { clock, shortId } from "./lib/format";
import { KEYS } from "./lib/keys";
import { links, place } from "./lib/router";
import { useStore } from "./lib/store";
import { theme, toggleTheme } from "./lib/theme";
import { history, keepMeasuring } from "./overview/history";
import { Overview } from "./overview/Overview";
import { panelsFor } from "./overview/panels";
import { Dialog } from "./parts/Dialog";
import { Empty } from "./parts/Notice";
import { Name } from "./parts/Text";
import { Compare } from "./rollout/Compare";
import { Rollout } from "./rollout/Rollout";
import { SignIn } from "./SignIn";
import { Search } from "./search/Search";

export function App() {
  const url = useStore(place);
  const isLockedOut = useStore(needsToken);
  const session = useCall("session", {}, { isFinal: true });
  const [, , view = "", id = ""] = url.pathname.split("/");
  return (
    <>
      <Bar view={view} session={isLockedOut ? undefined : session.data} />
      <main>
        {isLockedOut ? (
          <SignIn />
        ) : session.data ? (
          <View session={session.data} view={view} id={id} parameters={url.searchParams} />
        ) : (
          session.error && <CutOff error={session.error} />
        )}
      </main>
    </>
  );
}

interface ViewProps {
  session: Session;
  view: string;
  id: string;
  parameters: URLSearchParams;
}

function View({ session: { project }, view, id, parameters }: ViewProps) {
  const panels = useMemo(() => panelsFor(project), [project]);
  useEffect(() => void keepMeasuring(panels), [panels]);
  const [crash, recover] = useErrorBoundary();

  const title = view === "sandboxes" && /^[0-9a-f]+$/.test(id) ? shortId(id) : /^\w+$/.test(view) ? view : "overview";
  useEffect(() => {
    document.title = `${title} · dsec`;
    recover();
  }, [title]);

  const content = () => {
    if (crash) return <Empty title="This view has failed">Reload the page. If it fails again, that is a bug.</Empty>;
    if (view === "") return <Overview panels={panels} project={project} />;
    if (view === "search") return <Search parameters={parameters} />;
    if (view === "images") return <Images parameters={parameters} />;
    if (view === "compare")
      return <Compare key={`${parameters.get("a")}/${parameters.get("b")}`} parameters={parameters} />;
    // As the command line prints it.
    const isShortId = view === "sandboxes" && /^[0-9a-f]{0,31}$/.test(id);
    if (isShortId) return <Search parameters={new URLSearchParams({ q: id })} />;
    if (view === "sandboxes") return <Rollout key={id} id={id} parameters={parameters} />;
    return (
      <Empty title="There is no such view">
        <a href={links.overview}>Go to the overview</a>
      </Empty>
    );
  };
  return (
    <>
      <Connection />
      {content()}
    </>
  );
}

function Connection() {
  const { error, latest } = useStore(history);
  return error ? <CutOff error={error} since={latest?.time} /> : null;
}

function CutOff({ error, since }: { error: CallError; since?: number }) {
  return (
    <p class="notice bad banner" role="alert">
      <strong>{error.isCutOff ? "Cut off" : "Refused"}:</strong> <Name>{error.message}</Name>.{" "}
      {since && `What you see is from ${clock(since)}. `}
      {error.isCutOff && "Check that dsec is running, and any tunnel to it. The page carries on once it answers."}
    </p>
  );
}

function Bar({ view, session }: { view: string; session?: Session }) {
  const [showsKeys, setShowsKeys] = useState(false);
  const other = useStore(theme) === "dark" ? "Light" : "Dark";
  const tab = (name: string, href: string, key: string, views: string[]) => (
    <a href={href} data-key={key} aria-current={views.includes(view) ? "page" : undefined}>
      {name}
    </a>
  );
  return (
    <header class="bar">
      <a class="brand" href={links.overview} title={session && `dsec ${session.version}`}>
        <img src="/ui/icon.svg" alt="" /> dsec
      </a>
      <nav aria-label="Views">
        {tab("Overview", links.overview, "o", [""])}
        {tab("Sandboxes", links.search(), "s", ["search", "sandboxes", "compare"])}
        {tab("Images", links.images(), "i", ["images"])}
      </nav>
      {session?.project && (
        <span class="label">
          <span class="muted">project</span> <Name>{session.project}</Name>
        </span>
      )}
      <a class="button quiet" data-key="/" href={`${links.search()}?type`}>
        Find <kbd>/</kbd>
      </a>
      <button type="button" class="quiet" data-key="r" onClick={refresh}>
        Refresh
      </button>
      <button type="button" class="quiet" data-key="t" onClick={toggleTheme}>
        {other}
      </button>
      <button type="button" class="quiet" data-key="?" onClick={() => setShowsKeys(true)}>
        Keys <kbd>?</kbd>
      </button>
      {session && token() !== null && (
        <button type="button" class="quiet" onClick={() => setToken(null)}>
          Sign out
        </button>
      )}
      {showsKeys && (
        <Dialog title="Keys" onClose={() => setShowsKeys(false)}>
          <dl class="pairs">
            {KEYS.map(([keys, does]) => (
              <div key={does}>
                <dt>
                  {keys.map((key) => (
                    <kbd key={key}>{key}</kbd>
                  ))}
                </dt>
                <dd>{does}</dd>
              </div>
            ))}
          </dl>
        </Dialog>
      )}
    </header>
  );
}
