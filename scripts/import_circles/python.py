"""Reads Python packages into one tree of modules."""

import ast
from collections.abc import Iterable
from pathlib import Path

from .modules import Module, Names


def read_packages(folders: Iterable[Path]) -> Module:
    """The root stands for `sys.path`, so packages that import each other are seen to."""
    root = Module(Path())
    for folder in folders:
        if root.children.setdefault(folder.name, package := _read_package(folder, root)) != package:
            raise SystemExit(f"{folder}: another package has this name")
    return root


def _read_package(folder: Path, parent: Module) -> Module:
    package = _read_file(folder / "__init__.py", parent)
    for path in sorted(folder.iterdir()):
        if (path / "__init__.py").exists():
            package.children[path.name] = _read_package(path, package)
        elif path.suffix in (".py", ".pyi") and path.stem != "__init__":
            # A stub counts only where it stands for a native module.
            package.children.setdefault(path.stem, _read_file(path, package))
    return package


def _read_file(file: Path, parent: Module) -> Module:
    module, is_package = Module(file, parent), file.stem == "__init__"
    tree = ast.parse(file.read_bytes(), file)

    def bind(name: str, path: Names) -> None:
        module.imported.setdefault(name, []).append(path)
        # What a package imports and does not use is a re-export.
        if not is_package:
            module.used.add(path)

    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                names = alias.name.split(".")
                bind(alias.asname or names[0], ("crate", *(names if alias.asname else names[:1])))
        elif isinstance(node, ast.ImportFrom):
            start = ("self", *["super"] * (node.level - is_package)) if node.level else ("crate",)
            source = (*start, *(node.module.split(".") if node.module else []))
            for alias in node.names:
                if alias.name == "*":
                    module.globs.append(source)
                else:
                    bind(alias.asname or alias.name, (*source, alias.name))

    for statement in tree.body:
        module.defined.update(_names_defined(statement))
    for path in map(_dotted, ast.walk(tree)):
        if path and (path[0] in module.imported or module.globs):
            module.used.add(path)
    return module


def _names_defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        return [statement.name]
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]


def _dotted(node: ast.AST) -> Names:
    """The segments of an expression like `a.b.c`, or none."""
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return (*owner, node.attr)
    return (node.id,) if isinstance(node, ast.Name) else ()
