"""The queue, the pools and the language table, on nodes with settings of their own."""

import asyncio
import json
import os
import signal
from textwrap import dedent

import pytest
from harness import processes
from harness.census import assert_returns_to, settled_census
from harness.fncalls import call, call_containers, fork_servers, output, zygotes
from harness.node import binary, run
from harness.processes import read
from harness.stores import noise
from harness.timing import FOREVER, PATIENCE_S, eventually, scaled

from libdsec import BadImage, DSecFnCallArgs, Overloaded, Unavailable, Unsupported

NAP = "import time; time.sleep({})"


def settings(**keys):
    """Keys of the `fncall` table, with `__` for a dot."""
    return {f"fncall.{name.replace('__', '.')}": value for name, value in keys.items()}


async def occupy(node, client):
    """Gives a call that runs until it is cancelled, once it does."""
    task = asyncio.create_task(call(client, f"exec sleep {FOREVER}", language="bash"))
    await eventually(lambda: sleepers(node), "the call runs")
    return task


def queued(node):
    return json.loads(node.cli("top", "--json").stdout)["node"]["fncalls_queued"]


def sleepers(node):
    return [pid for pid in node.enclosure.pids() if read(pid, "comm") == "sleep\n"]


async def test_waiting_is_not_charged_to_a_call(new_node):
    async with new_node(**settings(max_running=1)).start().client() as client:
        calls = [call(client, NAP.format(scaled(0.3)), timeout=scaled(1.5)) for _ in range(8)]
        assert {result.status for result in await asyncio.gather(*calls)} == {"exited"}


async def test_a_node_full_of_sandboxes_still_runs_calls(new_node, launch):
    async with new_node(max_sandboxes=2).start().client() as client:
        await launch(client), await launch(client)
        assert await output(client, "print(1)") == "1"


async def test_the_queue_has_a_timeout_and_a_length(new_node):
    node = new_node(**settings(max_running=1, max_queued=1)).start()
    async with node.client() as client:
        running = await occupy(node, client)
        with pytest.raises(Overloaded, match="queue_timeout"):
            await call(client, "", queue_timeout=0.2)
        # The shard that has the queue may hear of that after the client does.
        await eventually(lambda: queued(node) == 0, "the call has left the queue")

        pair = [asyncio.create_task(output(client, "print(1)")) for _ in range(2)]
        [refused], [waiting] = await asyncio.wait(pair, return_when=asyncio.FIRST_COMPLETED)
        with pytest.raises(Overloaded, match="limit of 1 function calls"):
            await refused
        running.cancel()
        assert await waiting == "1"
        await eventually(lambda: not sleepers(node), "the cancelled call has ended")


@pytest.mark.slow
async def test_the_queue_has_a_size_in_bytes(new_node):
    node = new_node(**settings(max_running=1)).start()
    async with node.client() as client:
        running = await occupy(node, client)
        args = DSecFnCallArgs("debian", "#" * 8_000_000)
        calls = [asyncio.create_task(client.run_fncall(args)) for _ in range(135)]
        [refused], _ = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        with pytest.raises(Overloaded, match="1073741824 bytes"):
            await refused
        for task in *calls, running:
            task.cancel()
        await asyncio.wait([*calls, running])
        await output(client, "")
        assert (await client.run_fncall(args)).exit_code == 0


@pytest.mark.lab
async def test_a_pool_grows_and_shrinks_and_leaves_nothing(new_node):
    node = new_node(**settings(max_running=12, idle_timeout=scaled(1))).start()
    async with node.client() as client:
        # On both shards, since each launcher keeps the template that its first pool needed.
        await asyncio.gather(*(output(client, NAP.format(scaled(0.5))) for _ in range(12)))
        await eventually(lambda: not fork_servers(node), "the first pools have ended")
        baseline = await settled_census(node)

        await asyncio.gather(*(output(client, NAP.format(scaled(0.5))) for _ in range(12)))
        # Twelve turns take two shards, with an interpreter each.
        assert len(zygotes(node)) == 2
        await eventually(lambda: len(call_containers(node)) >= 12, "the containers are made again")
        assert (await call(client, "b'a' * (1 << 30)", memory_limit_mb=32)).exit_code == 137
        assert await client.list() == []

        async def is_small():
            await output(client, "")
            return len(call_containers(node)) <= 3

        await eventually(is_small, "the pool fits one caller")
        await assert_returns_to(baseline, node)
        assert await output(client, "print(1)") == "1"


