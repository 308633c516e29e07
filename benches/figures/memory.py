"""What one more idle sandbox costs the whole host, daemons and kernel included.

Cgroups miss much of what a sandbox costs, so this reads the host's totals. Anything else that the
machine is doing shows up in them: measure on a quiet one.
"""

import asyncio
from typing import Any

from benches import host
from benches.arms.base import Arm, Arms
from benches.figures.base import Figure, Reading, Target

IN_FLIGHT = 4
SETTLED_WITHIN_KIB = 512
SETTLE_LIMIT_S = 8


async def measure(arms: Arms) -> list[Figure]:
    readings = {name: await idle_cost(arm) for name, arm in arms.items()}
    return [
        Figure("An idle sandbox, kernel included", "MiB", readings, targets=[Target(at_most=0.65)])
    ]


async def idle_cost(arm: Arm[Any]) -> Reading:
    slots = asyncio.Semaphore(IN_FLIGHT)

    async def create() -> Any:
        async with slots:
            return await arm.create_and_run()

    async def stop(sandbox: Any) -> None:
        async with slots:
            await arm.stop(sandbox)

    before_kib = await settled_use_kib()
    sandboxes = await asyncio.gather(*(create() for _ in range(arm.idle_count)))
    after_kib = await settled_use_kib()
    await asyncio.gather(*map(stop, sandboxes))
    return Reading((after_kib - before_kib) / 1024 / arm.idle_count, arm.idle_count)


async def settled_use_kib() -> int:
    """Waits out the kernel's deferred freeing."""
    current = host.memory_in_use_kib()
    for _ in range(SETTLE_LIMIT_S):
        await asyncio.sleep(1)
        previous, current = current, host.memory_in_use_kib()
        if abs(current - previous) < SETTLED_WITHIN_KIB:
            break
    return current
