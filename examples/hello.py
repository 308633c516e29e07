"""One sandbox, one command. It needs a node that has an image named "debian"."""

import asyncio

from libdsec import DSecClient, DSecContainerRunArgs


async def main() -> None:
    client = DSecClient()          # endpoint=, token=; else DSEC_ENDPOINT, DSEC_TOKEN; else the local socket
    await client.open()            # or: async with DSecClient() as client
    args = DSecContainerRunArgs(
        container_image="debian", memory_limit_mb=4096, cpu_cores_limit=4,
        ttl_running_stop=300,      # seconds idle, with no command running and not paused
        init_user="root")          # it has no network: see docs/guides/mirrors.md
    sandbox = await client.run_container(args, timeout=120)
    result = await sandbox.run_shell("echo hello world")
    await sandbox.stop()
    await client.close()
    print(result.text, end="")


if __name__ == "__main__":
    asyncio.run(main())
