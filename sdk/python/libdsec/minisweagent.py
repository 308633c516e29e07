"""An environment for mini-swe-agent: `environment_class: libdsec.minisweagent.DsecEnvironment`."""

import logging
import os
import weakref
from contextlib import ExitStack
from typing import Any

from minisweagent.exceptions import Submitted
from pydantic import BaseModel, ConfigDict

from ._errors import DSecError, InvalidArgument
from ._harness import not_started
from ._native import MAX_OUTPUT_BYTES
from .sync import DSecClient, DSecContainerRunArgs, Sandbox

__all__ = ["DsecEnvironment", "DsecEnvironmentConfig"]

SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
# Its Docker environment hands a `sleep` to an image's entrypoint, in place of the image's command.
KEEP_ALIVE = ["sleep", "infinity"]
UNAME = {"system": "-s", "node": "-n", "release": "-r", "version": "-v", "machine": "-m"}


class DsecEnvironmentConfig(BaseModel):
    """The settings under `environment`. Those that only Docker has are refused."""

    model_config = ConfigDict(extra="forbid")

    image: str
    cwd: str = ""
    """By default the image's."""
    env: dict[str, str] = {}
    forward_env: list[str] = []
    """Variables of this process that commands get too, unless `env` has them."""
    timeout: float = 30
    pull_timeout: float = 120
    """Seconds to wait for the image, and for room on the node."""
    interpreter: list[str] = ["bash", "-lc"]
    sandbox: dict[str, Any] = {}
    """Further fields of `DSecContainerRunArgs`."""


class DsecEnvironment:
    """One container, which is stopped by `cleanup` or when this object is dropped."""

    def __init__(self, **settings: Any) -> None:
        self.config = config = DsecEnvironmentConfig(**settings)
        labels = {**config.sandbox.get("labels", {}), "harness": "mini-swe-agent"}
        usual = {"workdir": config.cwd or None, "command": KEEP_ALIVE}
        fields = {**usual, **config.sandbox, "labels": labels}
        args = DSecContainerRunArgs(config.image, **fields)
        with ExitStack() as unless_started:
            client = unless_started.enter_context(DSecClient())
            self.sandbox = client.run_container(args, config.pull_timeout)
            unless_started.pop_all()
        self._release = weakref.finalize(self, _release, client, self.sandbox)
        uname = self.sandbox.run_shell("; ".join(f"uname {flag}" for flag in UNAME.values()))
        self._uname = dict(zip(UNAME, uname.text.splitlines(), strict=False))

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Raises `Submitted` on the agent's marker, and a `DSecError` if the platform fails."""
        config, timeout = self.config, timeout or self.config.timeout
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ}
        try:
            result = self.sandbox.run(
                [*config.interpreter, action.get("command", "")],
                cwd=cwd or None,
                env=forwarded | config.env,
                timeout=timeout or None,
                max_output_bytes=MAX_OUTPUT_BYTES,
                merge_output=True,
            )
        except InvalidArgument as error:
            result = not_started(error)

        output = (result.stdout + result.stderr).decode(errors="replace")
        returncode, problem = result.exit_code, ""
        marker, _, submission = output.lstrip().partition("\n")
        if result.status == "timed_out":
            returncode, problem = -1, f"The command timed out after {timeout:g} seconds."
        elif result.status == "out_of_memory":
            problem = "The command ran out of memory."
        elif result.truncated:
            problem = (
                f"The output was over {MAX_OUTPUT_BYTES >> 20} MiB, so its middle is left out. "
                "That much cannot be submitted."
            )
        elif returncode == 0 and marker.strip() == SUBMIT:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        return {"output": output, "returncode": returncode, "exception_info": problem}

    def get_template_vars(self, **kwargs: Any) -> dict[str, Any]:
        return {**self.config.model_dump(), **self._uname, **kwargs}

    def serialize(self) -> dict[str, Any]:
        config = {
            "environment": self.config.model_dump(mode="json"),
            "environment_type": f"{type(self).__module__}.{type(self).__name__}",
        }
        return {"info": {"config": config, "sandbox_id": self.sandbox.id}}

    def cleanup(self) -> None:
        self._release()


def _release(client: DSecClient, sandbox: Sandbox) -> None:
    try:
        sandbox.stop()
    except DSecError as error:
        logging.getLogger(__name__).warning("%s is left to its time to live: %s", sandbox, error)
    finally:
        client.close()
