"""The results, as a table or as JSON."""

import json
from dataclasses import asdict, dataclass

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benches.figures.base import Figure, Target


@dataclass(frozen=True)
class Report:
    host: str
    arms: dict[str, str]
    figures: list[Figure]

    def print_json(self) -> None:
        figures = [
            asdict(figure)
            | {
                "dsec_lead": {arm: figure.lead_over(arm) for arm in figure.readings},
                "targets_met": [figure.meets(target) for target in figure.targets],
            }
            for figure in self.figures
        ]
        print(json.dumps({"host": self.host, "arms": self.arms, "figures": figures}, indent=2))

    def print_table(self) -> None:
        numbers = (Column(name, justify="right") for name in ("Measured", "Samples", "dsec's lead"))
        table = Table("Figure", "Arm", *numbers, "Target", box=box.SIMPLE_HEAD)
        for figure in self.figures:
            outcomes = map(": ".join, verdicts(figure))
            for row, (arm, reading) in enumerate(figure.readings.items()):
                lead = None if arm == "dsec" else figure.lead_over(arm)
                table.add_row(
                    "" if row else figure.title,
                    arm,
                    f"{rounded(reading.value)} {figure.unit}",
                    str(reading.samples),
                    "" if lead is None else f"{rounded(lead)}x",
                    next(outcomes, ""),
                )
            table.add_section()

        console = Console(width=140, highlight=False, markup=False)
        console.print(f"Measured in one run on {self.host}", table)
        console.print("A lead is how many times better dsec did. Below 1, it did worse.")
        for arm, description in self.arms.items():
            console.print(f"{arm}: {description}")


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def verdicts(figure: Figure) -> list[tuple[str, str]]:
    """Each target in words, and how this run did."""

    def describe(target: Target) -> str:
        if target.lead is None:
            return f"at most {target.at_most:g} {figure.unit}"
        if target.lead <= 1 and figure.higher_is_better:
            return f"at least {target.lead:g} of {target.over}"
        if target.lead < 1:
            return f"within {1 / target.lead:g}× of {target.over}"
        return f"a lead of {target.lead:g}× over {target.over}"

    outcomes = {True: "met", False: "missed", None: "not measured"}
    return [(describe(target), outcomes[figure.meets(target)]) for target in figure.targets]
