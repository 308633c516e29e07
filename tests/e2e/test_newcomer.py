"""The code that a newcomer meets first runs as it is written, and warns of nothing."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import tomllib
from harness import packages
from harness.inside import python, refusals, sh
from harness.network import PACKAGE
from harness.node import run
from harness.sites import shared_sites
from harness.stores import import_layer

from libdsec import DSecContainerRunArgs

ROOT = Path(__file__).parents[2]

# As at the prompt of `python -m asyncio`, with what the guides take as given.
PROMPT = """
import ast, asyncio, sys
from libdsec import DSecClient, DSecContainerRunArgs

async def main():
    async with DSecClient() as client:
        code = compile(sys.stdin.read(), "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        await eval(code, globals() | locals())

asyncio.run(main())
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def quietly(node, *arguments, **options):
    """What Python prints, with every warning turned on. Neither it nor the node may complain."""
    logged, env = len(node.log()), {"DSEC_ENDPOINT": node.endpoint}
    done = run([sys.executable, "-X", "dev", "-B", *arguments], env=env, **options)
    assert done.stderr == ""
    assert not re.search("WARN|ERROR", node.log()[logged:])
    return done.stdout


def test_the_readmes_example(node):
    [example] = blocks("README.md", "python")
    assert quietly(node, "-c", PROMPT, input=example) == "exited 0 hello world\n\n"
    assert quietly(node, ROOT / "examples/hello.py") == "hello world\n"


def test_the_first_program_of_getting_started(node):
    program = blocks("docs/getting-started.md", "python")[0]
    assert quietly(node, "-c", program) == "exited 0 42\n\n"


@pytest.mark.slow
async def test_the_guide_to_mirrors(new_node, internet, tmp_path):
    page = "docs/guides/mirrors.md"
    services = tomllib.loads(*blocks(page, "toml"))["network"]["services"]
    settings = {f"network.services.{name}": targets for name, targets in services.items()}
    node = internet.house(new_node(**settings)).start()
    import_layer(node, "node")

    async with node.client() as client:
        async with await client.run_container(
            DSecContainerRunArgs("debian", toolkits=["node"])
        ) as maker:
            await packages.give_pip(maker, tmp_path)
            await maker.upload(packages.NODE_JS / "lib/node_modules/npm", "/opt/npm")
            await sh(maker, "ln -s /opt/npm/bin/npm-cli.js /usr/bin/npm")
            await maker.write_file("/etc/pip.conf", "[global]\nbreak-system-packages = true\n")
            # The mirror has no Debian key to sign with.
            unsigned = "Acquire::AllowInsecureRepositories 1; APT::Get::AllowUnauthenticated 1;\n"
            await maker.write_file("/etc/apt/apt.conf.d/unsigned", unsigned)
            await maker.pack_diff("task")

        with shared_sites(internet, tmp_path) as sites:
            shutil.copy(sites.authority, tmp_path / "mirror-ca.pem")
            sites.files |= packages.for_pip() | packages.for_apt(tmp_path)
            sites.files |= packages.for_npm("https://npm.mirror.example")
            code = "".join(blocks(page, "python"))
            printed = quietly(node, "-c", PROMPT, input=code, cwd=tmp_path)

        assert printed == "[('lookup', 'elsewhere.example')]\n"
        [listed] = await client.list()
        sandbox = await client.attach(listed.id)
        assert not any((await refusals(sandbox))[:-1])
        assert await python(sandbox, f"import {PACKAGE} as it; print(it.TEXT)") == "from the index"
        assert await sh(sandbox, f"node -p 'require(`{PACKAGE}`)'", cwd="/root") == "from npm"
        assert await sh(sandbox, f"cat /{PACKAGE}") == "from apt"
