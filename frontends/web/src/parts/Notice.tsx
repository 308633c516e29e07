import type { ComponentChildren } from "preact";
import type { Loaded } from "../api/load";
import { Name } from "./Text";

export function Empty({ title, children }: { title: string; children?: ComponentChildren }) {
  return (
    <div class="empty">
      <h2>{title}</h2>
      {children}
    </div>
  );
}

export function Problem({ children }: { children: string }) {
  return (
    <p class="notice bad" role="alert">
      <Name>{children}</Name>
    </p>
  );
}

/** What stands in for data that has not come. The page's banner speaks of a lost connection. */
export function Pending({ of: { data, error } }: { of: Loaded<unknown> }) {
  if (error && !(error.isCutOff && data !== undefined)) return <Problem>{error.message}</Problem>;
  return data === undefined ? <p class="loading">Loading…</p> : null;
}
