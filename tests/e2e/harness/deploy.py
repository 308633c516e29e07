"""Reads the shipped manifests and their guide, so that tests run what users get."""

import re
from pathlib import Path

CHECKOUT = Path(__file__).parents[3]
DEPLOY = CHECKOUT / "deploy"


def objects():
    files = sorted(DEPLOY.glob("kubernetes/*.yaml"))
    return [text for path in files for text in path.read_text().split("\n---\n")]


def manifest(kind):
    [text] = [text for text in objects() if f"\nkind: {kind}\n" in text]
    return text


def variables(text):
    """Those whose value is in the manifest."""
    return dict(re.findall(r'\{name: (\w+), value: "?([^"}]+)"?\}', text))


def arguments(text, **values):
    """Of its container, with each `$(NAME)` expanded as the kubelet does."""
    values = variables(text) | values
    listed = re.findall(r"- (\S+)", re.search(r"args:\n((?: +- .*\n)+)", text)[1])
    return [re.sub(r"\$\((\w+)\)", lambda name: values[name[1]], each) for each in listed]


def commands(containing):
    """A block of shell commands in the guide."""
    guide = (CHECKOUT / "docs/guides/deployment.md").read_text()
    [block] = [each for each in re.findall(r"(?s)```sh\n(.*?)```", guide) if containing in each]
    return block
