"""Plays two episodes on the node of DSEC_ENDPOINT, and takes a picture of them side by side."""

import argparse
import io
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

from libdsec import DSecContainerRunArgs, sync
from scripts.chromium import chromium

REPOSITORY = Path(__file__).parents[1] / "examples" / "intervals"
EDITS = ["max(last, end)", "end"]


def play(client: sync.DSecClient, sample: int, edit: str) -> str:
    labels = {"job": "grpo-7", "task": "intervals", "sample": str(sample)}
    args = DSecContainerRunArgs("debian", memory_limit_mb=512, labels=labels)
    with client.run_container(args, timeout=60) as sandbox:
        sandbox.upload(REPOSITORY, "/repo")
        fix = f"sed -i 's/min(last, end)/{edit}/' intervals.py"
        for script in "grep -n 'min(' intervals.py", fix, "python3 -m unittest":
            sandbox.run_shell(script, cwd="/repo")
    return sandbox.id


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="that of the node's --http")
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    with sync.DSecClient() as client:
        a, b = (play(client, sample, edit) for sample, edit in enumerate(EDITS))
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1360, "height": 1000})
        page.goto(f"{options.url}/ui/compare?a={a}&b={b}")
        expect(page.get_by_role("region", name="stderr")).to_have_count(2, timeout=60_000)
        picture = Image.open(io.BytesIO(page.screenshot()))
    picture.convert("RGB").quantize(dither=Image.Dither.NONE).save(options.output, optimize=True)


if __name__ == "__main__":
    main()
