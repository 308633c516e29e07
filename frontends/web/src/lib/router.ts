// All that a view shows follows from its URL, so each can be shared. No URL does anything but show.

import { Store } from "./store";

export const place = new Store(new URL(location.href));

type Parameters = Record<string, string | number | null | undefined>;

function withParameters(path: string, parameters: Parameters): string {
  const given = Object.entries(parameters).filter(([, value]) => value);
  const query = new URLSearchParams(given.map(([name, value]) => [name, String(value)])).toString();
  return query ? `${path}?${query}` : path;
}

export const links = {
  overview: "/ui",
  search: (q = "") => withParameters("/ui/search", { q }),
  images: (q = "") => withParameters("/ui/images", { q }),
  sandbox: (id: string, parameters: Parameters = {}) =>
    withParameters(`/ui/sandboxes/${encodeURIComponent(id)}`, parameters),
  compare: (a: string, b: string) => withParameters("/ui/compare", { a, b }),
  /** This view, with some parameters changed. */
  here: (changes: Parameters) =>
    withParameters(place.value.pathname, { ...Object.fromEntries(place.value.searchParams), ...changes }),
};

export function go(url: string, { replace = false } = {}): void {
  const isNewView = new URL(url, location.href).pathname !== location.pathname;
  history[replace ? "replaceState" : "pushState"](null, "", url);
  place.set(new URL(location.href));
  if (isNewView) scrollTo(0, 0);
}

export function followLinks(): void {
  addEventListener("popstate", () => place.set(new URL(location.href)));
  addEventListener("click", (event) => {
    const link = event.target instanceof Element ? event.target.closest("a[href^='/ui']") : null;
    if (!link || event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    go(link.getAttribute("href") ?? links.overview);
  });
}
