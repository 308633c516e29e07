"""The same episodes under Docker, timed as harnesses do it: by the client's clock."""

import asyncio

from benches.arms.docker import BARE, Docker
from benches.campaign.episodes import MEMORY_MB, TIMEOUT_S, Episode

REWARDS = {0: "passed", 137: "out_of_memory"}


async def play(docker: Docker, data: str, episode: Episode) -> str:
    limits = {"Memory": MEMORY_MB << 20, "MemorySwap": MEMORY_MB << 20}
    config = {**BARE["HostConfig"], **limits, "Binds": [f"{data}:/data:ro"]}
    container = await Docker(docker.http, BARE | {"HostConfig": config}).create()
    try:
        command = {"Cmd": ["python3", "-c", episode.program], "AttachStdout": True}
        id = (await docker.call("POST", f"/containers/{container}/exec", json=command))["Id"]
        await asyncio.wait_for(docker.call("POST", f"/exec/{id}/start", json={}), TIMEOUT_S)
        while (state := await docker.call("GET", f"/exec/{id}/json"))["Running"]:
            pass
        return REWARDS.get(state["ExitCode"], "failed")
    except asyncio.TimeoutError:
        return "timed_out"
    finally:
        await docker.stop(container)
