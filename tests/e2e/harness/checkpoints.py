"""Workloads whose state is in their processes, and ways to look at a checkpoint on its node."""

from .inside import sh, succeeds
from .timing import eventually

# Its count is in its memory alone.
COUNTER = """
import http.server, itertools
numbers = itertools.count(1)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"%d" % next(numbers))
http.server.ThreadingHTTPServer(("", 8000), Handler).serve_forever()
"""


async def start_counter(sandbox):
    await sandbox.write_file("/counter.py", COUNTER.encode())
    await sh(sandbox, "python3 /counter.py >/dev/null 2>&1 &")
    await eventually(lambda: succeeds(sandbox, "grep -q :1F40 /proc/net/tcp"), "it listens")


async def count(sandbox):
    return int((await sandbox.http(8000, "GET", "/")).body)


async def background(sandbox, code, name="program"):
    """Runs Python that then sleeps, and returns once it has got there."""
    end = f"\nimport time\nopen('/{name}.ready', 'w').close()\ntime.sleep(1e6)"
    await sandbox.write_file(f"/{name}.py", (code + end).encode())
    await sh(sandbox, f"python3 /{name}.py >/{name}.log 2>&1 &")
    wait = f"grep -s . /{name}.log && exit 1; sleep 0.02"
    await sh(sandbox, f"until [ -e /{name}.ready ]; do {wait}; done")


def state_folder(node, point):
    return node.scratch / ".checkpoints" / f"{point.id}.0" / "state"
