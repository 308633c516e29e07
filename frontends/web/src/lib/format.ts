const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export const now = () => Date.now() / 1000;

export function number(value: number): string {
  return value >= 1000 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(3)));
}

export function count(value: number, noun: string, plural = `${noun}s`): string {
  return `${value.toLocaleString("en")} ${value === 1 ? noun : plural}`;
}

export function bytes(value: number): string {
  const power = Math.min(UNITS.length - 1, Math.max(0, Math.floor(Math.log2(value) / 10)));
  return `${number(value / 1024 ** power)} ${UNITS[power]}`;
}

export function seconds(value: number): string {
  if (value <= 0) return "0 s";
  if (value < 1) return `${number(Math.max(0.1, Math.round(value * 1e4) / 10))} ms`;
  if (value < 120) return `${number(value)} s`;
  if (value < 7200) return `${number(Math.round(value / 6) / 10)} min`;
  if (value < 172_800) return `${number(Math.round(value / 360) / 10)} h`;
  return `${number(Math.round(value / 8640) / 10)} days`;
}

export const percent = (share: number) => `${number(Math.round(share * 1000) / 10)}%`;

export function ago(time: number): string {
  const past = now() - time;
  if (past < 5) return "just now";
  return `${seconds(past < 120 ? Math.round(past) : Math.round(past / 60) * 60)} ago`;
}

/** Sweden writes dates as ISO 8601 does. */
export const date = (time: number) => new Date(time * 1000).toLocaleString("sv-SE");
export const clock = (time: number) => new Date(time * 1000).toLocaleTimeString("en-GB");

export const shortId = (id: string) => id.slice(0, 12);

/** A checkpoint's id begins with its sandbox's. */
export const shortCheckpoint = (id: string) => id.slice(-16, -8);

export const words = (name: string) => name.replaceAll("_", " ");
