"""OCI images made by hand, and what umoci makes of them."""

import gzip
import hashlib
import json
import platform

from . import tars
from .node import run

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
TYPE = "application/vnd.oci.image"


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Layout:
    """Blobs by digest, and the descriptors that have a tag."""

    def __init__(self):
        self.blobs, self.tags = {}, {}

    def blob(self, kind, data):
        self.blobs[digest(data)] = data
        return {"mediaType": f"{TYPE}.{kind}", "digest": digest(data), "size": len(data)}

    def document(self, kind, **fields):
        fields = {"schemaVersion": 2, "mediaType": f"{TYPE}.{kind}.v1+json"} | fields
        return self.blob(f"{kind}.v1+json", json.dumps(fields).encode())

    def layer(self, tar, compress):
        if compress:
            return self.blob("layer.v1.tar+gzip", gzip.compress(tar, 1, mtime=0))
        return self.blob("layer.v1.tar", tar)

    def image(self, layers, *, architecture=ARCHITECTURE, compress=True, diff_ids=None, **config):
        """Each layer is a list of entries, or the bytes of a tar."""
        layers = [each if isinstance(each, bytes) else tars.content(each) for each in layers]
        system = {"os": "linux", "architecture": architecture}
        rootfs = {"type": "layers", "diff_ids": diff_ids or [digest(tar) for tar in layers]}
        settings = json.dumps(system | {"config": config, "rootfs": rootfs}).encode()
        manifest = self.document(
            "manifest",
            config=self.blob("config.v1+json", settings),
            layers=[self.layer(tar, compress) for tar in layers],
        )
        return manifest | {"platform": system}

    def index(self, *manifests):
        return self.document("index", manifests=manifests)

    def write(self, folder):
        (folder / "blobs/sha256").mkdir(parents=True)
        for name, data in self.blobs.items():
            (folder / "blobs" / name.replace(":", "/")).write_bytes(data)
        manifests = [
            descriptor | {"annotations": {"org.opencontainers.image.ref.name": tag}}
            for tag, descriptor in self.tags.items()
        ]
        (folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": manifests}))
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
        return folder


def layout(layers, **options):
    """With one image, whose tag is `latest`."""
    made = Layout()
    made.tags["latest"] = made.image(layers, **options)
    return made


def skopeo_copy(*arguments):
    run(["skopeo", "--insecure-policy", "copy", "--quiet", *arguments])


def unpack(folder):
    """The root that umoci unpacks from a layout."""
    bundle = folder.with_suffix(".bundle")
    run(["umoci", "unpack", "--image", f"{folder}:latest", bundle], umask=0o022)
    return bundle / "rootfs"
