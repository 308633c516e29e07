// All that a sandbox prints or names goes through here. What would act, hide or reorder is shown by a stand-in.

import type { ComponentChild } from "preact";

/** A terminal's control sequence, a control or format character, or more accents than any script piles up. */
// biome-ignore lint/suspicious/noControlCharactersInRegex: it is there to find them
const HIDDEN = /\x1b\[[0-?]{0,32}[@-~]|[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]|(?<=\p{M}{4})\p{M}/gu;

/** Past so many, stand-ins are not set apart, since each would be an element. */
const MAX_MARKED = 500;

function standIn(found: string): string {
  const code = found.codePointAt(0) ?? 0;
  if (code < 0x20) return String.fromCodePoint(0x2400 + code) + found.slice(1);
  return code === 0x7f ? "␡" : `<U+${code.toString(16).toUpperCase().padStart(4, "0")}>`;
}

function pieces(text: string, kept: string): ComponentChild[] {
  const all: ComponentChild[] = [];
  let plain = "";
  let end = 0;
  for (const { 0: found, index } of text.matchAll(HIDDEN)) {
    if (kept.includes(found)) continue;
    plain += text.slice(end, index);
    end = index + found.length;
    if (all.length < 2 * MAX_MARKED) {
      all.push(plain, <span class="escape">{standIn(found)}</span>);
      plain = "";
    } else {
      plain += standIn(found);
    }
  }
  return [...all, plain + text.slice(end)];
}

/** For a tooltip. */
export const plainly = (text: string) => text.replace(HIDDEN, standIn);

/** A name or a message, on one line. */
export function Name({ children }: { children: string }) {
  return <bdi dir="ltr">{pieces(children, "")}</bdi>;
}

/** A command or its output. */
export function Lines({ children }: { children: string }) {
  return <>{pieces(children.replaceAll("\r\n", "\n"), "\n\t")}</>;
}
