import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { setToken, token } from "./api/client";
import { Problem } from "./parts/Notice";

export function SignIn() {
  const [remembers, setRemembers] = useState(false);
  const input = useRef<HTMLInputElement>(null);
  useLayoutEffect(() => input.current?.focus(), []);
  const submit = (event: Event) => {
    event.preventDefault();
    setToken(input.current?.value.trim() ?? "", remembers);
  };
  return (
    <form class="card sign-in" onSubmit={submit}>
      <h1>Enter your token</h1>
      <p class="muted">
        It is the <code>DSEC_TOKEN</code> that your programs use. An operator makes one for a project with{" "}
        <code>dsec iam token create PROJECT</code>.
      </p>
      {token() !== null && <Problem>That token is wrong, or has been revoked.</Problem>}
      {/* It has no name, so that no way of submitting the form puts it in a URL. */}
      <input ref={input} type="password" aria-label="Token" autocomplete="current-password" required />
      <label>
        <input type="checkbox" checked={remembers} onChange={() => setRemembers(!remembers)} />
        Remember it for other tabs, and after this one is closed
      </label>
      <button type="submit" class="primary">
        Sign in
      </button>
    </form>
  );
}
