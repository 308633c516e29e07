"""Function calls in bash, C, C++ and Node.js, and the limits of their two steps."""

import signal
from textwrap import dedent

import pytest
from harness.inside import output_of
from harness.node import Node
from harness.timing import PATIENCE_S, scaled

from libdsec import DSecContainerRunArgs, DSecFnCallArgs, Result, sync

COMPILED = ["c", "cpp"]

# Each adds the number on stdin to the one in data/term, reports the sum, and exits with 3.
ADDERS = {
    "bash": """
        read -r first
        sum=$((first + $(<data/term)))
        echo "$sum"; echo "added" >&2; printf %s "$sum" >sum
        exit 3
    """,
    "c": """
        #include <math.h>
        #include <stdio.h>
        int main(void) {
            double first, second;
            scanf("%lf", &first);
            fscanf(fopen("data/term", "r"), "%lf", &second);
            int sum = lround(sqrt(first * first) + second);
            printf("%d\\n", sum);
            fputs("added\\n", stderr);
            fprintf(fopen("sum", "w"), "%d", sum);
            return 3;
        }
    """,
    "cpp": """
        #include <fstream>
        #include <iostream>
        int main() {
            int first, second;
            std::cin >> first;
            std::ifstream("data/term") >> second;
            std::cout << first + second << '\\n';
            std::cerr << "added\\n";
            std::ofstream("sum") << first + second;
            return 3;
        }
    """,
    "nodejs": """
        const fs = require("fs");
        const sum = Number(fs.readFileSync(0)) + Number(fs.readFileSync("data/term"));
        console.log(sum);
        console.error("added");
        fs.writeFileSync("sum", String(sum));
        process.exitCode = 3;
    """,
}

LOOPS = {
    "bash": "while :; do :; done",
    "c": "int main(void) { for (volatile int i = 0;; i = 0); }",
    "cpp": "int main() { for (volatile int i = 0;; i = 0); }",
    "nodejs": "for (;;);",
}

EMPTY = "int main(void) { return 0; }"

# Touches 200 MiB.
HOG = """
    #include <stdlib.h>
    int main(void) {
        volatile char *memory = malloc(200 << 20);
        for (int i = 0; i < 200 << 20; i += 4096) memory[i] = 1;
        return 0;
    }
"""

# The assembler holds all 64 MiB, twice, and the linker leaves the section out.
COMPILER_HOG = r"""
    __asm__(".pushsection .unused, \"e\"; .rept 8192; .ascii \"TEXT\"; .endr; .popsection");
    int main(void) { return 0; }
""".replace("TEXT", "x" * 8192)

# Doubles forty times, so the preprocessor never finishes.
ENDLESS_COMPILE = """
    #if __INCLUDE_LEVEL__ < 40
    #include __FILE__
    #include __FILE__
    #endif
"""


@pytest.fixture(scope="module")
def call(site):
    """Runs code on a node of its own, whose pools then disturb no other test's count."""
    layer = site.rootfs.with_name("compilers.tar")
    assert layer.exists(), f"{layer} is missing: use `make test`"

    def call(language, code, timeout=PATIENCE_S, **keywords):
        keywords.setdefault("compile_timeout", PATIENCE_S)
        args = DSecFnCallArgs(image, dedent(code), language=language, **keywords)
        return client.run_fncall(args, timeout)

    node = Node(site)
    try:
        node.start().cli("image", "import", layer, "compilers")
        with sync.DSecClient(node.endpoint) as client:
            stacked = DSecContainerRunArgs("debian", toolkits=["compilers"])
            with client.run_container(stacked) as sandbox:
                image = sandbox.pack_diff("debian-with-compilers")
            yield call
    finally:
        node.destroy()


