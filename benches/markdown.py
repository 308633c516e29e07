"""The parts of the docs that a benchmark writes."""

import re
from collections.abc import Sequence
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def table(*rows: Sequence[str]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def rewrite(page: str, name: str, *paragraphs: str) -> None:
    """Replaces what stands between the page's marks for `name`."""
    path, start, end = CHECKOUT / page, f"<!-- generated: {name} -->", "<!-- end -->"
    block = "\n\n".join([start, *paragraphs, end])
    pattern = re.compile(f"{re.escape(start)}.*?{re.escape(end)}", re.DOTALL)
    text, count = pattern.subn(lambda _: block, path.read_text())
    if count != 1:
        raise ValueError(f"{page} must have {start} once, followed by {end}")
    path.write_text(text)
