"""One small package for each of pip, npm and apt, as the files of a mirror."""

import hashlib
import io
import json
import shutil
import tarfile
from pathlib import Path

import pip

from .network import PACKAGE, wheel
from .node import run

#: Where `make node` puts Node.js, with npm.
NODE_JS = Path(__file__).parents[3] / ".cache" / "node"


async def give_pip(sandbox, folder):
    """The image has none, so it gets the one that runs these tests."""
    shutil.copytree(
        Path(pip.__file__).parent, folder / "pip", ignore=shutil.ignore_patterns("*.exe")
    )
    await sandbox.upload(folder / "pip", "/usr/lib/python3/dist-packages/pip")
    await sandbox.write_file("/usr/bin/pip", '#!/bin/sh\nexec python3 -m pip "$@"\n', mode=0o755)


def for_pip():
    name = f"{PACKAGE}-1.0-py3-none-any.whl"
    page = f'<!DOCTYPE html><a href="/{name}">{name}</a>'
    return {f"/simple/{PACKAGE}/": page.encode(), f"/{name}": wheel()}


def for_npm(url):
    manifest = {"name": PACKAGE, "version": "1.0.0"}
    files = {"package.json": json.dumps(manifest), "index.js": "module.exports = 'from npm'"}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    versions = {"1.0.0": manifest | {"dist": {"tarball": f"{url}/{PACKAGE}.tgz"}}}
    listing = {"name": PACKAGE, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    return {f"/{PACKAGE}": json.dumps(listing).encode(), f"/{PACKAGE}.tgz": packed.getvalue()}


def for_apt(folder):
    """It is not signed."""

    def sized(data):
        return hashlib.sha256(data).hexdigest(), len(data)

    control = f"Package: {PACKAGE}\nVersion: 1.0\nArchitecture: all\n"
    control += "Maintainer: none\nDescription: a greeting\n"
    (folder / "deb/DEBIAN").mkdir(parents=True)
    (folder / "deb/DEBIAN/control").write_text(control)
    (folder / "deb" / PACKAGE).write_text("from apt")
    run(["dpkg-deb", "--build", folder / "deb", folder / "package.deb"])
    deb = (folder / "package.deb").read_bytes()
    index = (control + "Filename: package.deb\nSHA256: {}\nSize: {}\n".format(*sized(deb))).encode()
    release = "Codename: bookworm\nComponents: main\nArchitectures: amd64\n"
    release += "Date: Mon, 01 Jan 2024 00:00:00 UTC\n"
    release += "SHA256:\n {} {} main/binary-amd64/Packages\n".format(*sized(index))
    return {
        "/debian/dists/bookworm/Release": release.encode(),
        "/debian/dists/bookworm/main/binary-amd64/Packages": index,
        "/debian/package.deb": deb,
    }