@pytest.mark.parametrize("language", ADDERS)
def test_stdin_and_files_go_in_and_output_and_files_come_out(call, language):
    files, wanted = {"data/term": b"2"}, ["sum", "absent"]
    result = call(language, ADDERS[language], stdin="40\n", files=files, fetch_files=wanted)
    assert (result.status, result.exit_code) == ("exited", 3), result
    assert (result.stdout, result.stderr, result.files) == (b"42\n", b"added\n", {"sum": b"42"})
    assert isinstance(result, Result)
    assert (result.run.stdout, result.run.duration) == (result.stdout, result.duration)
    if language in COMPILED:
        assert (result.compile.status, result.compile.exit_code) == ("exited", 0)
    else:
        assert result.compile is None


@pytest.mark.parametrize("language", COMPILED)
def test_a_compile_error_is_the_result_and_nothing_runs(call, language):
    result = call(language, "int main(void) { return undeclared; }")
    assert (result.status, result.exit_code, result.run) == ("exited", 1, None)
    assert b"undeclared" in result.stderr
    assert result.compile.stderr == result.stderr


@pytest.mark.parametrize("language", ["bash", "nodejs"])
def test_a_syntax_error_in_a_script_belongs_to_the_run(call, language):
    result = call(language, "if (")
    assert (result.compile, result.run.status) == (None, "exited")
    assert result.exit_code != 0
    assert b"syntax" in result.stderr.lower()


def test_each_step_has_its_own_output(call):
    result = call("c", f'#warning "from the compiler"\n{EMPTY}')
    assert b"from the compiler" in result.compile.stderr
    assert (result.exit_code, result.stderr) == (0, b"")


def test_the_compiler_sees_the_files_and_leaves_stdin_to_the_program(call):
    code = """
        #include <stdio.h>
        #include "/dev/stdin"
        #include "lib/term.h"
        int main(void) { printf("%d", getchar() + TERM); }
    """
    assert output_of(call("c", code, stdin="@", files={"lib/term.h": "#define TERM 1\n"})) == "65"


def test_a_crash_is_a_signal(call):
    result = call("c", "int main(void) { return *(volatile int *)0; }")
    assert (result.status, result.exit_code) == ("signaled", 128 + signal.SIGSEGV)


@pytest.mark.parametrize("language", LOOPS)
def test_an_endless_run_times_out(call, language):
    result = call(language, LOOPS[language], timeout=0.2)
    assert result.status == result.run.status == "timed_out"
    assert result.compile is None or result.compile.exit_code == 0


def test_an_endless_compile_times_out_by_its_own_limit(call):
    result = call("c", ENDLESS_COMPILE, timeout=0.01, compile_timeout=0.5)
    assert (result.status, result.compile.status, result.run) == ("timed_out", "timed_out", None)
    assert result.duration >= 0.5


def test_the_compile_timeout_does_not_limit_the_run(call):
    limit_s = scaled(2)
    code = f"#include <unistd.h>\nint main(void) {{ return usleep({(limit_s + 0.1) * 1e6:.0f}); }}"
    result = call("c", code, compile_timeout=limit_s)
    assert output_of(result) == ""
    assert result.duration > limit_s


@pytest.mark.parametrize(
    ("code", "compile_mb", "run_mb", "statuses"),
    [
        (HOG, 1024, 64, ("exited", "out_of_memory")),
        (HOG, 100, 1024, ("exited", "exited")),
        (COMPILER_HOG, 48, 1024, ("out_of_memory", None)),
        (COMPILER_HOG, 1024, 48, ("exited", "exited")),
    ],
    ids=["run-over", "run-within", "compile-over", "compile-within"],
)
def test_each_step_has_its_own_memory_limit(call, code, compile_mb, run_mb, statuses):
    result = call("c", code, compile_memory_limit_mb=compile_mb, memory_limit_mb=run_mb)
    assert (result.compile.status, result.run and result.run.status) == statuses, result
    assert (result.exit_code == 0) == (result.status == "exited")
    assert output_of(call("c", EMPTY)) == ""
