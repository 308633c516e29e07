"""A Python that is forked from a preloaded one, against the real `python3 main.py` in a sandbox."""

from textwrap import dedent

import pytest
from harness.fncalls import call, output

PROGRAMS = {
    "main": """
        import __main__, os, sys
        print(sorted(globals()), __name__, __file__, __spec__, type(__loader__), __main__)
        print(sys.argv, sys.orig_argv, sys.path, sys.flags, sys.executable, os.getcwd())
        print(sorted(os.environ.items()), sys.modules["sitecustomize"])
        print(open("/proc/self/cmdline").read(), os.listdir("/proc/self/fd"))
    """,
    "stack": """
        import sys, traceback
        traceback.print_stack()
        def depth():
            try:
                return depth() + 1
            except RecursionError:
                return 0
        print(depth(), sys._getframe().f_back, sys.exc_info())
    """,
    "streams": """
        import sys
        for stream in sys.stdin, sys.stdout, sys.stderr:
            print(stream, stream.errors, stream.line_buffering, stream.isatty())
        sys.stdout.reconfigure(encoding="latin-1")
        print(input(), sys.stdin.readlines(), "é")
    """,
    "signals": """
        import gc, signal
        print([signal.getsignal(number) for number in range(1, 32)], signal.pthread_sigmask(0, []))
        print(gc.isenabled(), gc.get_threshold())
    """,
    "traceback": "def f():\n    raise KeyError('k')\nprint('before')\nf()",
    "assertion": "assert 1 == 2, 'no'",
    "syntax error": "print('never')\ndef f(:\n",
    "warning": "import warnings; warnings.warn('careful')",
    "exit code": "print('unflushed', end=''); raise SystemExit(7)",
    "exit message": "import sys; sys.exit('why')",
    "exit builtin": "exit(300)",
    "exit after clearing": "globals().clear(); __import__('sys').exit(4)",
    "exit in a hook": "import sys; sys.excepthook = lambda *_: sys.exit(9); 1 / 0",
    "interrupt": "import os, time; os.kill(os.getpid(), 2); time.sleep(30)",
    "abort": "import os; print('lost'); os.abort()",
    "caught and kept": "import code; code.InteractiveInterpreter().runsource('1 / 0')",
    "caught and stored": """
        import sys
        try:
            1 / 0
        except Exception:
            sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
    """,
    "tracer left on": """
        import sys
        sys.settrace(lambda frame, *_: print("traced", frame.f_code.co_name))
        sys.setprofile(lambda frame, event, _: event == "call" and print(frame.f_code.co_name))
    """,
    "weak reference": """
        import os, weakref
        target = {1}
        os.kept = weakref.ref(target, lambda _, write=os.write: write(1, b"gone"))
    """,
    "atexit": """
        import atexit
        atexit.register(print, "last")
        atexit.register(print, "first")
        raise ValueError
    """,
    "threads": """
        import threading, time
        threading.Thread(target=lambda: (time.sleep(0.1), print("late"))).start()
        threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
        print(threading.main_thread() is threading.current_thread())
    """,
    "finalizers": """
        from typing import List
        WORD = "gone"
        class Noisy:
            def __del__(self):
                print(WORD)
        kept: List[Noisy] = [Noisy()]
    """,
    "suspended generator": """
        def steps():
            try:
                yield
            finally:
                print("closed")
        kept = steps()
        next(kept)
    """,
    "file never closed": "def f(): pass\nout = open('out', 'w')\nout.write('kept')",
    "file frozen": "import gc\nout = open('out', 'w')\nout.write('x')\ngc.freeze()",
    "stdout replaced": "import sys\nprint('a')\nsys.stdout = open('out', 'w')\nprint('b')",
    "stdout closed": "import os\nprint('a')\nos.close(1)",
    "buffer of C": "import ctypes; ctypes.CDLL(None).printf(b'from C')",
    "multiprocessing": """
        import multiprocessing
        def square(x):
            return x * x
        if __name__ == "__main__":
            for method in "fork", "spawn":
                with multiprocessing.get_context(method).Pool(2) as pool:
                    print(pool.map(square, [2, 3]))
    """,
    "unittest": """
        import io, unittest
        class Case(unittest.TestCase):
            def test(self):
                self.fail()
        unittest.main(testRunner=unittest.TextTestRunner(io.StringIO()))
    """,
    "asyncio and subprocess": """
        import asyncio, subprocess, sys
        print(asyncio.run(asyncio.sleep(0, "woke")), flush=True)
        subprocess.run([sys.executable, "-c", "import sys; print(sys.path)"])
    """,
    "seeded": "import random; random.seed(1); print(random.random())",
    "coding": "\ufeff# -*- coding: utf-8 -*-\r\nprint('é')\r\n",
}


async def assert_same(client, create, code, files):
    stdin = "one\ntwo\r\nthree"
    forked = await call(client, code, stdin=stdin, files=files, fetch_files=["out"])
    sandbox = await create(workdir="/fncall")
    for path, data in (files | {"main.py": dedent(code)}).items():
        await sandbox.write_file(path, data)
    fresh = await sandbox.run(["python3", "main.py"], stdin=stdin)
    for field in "stderr", "stdout", "status", "exit_code":
        assert getattr(forked, field) == getattr(fresh, field), field
    assert forked.files.get("out", b"") == (await sandbox.run(["cat", "out"])).stdout


@pytest.mark.parametrize("name", PROGRAMS)
async def test_a_program_cannot_tell_that_it_was_forked(client, create, name):
    await assert_same(client, create, PROGRAMS[name], {})


@pytest.mark.parametrize("path", ["helper.py", "bisect.py", "string/__init__.py"])
async def test_a_file_of_the_call_wins_over_a_preloaded_module(client, create, path):
    code = f"import {path.split('.')[0].split('/')[0]} as module; print(module.MINE, input())"
    await assert_same(client, create, code, {path: "MINE = 'mine'"})


async def test_modules_are_preloaded(client):
    assert await output(client, "import sys; print('json' in sys.modules)") == "True"


async def test_every_call_has_its_own_random_numbers(client):
    code = "import random, uuid; print(random.random(), uuid.uuid4())"
    drawn = [(await output(client, code)).split() for _ in range(6)]
    assert [len(set(column)) for column in zip(*drawn, strict=True)] == [6, 6]


async def test_stdin_has_a_size(client):
    code = "import os; print(os.read(0, os.fstat(0).st_size))"
    assert await output(client, code, stdin="1 2") == "b'1 2'"


async def test_exiting_takes_no_memory(client):
    code = """
        import resource
        kept = [[] for _ in range(3_000_000)]
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
    """
    await output(client, code, memory_limit_mb=int(await output(client, code)) + 8)
