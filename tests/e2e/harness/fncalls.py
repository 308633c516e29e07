"""Function calls in tests."""

from textwrap import dedent

from libdsec import DSecFnCallArgs

from . import processes
from .inside import output_of
from .timing import PATIENCE_S


async def call(client, code, *, image="debian", timeout=PATIENCE_S, **keywords):
    return await client.run_fncall(DSecFnCallArgs(image, dedent(code), **keywords), timeout)


async def output(client, code, **keywords):
    """Of a program that must succeed."""
    return output_of(await call(client, code, **keywords))


def fork_servers(node):
    children = processes.children(node.engine)
    return [pid for pid in children if processes.read(pid, "comm") == "dsec-nursery\n"]


def _children(node, name):
    children = [child for server in fork_servers(node) for child in processes.children(server)]
    return [pid for pid in children if processes.read(pid, "comm") == f"{name}\n"]


def call_containers(node):
    return _children(node, "dsec-nursery")


def zygotes(node):
    return _children(node, "python3")
