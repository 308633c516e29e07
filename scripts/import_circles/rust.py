"""Reads a Rust crate into a tree of modules."""

from collections.abc import Iterator
from pathlib import Path

import tree_sitter_rust
from tree_sitter import Language, Node, Parser

from .modules import Module, Names

PARSER = Parser(Language(tree_sitter_rust.language()))
SEGMENTS = {"identifier", "type_identifier", "crate", "self", "super"}


def read_crate(root: Path) -> Module:
    return _read_file(Module(root), root.parent)


def _read_file(module: Module, folder: Path) -> Module:
    return _read_body(module, PARSER.parse(module.file.read_bytes()).root_node, folder)


def _read_body(module: Module, body: Node, folder: Path) -> Module:
    """`folder` has the files of the module's children."""
    tokens: list[Node] = []
    for item in body.named_children:
        name = item.child_by_field_name("name")
        if name and item.type == "mod_item":
            _read_child(module, _text(name), item.child_by_field_name("body"), folder)
            continue
        if name:
            module.defined.add(_text(name))
        tokens += _tokens(module, item)
    module.used.update(_paths(tokens))
    return module


def _read_child(parent: Module, name: str, body: Node | None, folder: Path) -> None:
    if body:
        parent.children[name] = _read_body(Module(parent.file, parent), body, folder / name)
        return
    for file in folder / f"{name}.rs", folder / name / "mod.rs":
        if file.exists():
            parent.children[name] = _read_file(Module(file, parent), folder / name)
            return
    raise SystemExit(f"{parent.file}: cannot find the file of the module {name}")


def _tokens(module: Module, item: Node) -> Iterator[Node]:
    """Gives the item's tokens, but for those of `use` declarations, which it records."""
    stack = [item]
    while stack:
        node = stack.pop()
        if node.type == "use_declaration":
            is_reexport = node.children[0].type == "visibility_modifier"
            for path, name in _imports(_field(node, "argument"), ()):
                if name == "*":
                    module.globs.append(path)
                else:
                    module.imported.setdefault(name, []).append(path)
                if not is_reexport:
                    module.used.add(path)
        elif node.child_count == 0:
            yield node
        elif node.type != "visibility_modifier":
            stack += reversed(node.children)


def _imports(tree: Node, prefix: Names) -> Iterator[tuple[Names, str]]:
    """Gives each path in a `use` tree, with the name that it is bound to."""
    if tree.type == "use_list":
        for branch in tree.named_children:
            yield from () if branch.is_extra else _imports(branch, prefix)
    elif tree.type == "scoped_use_list":
        yield from _imports(_field(tree, "list"), prefix + _split(_field(tree, "path")))
    elif tree.type == "use_as_clause":
        yield prefix + _split(_field(tree, "path")), _text(_field(tree, "alias"))
    else:
        path = prefix + _split(tree)
        if path[-1] == "*":
            yield path[:-1], "*"
        else:
            yield path, path[-2] if path[-1] == "self" else path[-1]


def _paths(tokens: list[Node]) -> Iterator[Names]:
    """Works on tokens, since a macro's arguments are not parsed any further."""
    path: list[str] = []
    previous = ""
    for token in tokens:
        if token.type in SEGMENTS and previous == "::" and path:
            path.append(_text(token))
        elif token.type != "::":
            if path:
                yield tuple(path)
            path = [_text(token)] if token.type in SEGMENTS and previous not in (".", "::") else []
        previous = token.type
    if path:
        yield tuple(path)


def _field(node: Node, name: str) -> Node:
    child = node.child_by_field_name(name)
    assert child, f"a {node.type} has a {name}"
    return child


def _split(path: Node) -> Names:
    return tuple(segment.strip() for segment in _text(path).split("::"))


def _text(node: Node) -> str:
    return (node.text or b"").decode()