@pytest.mark.parametrize("victims", [fork_servers, zygotes, call_containers])
async def test_a_failure_of_the_node_is_no_result(new_node, victims):
    node = new_node().start()
    async with node.client() as client:
        code = f"import os; os.execvp('sleep', ['sleep', '{FOREVER}'])"
        task = asyncio.create_task(call(client, code))
        await eventually(lambda: sleepers(node), "the call runs")
        for pid in victims(node):
            os.kill(pid, signal.SIGKILL)
        with pytest.raises(Unavailable):
            await asyncio.wait_for(task, PATIENCE_S)
        await eventually(lambda: not sleepers(node), "the call has ended")
        await asyncio.sleep(scaled(0.3))
        assert await output(client, "print(1)") == "1"


async def test_a_late_report_is_no_timeout(new_node):
    node = new_node().start()
    async with node.client() as client:
        code = f"import os; os.execvp('sleep', ['sleep', '{FOREVER}'])"
        task = asyncio.create_task(call(client, code, timeout=scaled(2)))
        await eventually(lambda: sleepers(node), "the call runs")
        [zygote], [sleeper] = zygotes(node), sleepers(node)
        processes.suspend(zygote)
        os.kill(sleeper, signal.SIGTERM)
        await asyncio.sleep(scaled(2.5))
        os.kill(zygote, signal.SIGCONT)
        result = await task
        assert (result.status, result.exit_code) == ("signaled", 128 + signal.SIGTERM)


async def test_shared_memory_that_is_left_is_not_charged_to_the_next_call(new_node):
    code = """
        import ctypes
        libc, size = ctypes.CDLL(None), 100 << 20
        libc.shmat.restype = ctypes.c_void_p
        ctypes.memset(libc.shmat(libc.shmget(0, size, 0o600), None, 0), 1, size)
    """
    async with new_node(**settings(max_running=1)).start().client() as client:
        for _ in range(4):
            await output(client, code)
            for _ in range(3):
                assert await output(client, "print(1)", memory_limit_mb=32) == "1"


async def test_a_tool_that_cannot_be_executed_is_no_result(own_store, new_own_node):
    own_store.add("app", {"usr/bin/node": b""})
    async with new_own_node().start().client() as client:
        with pytest.raises(Unsupported, match="cannot execute node"):
            await call(client, "", image="app", language="node")


async def test_damage_in_the_store_is_no_result(own_store, new_own_node):
    own_store.add("data", {"data": noise(1, 8 << 20)})
    with own_store.blob("data").open("r+b") as blob:
        blob.seek(4 << 20)
        blob.write(bytes(64))
    async with new_own_node().start().client() as client:
        with pytest.raises(BadImage):
            await call(client, "open('/data', 'rb').read()", image="data")


async def test_an_image_that_is_replaced_is_used_at_once(own_store, new_own_node):
    async with new_own_node().start().client() as client:
        for version in "one", "two":
            own_store.add("app", {"version": version.encode()})
            assert await output(client, "print(open('/version').read())", image="app") == version


async def test_the_user_and_variables_of_the_image(site, own_store, new_own_node):
    options = ["--user", "1234", "--env", "PYTHONPATH=/opt/lib", "--env", "A=x y"]
    run([binary(), "image", "import", "--store", own_store.path, *options, site.rootfs, "app"])
    code = """
        import os, sys
        open("given", "a").close(), open("new", "w").close()
        status = [line.split() for line in open("/proc/self/status")]
        rights = {line[1] for line in status if line[0] in ("CapPrm:", "CapAmb:")}
        print(os.getuid(), os.environ["A"], os.environ["PYTHONPATH"], sys.path[1], rights)
        print("json" in sys.modules)
    """
    async with new_own_node().start().client() as client:
        said = await output(client, code, image="app", files={"given": ""})
        assert said == f"1234 x y /opt/lib /opt/lib {{'{0:016}'}}\nTrue"


