"""Every link in the Markdown files leads somewhere. None of this needs a node."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
INDEX = ROOT / "docs" / "README.md"
# It names the pages of an older checkout.
READS_THE_RELEASE = "tests/upgrade/test_examples.py"

FENCED = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
CODE = re.compile(r"`[^`]+`")
LINK = re.compile(r"\]\(([^)\s]+)\)")
HEADING = re.compile(r"^#+ +(.*)", re.MULTILINE)
# A page of ours, as a comment or a message names it: from the top of the checkout.
MENTION = re.compile(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?")


def tracked(*patterns: str) -> list[Path]:
    # The tests run as root, which need not own the checkout.
    command = ["git", "-c", f"safe.directory={ROOT}", "ls-files", "-z", "--", *patterns]
    names = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    paths = [ROOT / os.fsdecode(name) for name in names.split(b"\0")]
    return [path for path in paths if path.is_file()]


def links(page: Path) -> list[str]:
    prose = CODE.sub("", FENCED.sub("", page.read_text()))
    return [target for target in LINK.findall(prose) if "://" not in target]


def anchors(page: Path) -> set[str]:
    """As GitHub makes them. A repeated heading's numbered anchor is too brittle to count."""
    headings = HEADING.findall(FENCED.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(target: str, source: Path) -> bool:
    name, _, anchor = target.partition("#")
    path = source.parent / name if name else source
    return path.exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize(
    ("target", "is_good"),
    [
        ("b.md", True),
        ("b.md#a-vms-run_code", True),
        ("#top", True),
        ("c.md", False),
        ("b.md#top", False),
        ("b.md#a-comment", False),
    ],
)
def test_a_broken_link_is_noticed(tmp_path: Path, target: str, is_good: bool) -> None:
    page = tmp_path / "a.md"
    page.write_text(f"# Top\n[`x`]({target}) `f[0](x)` [y](https://example.com)\n")
    (tmp_path / "b.md").write_text("## A VM's `/run_code`\n```sh\n# A comment\n```\n")
    assert [resolves(link, page) for link in links(page)] == [is_good]


def test_every_link_resolves() -> None:
    found = [(page, target) for page in tracked("*.md") for target in links(page)]
    assert len(found) > 100
    assert [(str(page), target) for page, target in found if not resolves(target, page)] == []


def test_every_page_that_the_source_names_exists() -> None:
    found = [
        (path, target)
        for path in tracked(":!*.md", f":!{READS_THE_RELEASE}")
        for target in MENTION.findall(path.read_text(errors="replace"))
    ]
    assert len(found) > 5
    top = ROOT / "README.md"
    assert [(str(path), target) for path, target in found if not resolves(target, top)] == []


def test_the_index_lists_every_page() -> None:
    listed = {INDEX.parent / target for target in links(INDEX)}
    assert set(tracked("docs/*.md")) - listed == {INDEX}
