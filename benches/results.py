"""Figures beside their targets, as a table or as JSON."""

import json
from dataclasses import asdict, dataclass, field

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benches.report import rounded


@dataclass(frozen=True)
class Row:
    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    def target_met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least

    def verdict(self) -> str:
        if self.target_met() is None:
            return ""
        bound = f"least {self.at_least:,}" if self.at_most is None else f"most {self.at_most:,}"
        target = f"at {bound} {self.unit}".strip()
        return f"{target}: {'met' if self.target_met() else 'MISSED'}"


@dataclass(frozen=True)
class Experiment:
    title: str
    rows: list[Row]
    #: What the numbers do not say, by subject.
    notes: dict[str, str] = field(default_factory=dict)


def all_notes(notes: dict[str, str], experiments: list[Experiment]) -> dict[str, str]:
    return notes | {name: note for each in experiments for name, note in each.notes.items()}


def print_json(notes: dict[str, str], experiments: list[Experiment]) -> None:
    figures = {
        experiment.title: [
            asdict(row) | {"target_met": row.target_met()} for row in experiment.rows
        ]
        for experiment in experiments
    }
    print(json.dumps({**all_notes(notes, experiments), "figures": figures}, indent=2))


def print_table(notes: dict[str, str], experiments: list[Experiment]) -> None:
    measured = Column("Measured", justify="right")
    table = Table(Column("Experiment", width=36), "Figure", measured, "Target", box=box.SIMPLE_HEAD)
    for experiment in experiments:
        rows = experiment.rows
        table.add_row(
            experiment.title,
            "\n".join(row.name for row in rows),
            "\n".join(f"{rounded(row.value)} {row.unit}".strip() for row in rows),
            "\n".join(row.verdict() for row in rows),
            end_section=True,
        )
    console = Console(width=140, highlight=False, markup=False)
    console.print(table)
    for name, note in all_notes(notes, experiments).items():
        console.print(f"{name}: {note}")
