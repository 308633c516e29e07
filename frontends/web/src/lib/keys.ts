// A link or a button with `data-key` is pressed by that key, and j and k move among those with `data-row`.

export const KEYS: [keys: string[], does: string][] = [
  [["o"], "Overview"],
  [["s"], "Sandboxes"],
  [["i"], "Images"],
  [["/"], "Search, or filter the list"],
  [["j", "k"], "Next and previous row or step"],
  [["Enter"], "Open it"],
  [["x"], "Select the row"],
  [["c"], "Compare the two selected"],
  [["[", "]"], "Previous and next page"],
  [["1", "2", "3", "4", "5"], "A rollout's tabs"],
  [["r"], "Refresh"],
  [["t"], "Light or dark"],
  [["Ctrl+]"], "Leave the terminal"],
  [["?"], "This list"],
];

function moveBy(steps: number, scope: ParentNode): void {
  const rows = [...scope.querySelectorAll<HTMLElement>("[data-row]")];
  const current = document.activeElement?.closest("tr, .step")?.querySelector("[data-row]") ?? document.activeElement;
  const next = rows[Math.max(0, rows.indexOf(current as HTMLElement) + steps)];
  next?.focus({ preventScroll: true });
  (next?.closest("tr, .step") ?? next)?.scrollIntoView({ block: "nearest" });
}

export function listenToKeys(): void {
  addEventListener("keydown", (event) => {
    const target = event.target instanceof HTMLElement ? event.target : document.body;
    if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey) return;
    if (target.matches("textarea, select, input:not([type=checkbox])")) {
      if (event.key === "Escape" && !target.closest("dialog")) {
        // A search field would also be emptied.
        event.preventDefault();
        target.blur();
      }
      return;
    }
    const scope = document.querySelector("dialog[open]") ?? document;
    const selector = `[data-key="${CSS.escape(event.key)}"]`;
    // A view's own field comes after the bar's link to the search, and is the one that is meant.
    const bound = [...scope.querySelectorAll<HTMLElement>(selector)].at(-1);
    if (event.key === "j" || event.key === "k") moveBy(event.key === "j" ? 1 : -1, scope);
    else if (event.key === "x") target.closest("tr")?.querySelector<HTMLElement>("[type=checkbox]")?.click();
    else if (bound instanceof HTMLInputElement) bound.focus();
    else if (bound) bound.click();
    else return;
    event.preventDefault();
  });
}
