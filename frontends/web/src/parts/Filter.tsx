import { go, links } from "../lib/router";

interface Props {
  /** The part of the view's link that holds the text. */
  parameter: string;
  text: string;
  placeholder: string;
}

export function Filter({ parameter, text, placeholder }: Props) {
  return (
    <div class="search">
      <input
        type="search"
        data-key="/"
        aria-label="Filter"
        placeholder={placeholder}
        value={text}
        onInput={(event) => go(links.here({ [parameter]: event.currentTarget.value }), { replace: true })}
      />
    </div>
  );
}
