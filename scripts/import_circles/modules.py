"""A tree of modules in either language, and what a path in one of them leads to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# The segments of a path. `crate` stands for the tree's root, and `super` for the parent module.
Names = tuple[str, ...]


@dataclass(eq=False)
class Module:
    file: Path
    parent: Module | None = None
    children: dict[str, Module] = field(default_factory=dict)
    defined: set[str] = field(default_factory=set)
    imported: dict[str, list[Names]] = field(default_factory=dict)
    globs: list[Names] = field(default_factory=list)
    used: set[Names] = field(default_factory=set)

    def root(self) -> Module:
        return self.parent.root() if self.parent else self

    def walk(self) -> Iterator[Module]:
        yield self
        for child in self.children.values():
            yield from child.walk()


@dataclass(frozen=True)
class Item:
    """Anything but a module."""

    file: Path
    name: str


# The lookups under way, since globs and re-exports may lead back to where they started.
Lookups = frozenset[tuple[Module, str]]


def items_used(module: Module) -> Iterator[Item]:
    for path in sorted(module.used):
        yield from (found for found in resolve(module, path) if isinstance(found, Item))


def resolve(start: Module, path: Names, busy: Lookups = frozenset()) -> list[Module | Item]:
    """Gives a list, since in Rust a module and a function may share a name."""
    found: list[Module | Item] = [start]
    for position, name in enumerate(path):
        modules = [each for each in found if isinstance(each, Module)]
        if not modules:
            break  # What is left names a method or a variant.
        found = [each for module in modules for each in _look_up(module, name, busy)]
        if not found and position > 0:
            return [Item(modules[0].file, name)]  # A macro has defined it.
    return found


def _look_up(module: Module, name: str, busy: Lookups) -> list[Module | Item]:
    if name in ("crate", "self", "super"):
        return [{"crate": module.root(), "self": module, "super": module.parent or module}[name]]
    found: list[Module | Item] = []
    if name in module.children:
        found.append(module.children[name])
    if name in module.defined:
        found.append(Item(module.file, name))
    if (module, name) in busy:
        return found
    busy |= {(module, name)}
    for path in module.imported.get(name, []):
        found += resolve(module, path, busy)
    if not found and name not in module.imported:
        for path in module.globs:
            for source in resolve(module, path, busy):
                found += _look_up(source, name, busy) if isinstance(source, Module) else []
    return found
