"""Planted circles are found, and what only looks like one is not."""

from pathlib import Path

import pytest

from .circles import describe, find_circles
from .python import read_packages
from .rust import read_crate

CRATE = {
    "lib.rs": "mod low; mod top; pub use top::{Top as Renamed, make};",
    "top.rs": "use crate::low::Low; pub struct Top(Low); pub fn make() {}",
    "low/mod.rs": "mod inner; pub use self::inner::Low;",
}
PACKAGE = {
    "pkg/__init__.py": "from .top import Top as Renamed",
    "pkg/top.py": "from .low import Low\nclass Top(Low): ...",
    "pkg/low/__init__.py": "from .inner import Low",
}


@pytest.fixture
def circles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        tree = read_crate(Path("lib.rs")) if "lib.rs" in files else read_packages([Path("pkg")])
        return find_circles(tree)

    return check


def files_of(circles):
    return [{str(item.file) for item in circle} for circle in circles]


@pytest.mark.parametrize(
    "use",
    [
        "use crate::top::Top;",
        "use super::super::{top::{self as t}}; fn f() { t::make() }",
        "use crate::Renamed;",
        "use crate::top::*; fn f(_: Top) {}",
        "fn f() { use crate::make; }",
        "fn f() -> Vec<crate::top::Top> {}",
        'fn f() { println!("{:?}", crate::Renamed::new()) }',
        "mod nested { use super::super::super::top::Top; }",
        "use crate::top::MadeByAMacro;",
    ],
)
def test_a_circle_in_rust_is_found_however_it_is_written(circles, use):
    found = circles(CRATE | {"low/inner.rs": f"pub struct Low; {use}"})
    assert files_of(found) == [{"top.rs", "low/inner.rs"}]


@pytest.mark.parametrize(
    "text",
    [
        "/// See [`crate::top::Top`].\nfn f() {}",
        'const NAME: &str = "crate::top::Top";',
        "pub(in crate::low) fn f(top: u8) -> u8 { top }",
        "use other::top::Top;",
        "use crate::*; fn f(x: Low) { assert!(x.make()) }",
    ],
)
def test_a_mention_in_rust_is_no_use(circles, text):
    assert circles(CRATE | {"low/inner.rs": f"pub struct Low;\n{text}"}) == []


def test_a_circle_within_one_folder_is_allowed(circles):
    files = {"lib.rs": "mod a; mod b;", "a.rs": "struct A(crate::b::B);"}
    assert circles(files | {"b.rs": "struct B(crate::a::A);"}) == []


def test_a_circle_is_printed_with_what_each_file_uses(circles):
    files = {"lib.rs": "mod a; struct Root(a::A);", "a/mod.rs": "mod b; struct A(b::B);"}
    [circle] = circles(files | {"a/b.rs": "struct B(crate::Root);"})
    assert describe(circle).splitlines() == [
        "lib.rs",
        "    uses A of a/mod.rs",
        "    uses B of a/b.rs",
        "    uses Root of lib.rs",
    ]


@pytest.mark.parametrize(
    "use",
    [
        "from ..top import Top",
        "from pkg import Renamed",
        "from .. import top\nx = top.Top",
        "import pkg.top\nx = pkg.top.Top",
        "from ..top import *\nx = Top",
        "def f():\n    from ..top import Top",
    ],
)
def test_a_circle_in_python_is_found_however_it_is_written(circles, use):
    found = circles(PACKAGE | {"pkg/low/inner.py": f"class Low: ...\n{use}"})
    assert files_of(found) == [{"pkg/top.py", "pkg/low/inner.py"}]


def test_a_reexport_in_python_is_no_use(circles):
    files = {"pkg/__init__.py": "from .top import Top\nVERSION = 1"}
    inner = "import os\nfrom .. import VERSION\nclass Low: ..."
    assert circles(PACKAGE | files | {"pkg/low/inner.py": inner}) == []
