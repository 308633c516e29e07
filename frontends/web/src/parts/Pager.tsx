interface Props {
  /** From 0. */
  page: number;
  pages: number;
  onChange: (page: number) => void;
}

export function Pager({ page, pages, onChange }: Props) {
  if (pages <= 1) return null;
  const to = (name: string, target: number, key?: string) => (
    <button
      type="button"
      data-key={key}
      disabled={target === page || target < 0 || target >= pages}
      onClick={() => onChange(target)}
    >
      {name}
    </button>
  );
  return (
    <nav class="pager" aria-label="Pages">
      {to("First", 0)}
      {to("Previous", page - 1, "[")}
      <span>
        Page {page + 1} of {pages.toLocaleString("en")}
      </span>
      {to("Next", page + 1, "]")}
      {to("Last", pages - 1)}
    </nav>
  );
}

/** The items on the page that is nearest to `wanted`. */
export function pageOf<T>(items: T[], size: number, wanted: number) {
  const pages = Math.ceil(items.length / size);
  const page = Math.max(0, Math.min(wanted, pages - 1));
  return { page, pages, shown: items.slice(page * size, (page + 1) * size) };
}
