"""An agent for `harbor run` that meets a fault."""

import asyncio

from harbor.agents.nop import NopAgent


class Careless(NopAgent):
    """Makes more calls at once than a sandbox takes, and hides the errors. The sandbox lives on."""

    async def run(self, instruction, environment, context):
        calls = [asyncio.create_task(environment.exec("sleep 1000")) for _ in range(300)]
        await asyncio.wait(calls, return_when=asyncio.FIRST_EXCEPTION)
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
