"""Disks for full VMs, and a look at their screens."""

import io
import json
import os
from pathlib import Path

from PIL import Image

from . import processes
from .node import binary, run
from .swap import processes_of
from .timing import scaled

BOOT_PATIENCE_S = scaled(120)
BOOT_SIGNATURE = b"\x55\xaa"

# How to boot the disk that `counter` writes.
COUNTER = {"agent": False, "ready_text": "boot ", "memory_limit_mb": 64, "cpu_cores_limit": 1}


def stock_debian():
    return Path(os.environ["DSEC_TEST_ROOTFS"]).with_suffix(".raw")


def import_disk(store, source, name, **options):
    return run([binary(), "image", "import", "--store", store, source, name], **options)


def layers(store, name):
    return json.loads((store / "images/default" / f"{name}.json").read_text())["layers"]


def import_debian_with_agent(store, folder, name):
    """As docs/guides/fullvms.md says to."""
    disk = folder / "debian.raw"
    run(["cp", "--sparse=always", stock_debian(), disk])
    add = 'mount -o loop,offset=1M "$1" /mnt; "$0" image agent | tar -x -C /mnt; umount /mnt'
    run(["unshare", "--mount", "bash", "-euo", "pipefail", "-c", add, binary(), disk])
    import_disk(store, disk, name)
    disk.unlink()


def counter(folder, size=8 << 20):
    """Assembles `counter.s` as a disk."""
    code, disk = folder / "counter.o", folder / "counter.raw"
    run(["as", "--32", "-o", code, Path(__file__).with_name("counter.s")])
    run(["ld", "-melf_i386", "-Ttext=0x7c00", "--oformat=binary", "-o", disk, code])
    os.truncate(disk, size)
    return disk


async def boots(vm):
    """How often the counter's disk has been booted, with those that it was packed from."""
    shown = await vm.read_console(until="boot ")
    return (await vm.read_console(shown.end, until=".")).data[0] - ord("0")


def process_of(node, vm, name):
    """`name` is `qemu` or `dsec-monitor`. None if there is no such process."""
    found = [pid for pid in processes_of(node, vm) if name in processes.read(pid, "comm")]
    return found[0] if found else None


def picture(png):
    image = Image.open(io.BytesIO(png))
    assert image.format == "PNG"
    return image


def cells(png):
    """The rows of a screen of text, as the shape of each character."""
    lit = picture(png).convert("L").point(lambda level: level > 64)
    # In VGA's own text mode, cells are wider than in Linux's frame buffer. The cursor blinks in
    # their last rows, and there it is on the screen at all times.
    width, height = (9, 13) if lit.width == 720 else (8, 16)
    return [
        [lit.crop((x, y, x + width, y + height)).tobytes() for x in range(0, lit.width, width)]
        for y in range(0, lit.height, 16)
    ]


def read_screen(png, font):
    """`font` gives the character of each shape that is known."""
    return ["".join(font.get(cell, " ") for cell in row).rstrip() for row in cells(png)]