async def test_an_operator_extends_the_table(new_node):
    node = new_node(
        **settings(
            languages__python__preload=["decimal", "not_in_this_image"],
            languages__perl__file="main.pl",
            languages__perl__compile=["perl", "-c", "main.pl"],
            languages__perl__run=["perl", "main.pl"],
            languages__go__file="a.sh",
            languages__go__run=["sh", "a.sh"],
            languages__go__aliases=["rust"],
            languages__isolated__file="main.py",
            languages__isolated__run=["python3", "-I", "main.py"],
            languages__isolated__preload=["json"],
        )
    ).start()
    async with node.client() as client:
        loaded = "import sys; print('decimal' in sys.modules, 'json' in sys.modules)"
        assert await output(client, loaded, language="Python3") == "True False"

        good = await call(client, "print scalar <STDIN>;", language="perl", stdin="hi")
        assert (good.compile.stderr, good.run.stdout) == (b"main.pl syntax OK\n", b"hi")
        bad = await call(client, "if", language="perl")
        assert (bad.run, bad.exit_code) == (None, 255)

        # Nothing is left of the built-in ones of these names.
        for language in "go", "rust":
            assert await output(client, "echo own", language=language) == "own"

        # This Python ignores the hook, so each call starts its own.
        assert await output(client, loaded, language="isolated") == "False False"
        await eventually(lambda: "cannot be preloaded" in node.log(), "the node has warned")


async def test_preloaded_modules_are_seeded_again(own_store, new_own_node):
    package = "usr/lib/python3/dist-packages/numpy"
    source = b"import os\ndef seed():\n    global state\n    state = os.urandom(8)\nseed()\n"
    own_store.add("app", {f"{package}/__init__.py": b"", f"{package}/random.py": source})
    node = new_own_node(**settings(languages__python__preload=["numpy.random"])).start()
    async with node.client() as client:
        code = "import sys; print(sys.modules['numpy.random'].state)"
        assert len({await output(client, code, image="app") for _ in range(4)}) == 4


UNFORKABLE = {
    "memory": """
        import mmap
        memory = mmap.mmap(-1, 4096)
        def count():
            memory[0] += 1
            return memory[0]
    """,
    "open file": """
        import os
        file = os.open("/etc/passwd", os.O_RDONLY)
        def count():
            return os.lseek(file, 1, os.SEEK_CUR)
    """,
    "thread": """
        import threading
        worker = threading.Thread(target=threading.Event().wait, daemon=True)
        worker.start()
        def count():
            return int(worker.is_alive())
    """,
}


@pytest.mark.parametrize("name", UNFORKABLE)
async def test_a_module_that_cannot_be_copied_is_not_preloaded(own_store, new_own_node, name):
    source = dedent(UNFORKABLE[name]).encode()
    own_store.add("app", {"usr/lib/python3/dist-packages/sharing.py": source})
    node = new_own_node(**settings(languages__python__preload=["sharing"])).start()
    async with node.client() as client:
        code = "import sharing; print(sharing.count())"
        assert [await output(client, code, image="app") for _ in range(3)] == ["1"] * 3
    await eventually(lambda: name in node.log(), "the node has said why")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"languages__cobol__file": "a.cob"}, "fncall.languages.cobol: it needs `file` and `run`"),
        ({"languages__c__file": "../main.c"}, "leaves the work folder"),
        ({"languages__c__preload": ["json"]}, "both `compile` and `preload`"),
        ({"languages__python__preload": ["a b"]}, "not a module's name"),
        ({"languages__python__command": ["x"]}, "unknown field `command`"),
        ({"max_running": 0}, "fncall.max_running must be from 1"),
        ({"defaults__memory_limit_mb": 0}, "memory_limit_mb must be from 16"),
    ],
)
def test_bad_settings_are_refused(new_node, keys, cause):
    assert cause in new_node(**settings(**keys)).refusal()
