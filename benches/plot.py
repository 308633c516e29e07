"""One panel of bars for each figure, as an SVG."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure as Canvas

from benches.figures.base import Figure
from benches.report import rounded

COLORS = {"dsec": "#1f6feb", "floor": "#24292f"}
PEER_COLOR = "#afb8c1"


def draw(path: Path, figures: Sequence[Figure], arms: Sequence[str]) -> None:
    # Text stays text, and the same figures give the same file.
    mpl.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dsec", "font.size": 9})
    canvas = Canvas(figsize=(9, 4.6), layout="constrained")
    for place, figure in enumerate(figures, 1):
        values = {arm: figure.readings[arm].value for arm in arms if arm in figure.readings}
        names = sorted(values, key=values.__getitem__, reverse=not figure.higher_is_better)
        panel = canvas.add_subplot((len(figures) + 1) // 2, 2, place)
        colors = [COLORS.get(name, PEER_COLOR) for name in names]
        bars = panel.barh(names, [values[name] for name in names], color=colors)
        panel.bar_label(
            bars, [f"{rounded(values[name])} {figure.unit}" for name in names], padding=3
        )
        better = "more" if figure.higher_is_better else "less"
        panel.set_title(f"{figure.title.replace('`', '')} ({better} is better)", loc="left")
        panel.set_xticks([])
        panel.margins(x=0.2)
        panel.tick_params(length=0)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.savefig(path, metadata={"Date": None, "Creator": None})
