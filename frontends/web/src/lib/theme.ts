import { Store } from "./store";

const CHOICE = "dsec-theme";
const system = matchMedia("(prefers-color-scheme: dark)");

const chosen = () => localStorage.getItem(CHOICE) ?? (system.matches ? "dark" : "light");

export const theme = new Store(chosen());

function apply(): void {
  document.documentElement.dataset.theme = chosen();
  theme.set(chosen());
}

/** A choice that agrees with the system's goes back to following that. */
export function toggleTheme(): void {
  const isDark = theme.value !== "dark";
  if (isDark === system.matches) localStorage.removeItem(CHOICE);
  else localStorage.setItem(CHOICE, isDark ? "dark" : "light");
  apply();
}

export function followTheme(): void {
  system.addEventListener("change", apply);
  apply();
}

/** For a canvas, which cannot use the style sheet's variables. */
export const color = (name: string) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
