"""Writes a whole run into docs/benchmarks.md, its plot, and the README's headline figures."""

from collections.abc import Iterable, Sequence

from benches import plot
from benches.figures.base import Figure
from benches.markdown import CHECKOUT, rewrite, table
from benches.report import Report, rounded, verdicts

PAGE = "docs/benchmarks.md"
PEERS = ["docker", "docker-bare", "runc", "bubblewrap"]


def value(figure: Figure, arm: str) -> str:
    unit = figure.unit if figure.unit.startswith("/") else f" {figure.unit}"
    return f"{rounded(figure.readings[arm].value)}{unit}" if arm in figure.readings else ""


def ratio(figure: Figure, arm: str) -> str:
    lead = figure.lead_over(arm)
    return "" if lead is None else f"{float(f'{lead:.2g}'):g}×"


def beside(figures: Iterable[Figure], others: Sequence[str]) -> str:
    def cell(figure: Figure, arm: str) -> str:
        lead = ratio(figure, arm)
        return value(figure, arm) + (f" ({lead})" if lead else "")

    rows = [
        (figure.title, value(figure, "dsec"), *(cell(figure, arm) for arm in others))
        for figure in figures
        if figure.readings.keys() & others
    ]
    return table(("", "dsec", *others), *rows)


def write(report: Report) -> None:
    def named(title: str) -> Figure:
        return next(figure for figure in report.figures if figure.title.startswith(title))

    humaneval = named("HumanEval")
    sandboxes = [figure for figure in report.figures if figure is not humaneval]
    headline = [named("Create plus"), named("`true` in a live"), named("An idle"), humaneval]
    targets = [(figure.title, *each) for figure in report.figures for each in verdicts(figure)]

    plot.draw(
        CHECKOUT / "docs/benchmarks.svg",
        headline,
        ["dsec", *PEERS, "gvisor", "floor", "unsandboxed"],
    )
    rewrite(
        PAGE,
        "sandboxes",
        f"Measured in one run on {report.host}.",
        "![Create, command, idle memory and function calls, beside the peers](benchmarks.svg)",
        beside(sandboxes, [*PEERS, "gvisor", "floor"]),
        beside(sandboxes, ["dsec-1-shard", "fresh-shell"]),
        table(("Figure", "Target", "This run"), *targets),
    )
    rewrite(PAGE, "network", beside(sandboxes, ["dsec-network"]))
    rewrite(PAGE, "functions", beside([humaneval], ["unsandboxed", "bubblewrap", *PEERS[:2]]))
    rewrite("README.md", "figures", beside(headline, PEERS[:2]))
