// The token goes in a header. It is in no URL, and in no cookie, which other ports of this host would get too.

import { Store } from "../lib/store";
import type { Calls, Streams } from "./types";

const TOKEN = "dsec-token";

export class CallError extends Error {
  /** 0 if the server gave no answer. */
  readonly status: number;

  constructor(status: number, message: string) {
    super(message);
    this.status = status;
  }

  get isCutOff(): boolean {
    return [0, 502, 503, 504].includes(this.status);
  }
}

export function asCallError(error: unknown): CallError {
  if (error instanceof CallError) return error;
  return new CallError(0, `${location.host} does not answer`);
}

export const needsToken = new Store(false);

export function token(): string | null {
  return sessionStorage.getItem(TOKEN) ?? localStorage.getItem(TOKEN);
}

/** Loads the page anew, so that nothing which another token saw is left. */
export function setToken(value: string | null, remember = false): void {
  sessionStorage.removeItem(TOKEN);
  localStorage.removeItem(TOKEN);
  if (value !== null) (remember ? localStorage : sessionStorage).setItem(TOKEN, value);
  location.reload();
}

async function post(name: string, request: unknown, signal?: AbortSignal): Promise<Response> {
  const headers: Record<string, string> = { "Content-Type": "application/json", "Dsec-Page": "1" };
  const secret = token();
  // A header's characters are bytes.
  if (secret !== null) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(secret))}`;
  const reply = await fetch(`/ui/api/${name}`, { method: "POST", headers, body: JSON.stringify(request), signal });
  if (reply.ok) return reply;
  if (reply.status === 401) needsToken.set(true);
  const body: { message?: string } = await reply.json().catch(() => ({}));
  throw new CallError(reply.status, body.message ?? `the server answered ${reply.status}`);
}

export async function call<Name extends keyof Calls>(
  name: Name,
  request: Calls[Name][0],
  signal?: AbortSignal,
): Promise<Calls[Name][1]> {
  return (await post(name, request, signal)).json();
}

export function stream<Name extends keyof Streams>(
  name: Name,
  request: Streams[Name],
  signal: AbortSignal,
): Promise<Response> {
  return post(name, request, signal);
}
