"""Dockerfiles and their contexts."""

import json
import uuid
from textwrap import dedent

import pytest

from .inside import sh

ADD_USER = (
    "RUN echo app:x:1234:50::/home/app:/bin/sh >>/etc/passwd && echo extra:x:77: >>/etc/group"
)


@pytest.fixture
def name():
    return f"built-{uuid.uuid4().hex}"


@pytest.fixture
def context(tmp_path):
    (tmp_path / "context").mkdir()
    return tmp_path / "context"


@pytest.fixture
def build(client, create, context, name):
    """Builds a Dockerfile, and gives a sandbox on the result."""

    async def build(dockerfile, **options):
        (context / "Dockerfile").write_text(dedent(dockerfile).lstrip())
        return await create(await client.build_image(context, name, **options))

    return build


def write(folder, *paths):
    """Each file holds its own path."""
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(path)


async def files(sandbox, folder):
    return (await sh(sandbox, f"cd {folder}; find . ! -type d -printf '%P\n' | sort")).split("\n")


def names(node, *options):
    listed = node.cli("image", "ls", "--json", *options).stdout
    return {image["name"] for image in json.loads(listed)}


def temporary_names(node):
    return {name for name in names(node, "--all") if name.startswith("_tmp/")}
