"""The graph of files, and its circles that cross a folder."""

from collections import deque
from pathlib import Path

from .modules import Item, Module, items_used

# For each file, the files that it points at, each with one of the items that it uses there.
Graph = dict[Path, dict[Path, Item]]
# Each item is used by the file of the one before it, and the first by the file of the last.
Circle = list[Item]


def find_circles(root: Module) -> list[Circle]:
    """Gives the shortest circle for each set of folders, since one bad import makes many."""
    graph: Graph = {module.file: {} for module in root.walk()}
    for module in root.walk():
        for item in items_used(module):
            graph[module.file].setdefault(item.file, item)

    circles = [
        [item, *way_back]
        for file, uses in graph.items()
        for item in uses.values()
        if item.file.parent != file.parent and (way_back := _shortest_way(graph, item.file, file))
    ]
    shortest: dict[frozenset[Path], Circle] = {}
    for circle in sorted(circles, key=len):
        shortest.setdefault(frozenset(item.file.parent for item in circle), circle)
    return list(shortest.values())


def describe(circle: Circle) -> str:
    lines = (f"    uses {item.name} of {item.file}" for item in circle)
    return "\n".join([str(circle[-1].file), *lines])


def _shortest_way(graph: Graph, start: Path, end: Path) -> list[Item] | None:
    ways: dict[Path, list[Item]] = {start: []}
    queue = deque([start])
    while queue and end not in ways:
        file = queue.popleft()
        for item in graph[file].values():
            if item.file not in ways:
                ways[item.file] = [*ways[file], item]
                queue.append(item.file)
    return ways.get(end)
