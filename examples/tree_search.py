"""A best-first search over a task whose state is in a server's memory.

The task is to measure 4 litres with jugs of 3 and 5. A step cannot be undone, so each state that is
worth coming back to gets a checkpoint. Every action is tried, where a policy would choose a few.
"""

import asyncio
import heapq
from itertools import count

from libdsec import DSecClient, DSecContainerRunArgs, HealthCheck, Sandbox

GAME = """
import http.server
sizes, jugs = [3, 5], [0, 0]

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        verb, number = self.path.split("/")[1:]
        one, other = int(number), 1 - int(number)
        poured = min(jugs[one], sizes[other] - jugs[other]) if verb == "pour" else 0
        jugs[one] = {"fill": sizes[one], "empty": 0, "pour": jugs[one] - poured}[verb]
        jugs[other] += poured
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(jugs).encode())

http.server.HTTPServer(("", 8000), Handler).serve_forever()
"""
ACTIONS = [f"/{verb}/{jug}" for verb in ("fill", "pour", "empty") for jug in (0, 1)]
GOAL = 4


async def act(sandbox: Sandbox, action: str) -> tuple[int, ...]:
    return tuple((await sandbox.http(8000, "POST", action)).json())


async def search(sandbox: Sandbox) -> list[str]:
    """Gives the actions that reach the goal, and leaves the sandbox there."""
    order, seen = count(), {(0, 0)}
    frontier = [(0, next(order), list[str](), await sandbox.checkpoint())]
    while True:
        _, _, path, point = heapq.heappop(frontier)
        for action in ACTIONS:
            await sandbox.rollback(point)
            small, large = await act(sandbox, action)
            if large == GOAL:
                return [*path, action]
            if (small, large) not in seen:
                seen.add((small, large))
                cost = len(path) + abs(large - GOAL)
                saved = await sandbox.checkpoint()
                heapq.heappush(frontier, (cost, next(order), [*path, action], saved))


async def main() -> None:
    listens = HealthCheck(["grep", "-q", ":1F40", "/proc/net/tcp"], interval=0.1)
    args = DSecContainerRunArgs("debian", command=["python3", "-c", GAME], health_check=listens)
    async with DSecClient() as client, await client.run_container(args) as sandbox:
        await sandbox.wait_until_healthy(timeout=60)
        print("solved by", *await search(sandbox))
        kinds = [mark.kind for mark in await sandbox.marks()]
        print(kinds.count("checkpoint"), "checkpoints,", kinds.count("rollback"), "rollbacks")


if __name__ == "__main__":
    asyncio.run(main())
