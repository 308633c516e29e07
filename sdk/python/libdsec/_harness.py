"""What the backends for other harnesses share. It imports none of those harnesses."""

from contextlib import AsyncExitStack

from ._client import DSecClient
from ._errors import InvalidArgument, StartFailed
from ._sandbox import Sandbox
from ._types import DSecContainerRunArgs, Result

CANNOT_EXECUTE = 126
# Tasks are written for Docker, whose builds have the network.
OPEN_NETWORK = {"*": True}
LAST_OUTPUT_BYTES = 4096


def not_started(reason: InvalidArgument) -> Result:
    """A model must not escape its score by a command with a NUL in it, or one that is too long."""
    return Result(
        stdout=b"",
        stderr=f"dsec: {reason}\n".encode(errors="replace"),
        exit_code=CANNOT_EXECUTE,
        status="exited",
        truncated=False,
        duration=0,
    )


async def start_container(
    client: DSecClient, args: DSecContainerRunArgs, timeout: float | None = None
) -> Sandbox:
    """As `docker compose up --wait`. A task whose entrypoint has failed would only score 0."""
    async with AsyncExitStack() as unless_up:
        sandbox = await unless_up.enter_async_context(await client.run_container(args, timeout))
        command = (await sandbox.info()).command
        if command and not await sandbox.wait_until_healthy():
            code = (await sandbox.info()).main_exit_code
            # The harness's own command only keeps a container alive, and a sandbox needs none.
            if code is None or (code != 0 and command != tuple(args.command or ())):
                what = "did not get healthy" if code is None else f"exited with code {code}"
                output = (await sandbox.logs())[-LAST_OUTPUT_BYTES:].decode(errors="replace")
                raise StartFailed(f"the main process {what}. It last wrote:\n{output}".rstrip())
        unless_up.pop_all()
    return sandbox
