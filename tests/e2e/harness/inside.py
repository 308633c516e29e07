"""Shorthands for looking inside a sandbox."""

import asyncio
import json
from contextlib import asynccontextmanager
from textwrap import dedent

from .timing import FOREVER, PATIENCE_S, eventually

# Counts the commands that run `sleep FOREVER`.
COUNT_SLEEPERS = ["pgrep", "--count", "--full", f"^sleep {FOREVER}$"]


def output_of(result):
    assert (result.status, result.exit_code) == ("exited", 0), result
    return result.text.strip()


async def sh(sandbox, script, **options):
    """The output of a script whose every command must succeed."""
    script = "set -e\n" + dedent(script)
    return output_of(await sandbox.run_shell(script, timeout=PATIENCE_S, **options))


async def succeeds(sandbox, script, **options):
    return (await sandbox.run_shell(script, timeout=PATIENCE_S, **options)).exit_code == 0


async def python(sandbox, code, **options):
    argv = ["python3", "-c", dedent(code)]
    return output_of(await sandbox.run(argv, timeout=PATIENCE_S, **options))


async def sleepers(sandbox):
    return int((await sandbox.run(COUNT_SLEEPERS)).text)


async def until_sleepers(sandbox, count):
    async def check():
        return await sleepers(sandbox) == count

    await eventually(check, f"the sandbox has {count} sleeping commands")


@asynccontextmanager
async def gated_count(sandbox):
    """Has a command running throughout the block, which must then end well, having run once."""
    script = "echo >>/count; until [ -e /go ]; do sleep 0.02; done; wc -l </count; rm /count /go"
    call = asyncio.create_task(sandbox.run_shell(script))
    try:
        await sh(sandbox, "until [ -e /count ]; do sleep 0.02; done")
        yield
        await sandbox.write_file("/go", b"")
        assert output_of(await call) == "1"
    finally:
        call.cancel()


async def refusals(sandbox):
    """For each step, the count of each kind and target."""
    steps = await sandbox.trajectory()
    return [{(each.kind, each.target): each.count for each in step.refusals} for step in steps]


async def errors_of(sandbox, calls, *, setup="", **options):
    """The name of the error of each Python statement, or "ok". `call` makes a system call."""
    program = f"""
import ctypes, errno, fcntl, json, os, socket
libc = ctypes.CDLL(None, use_errno=True)
def call(*arguments):
    if libc.syscall(*map(ctypes.c_long, arguments)) == -1:
        raise OSError(ctypes.get_errno(), "")
def attempt(statement):
    try:
        exec(statement, globals())
        return "ok"
    except OSError as error:
        return errno.errorcode[error.errno]
{dedent(setup)}
print(json.dumps({{statement: attempt(statement) for statement in {list(calls)!r}}}))
"""
    return json.loads(await python(sandbox, program, **options))
