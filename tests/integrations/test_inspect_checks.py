"""Inspect AI's own checks of a sandbox."""

import pytest
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from libdsec.inspect_ai import DsecConfig, DsecSandboxEnvironment

# They expect a file's mode to stop its owner.
NOT_FOR_ROOT = {
    "test_read_file_not_allowed",
    "test_write_binary_file_without_permissions",
    "test_write_text_file_without_permissions",
}


@pytest.fixture(params=["root", "nobody"])
async def sandbox_env(request, node):
    if request.param == "root" and request.node.originalname in NOT_FOR_ROOT:
        reason = "no mode stops root"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    config = DsecConfig(image="debian", sandbox={"init_user": request.param, "workdir": "/tmp"})
    environments = await DsecSandboxEnvironment.sample_init("checks", config, {})
    assert (await environments["default"].exec(["whoami"])).stdout == f"{request.param}\n"
    yield environments["default"]
    await DsecSandboxEnvironment.sample_cleanup("checks", config, environments, False)
