"""The languages of verl's list beyond test_languages.py's, with Debian's toolchains."""

import pytest
from harness.node import Node
from harness.timing import PATIENCE_S

from libdsec import DSecContainerRunArgs, DSecFnCallArgs, sync

pytestmark = pytest.mark.slow

# What the packages' own scripts would have done.
INSTALL = """
    set -e
    ln -s /usr/lib/jvm/default-java/bin/java /usr/lib/jvm/default-java/bin/javac /usr/bin
    ln -s /usr/share/scala-*/bin/scala /usr/share/scala-*/bin/scalac /usr/bin
    ln -s gcc /usr/bin/cc
    ln -s lua5.4 /usr/bin/lua
    ln -sf /usr/bin/php[0-9]* /usr/bin/php
    ln -s /usr/lib/*/blas/libblas.so.3 /usr/lib/*/lapack/liblapack.so.3 /usr/lib
    cp /usr/lib/R/etc/Renviron.ucf /etc/R/Renviron
"""

GO = 'package main\nimport "fmt"\nfunc main() { var n int; fmt.Scan(&n); fmt.Println(n * 2) }'
JAVA = """public class Main { public static void main(String[] é) {
    System.out.println(new java.util.Scanner(System.in).nextInt() * 2); } }"""
RUST = """fn main() { let mut n = String::new(); std::io::stdin().read_line(&mut n).unwrap();
    println!("{}", n.trim().parse::<i32>().unwrap() * 2); }"""

# Each prints 42, and all that can do so by doubling their input.
DOUBLERS = [
    ("go", GO),
    ("java", JAVA),
    ("lua", 'print(io.read("n") * 2)'),
    ("perl", "print <STDIN> * 2"),
    ("php", "echo fgets(STDIN) * 2;"),
    ("php", "\n <?php echo fgets(STDIN) * 2;"),
    ("R", 'cat(as.integer(readLines("stdin")) * 2)'),
    ("racket", "#lang racket\n(* (read) 2)"),
    ("ruby", "puts gets.to_i * 2"),
    ("rust", RUST),
    ("scala", "object Twice extends App { println(scala.io.StdIn.readInt() * 2) }"),
    ("verilog", 'module tb; initial $display("%0d", 21 * 2); endmodule'),
]

# Each checks that 21 * 2 is WANTED.
CHECKERS = {
    "go_test": """package a; import "testing"
        func TestA(t *testing.T) { if 21*2 != WANTED { t.Fail() } }""",
    "java": "class Main { public static void main(String[] a) { assert 21 * 2 == WANTED; } }",
    "pytest": "def test_a(): assert 21 * 2 == WANTED",
}


@pytest.fixture(scope="module")
def call(site):
    layer = site.rootfs.with_name("languages.tar")
    if not layer.exists():
        pytest.skip(f"{layer} is missing: use `make languages`")

    def call(language, code):
        args = DSecFnCallArgs(
            image, code, language=language, stdin="21\n", compile_timeout=PATIENCE_S
        )
        return client.run_fncall(args, PATIENCE_S)

    node = Node(site)
    try:
        node.start().cli("image", "import", layer, "languages", timeout=600)
        with sync.DSecClient(node.endpoint) as client:
            stacked = DSecContainerRunArgs("debian", toolkits=["languages"])
            with client.run_container(stacked) as sandbox:
                installed = sandbox.run_shell(INSTALL)
                assert installed.exit_code == 0, installed
                image = sandbox.pack_diff("debian-with-languages")
            yield call
    finally:
        node.destroy()


@pytest.mark.parametrize(("language", "code"), DOUBLERS, ids=[name for name, _ in DOUBLERS])
def test_a_right_program_passes_and_a_broken_one_fails(call, language, code):
    result = call(language, code)
    assert (result.exit_code, result.text.rstrip("\n")) == (0, "42"), result
    assert call(language, f"{code}\n)( !").exit_code != 0


@pytest.mark.parametrize("language", CHECKERS)
def test_a_failed_check_is_an_exit_code(call, language):
    right, wrong = (call(language, CHECKERS[language].replace("WANTED", n)) for n in ("42", "41"))
    assert right.exit_code == 0, right
    assert wrong.run.exit_code == 1, wrong
