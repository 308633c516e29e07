"""Programs from the release's examples and docs run with the new SDK, on an upgraded node."""

import re

import pytest
from harness.node import run

# What each prints, as a regular expression. `run` has the one that needs Ray.
EXAMPLES = {
    "hello.py": "hello world\n",
    "rollout.py": r".*Scored 12 of 12 episodes\. Total reward: 4\..*",
    "reward.py": "right: 1.00\ntwo terms only: 0.67\nendless: 0.00\n",
    "clean_room.py": "fixes the bug: 1.0\ndoes nothing: 0.0\nwrites its own tests: 0.0\n"
    r"replaces Python: 0.0\nlooks for the answer: 0.5 \(refused lookup solutions.example\)\n",
    "detached/trainer.py job": r".*Reward: 1\.0\n",
}

# The same for each block of Python in a page, in order.
SNIPPETS = {
    "README.md": ["exited 0 hello world\n\n"],
    "docs/python.md": [
        "exited 0 42\n\n",
        "",
        r"(stdout b'[^']*'\n)+",
        "hello from /etc\n\n",
        r"200 application/json \{'answer': 42\}\n",
        r"1 .*make.* Result\(.*exit_code=0.*",
        "(0\n){8}",
        "exited 0 42\n\n",
        "3 3 b?.*version 2.*",
        r"\d+\.\d+.*\n\n",
    ],
}

# Runs a snippet amid what the docs take as given: imports, a client, and a sandbox with a service.
SURROUNDINGS = '''
import ast, asyncio, inspect, sys
from libdsec import *

SERVICE = """
from http.server import BaseHTTPRequestHandler, HTTPServer
class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)
HTTPServer(("127.0.0.1", 8000), Echo).serve_forever()
"""
PREPARE = """
ln -s /bin/true /usr/local/bin/make
python3 /service.py &>/dev/null &
until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep 0.02; done
"""

async def main():
    args = DSecContainerRunArgs("debian")
    async with DSecClient() as client, await client.run_container(args) as sandbox:
        await sandbox.write_file("/service.py", SERVICE)
        await sandbox.run_shell(PREPARE)
        code = compile(sys.stdin.read(), "snippet", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        outcome = eval(code, globals() | locals())
        if inspect.isawaitable(outcome):
            await outcome

asyncio.run(main())
'''
DOCKERFILE = 'FROM debian\nARG VERSION\nRUN echo "version $VERSION"; exit 3\n'


@pytest.fixture(scope="module")
def node(old_node, new):
    node = old_node()
    node.upgrade(new.program)
    return node


def snippets(old, page):
    return re.findall(r"^```python\n(.*?)^```", (old.checkout / page).read_text(), re.M | re.S)


def test_none_is_left_out(old):
    programs = {path.name for path in (old.checkout / "examples").glob("*.py")}
    assert programs - set(EXAMPLES) == {"ray_rollout.py"}
    for page, outputs in SNIPPETS.items():
        assert len(snippets(old, page)) == len(outputs)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example(node, old, new, example):
    program, *arguments = example.split()
    argv = [new.python, "-B", old.checkout / "examples" / program, *arguments]
    printed = run(argv, env={"DSEC_ENDPOINT": node.endpoint}).stdout
    assert re.fullmatch(EXAMPLES[example], printed, re.S), printed


@pytest.mark.parametrize(
    ("page", "index"), [(page, index) for page in SNIPPETS for index in range(len(SNIPPETS[page]))]
)
def test_a_snippet(node, old, new, page, index, tmp_path):
    (tmp_path / "task").mkdir()
    (tmp_path / "task/Dockerfile").write_text(DOCKERFILE)
    snippet, env = snippets(old, page)[index], {"DSEC_ENDPOINT": node.endpoint}
    printed = run([new.python, "-c", SURROUNDINGS], input=snippet, env=env, cwd=tmp_path).stdout
    assert re.fullmatch(SNIPPETS[page][index], printed, re.S), (snippet, printed)
