import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";
import { asCallError, call, stream } from "../api/client";

/** The window's title, links, the clipboard, and the terminal's own colours. */
const IGNORED_COMMANDS = [0, 1, 2, 8, 52, 4, 10, 11, 12];
const SCROLLBACK_LINES = 5000;
const WRITE_BYTES = 32 << 10;
/** Of what was typed and is not yet sent. A program can also make the terminal answer it without end. */
const MAX_UNSENT_BYTES = 4 << 20;

interface Listeners {
  /** With why, unless the shell ended by itself. */
  onEnd: (problem?: string) => void;
  onLeave: () => void;
}

/** Starts a shell in the sandbox. Gives the function that kills it, and takes the terminal away. */
export function openShell(sandbox: string, element: HTMLElement, { onEnd, onLeave }: Listeners): () => void {
  const terminal = new Terminal({
    fontFamily: getComputedStyle(element).fontFamily,
    fontSize: 13,
    scrollback: SCROLLBACK_LINES,
    theme: { background: "#0d1117", foreground: "#dfe5ee" },
    logLevel: "off",
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  for (const command of IGNORED_COMMANDS) terminal.parser.registerOscHandler(command, () => true);
  terminal.attachCustomKeyEventHandler((event) => {
    const leaves = event.ctrlKey && event.key === "]";
    if (leaves) onLeave();
    return !leaves;
  });
  terminal.open(element);
  fit.fit();
  terminal.focus();
  const sizes = new ResizeObserver(() => element.clientWidth > 0 && fit.fit());
  sizes.observe(element);

  const ended = new AbortController();
  const { signal } = ended;
  const end = (problem?: string) => {
    if (signal.aborted) return;
    ended.abort();
    terminal.options.disableStdin = true;
    onEnd(problem);
  };

  const size = () => ({ rows: terminal.rows, columns: terminal.cols });
  let sentSize = JSON.stringify(size());
  let job: number | undefined;
  /** One character for each byte. */
  let unsent = "";
  let isSending = false;
  // One call at a time, so that keys arrive in order.
  const send = async () => {
    if (isSending || job === undefined) return;
    isSending = true;
    try {
      do {
        const keys = unsent.slice(0, WRITE_BYTES);
        unsent = unsent.slice(WRITE_BYTES);
        if (keys) await call("type", { sandbox, job, base64: btoa(keys) }, signal);
        const wanted = size();
        if (JSON.stringify(wanted) !== sentSize && (await call("resize", { sandbox, job, ...wanted }, signal))) {
          sentSize = JSON.stringify(wanted);
        }
      } while (unsent);
    } catch (thrown) {
      // Any other refusal means that the shell has ended, which its output tells.
      const error = asCallError(thrown);
      if (error.isCutOff) end(error.message);
    }
    isSending = false;
  };
  const type = (bytes: string) => {
    if (unsent.length + bytes.length > MAX_UNSENT_BYTES) return end("more than 4 MiB of input were waiting");
    unsent += bytes;
    send();
  };
  terminal.onData((text) =>
    type(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("")),
  );
  terminal.onBinary(type);
  terminal.onResize(send);

  const read = async () => {
    const reply = await stream("terminal", { sandbox, ...size() }, signal);
    job = Number(reply.headers.get("Dsec-Job"));
    send();
    const reader = reply.body?.getReader();
    for (let piece = await reader?.read(); piece?.value; piece = await reader?.read()) {
      const { value } = piece;
      // The next piece waits until this one is shown, so a flood piles up nothing here.
      await new Promise<void>((shown) => terminal.write(value, shown));
    }
  };
  read().then(
    () => end(),
    (error) => end(job === undefined ? asCallError(error).message : "the connection broke, or the sandbox has ended"),
  );

  return () => {
    ended.abort();
    sizes.disconnect();
    terminal.dispose();
  };
}
