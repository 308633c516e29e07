"""How far a crowd can grow, and what gives out first."""

from time import perf_counter

from benches.density import headroom
from benches.density.crowd import Crowd
from benches.results import Experiment, Row


async def approach(crowd: Crowd) -> Experiment:
    before, began = len(crowd.members), perf_counter()
    obstacle = await crowd.grow(crowd.rig.goal)
    live = len(crowd.members)
    rows = [
        Row("live", live, ""),
        Row("made and used, each second", (live - before) / (perf_counter() - began), ""),
        Row("answer a command", await crowd.roll_call(), "", at_least=live),
    ]
    if not obstacle:
        rows += (await crowd.latency()).rows()

    ceilings = {}
    for name, supply in headroom.supplies(crowd.rig, crowd.node).items():
        each = (crowd.supplies_when_empty[name].left - supply.left) / live
        rows.append(Row(f"each takes of {name}", each, supply.unit))
        if each > 0:
            ceilings[name] = live + supply.left / each
    outlook = "; ".join(
        f"{name} at {ceilings[name]:,.0f}" for name in sorted(ceilings, key=ceilings.__getitem__)
    )
    notes = {
        "gave out first": obstacle or f"nothing, up to {live:,}",
        "would run out, by extrapolation": outlook,
    }
    return Experiment(f"On toward {crowd.rig.goal:,}", rows, notes)
