"""A host's GPUs, as a CDI spec in the form that NVIDIA's tools write.

The GPUs are really `/dev/zero`, `full` and `urandom`, so a program can tell which it has opened.
"""

import json
import os
import stat
import tempfile
from pathlib import Path

LIBRARY = "/lib/x86_64-linux-gnu/libstandin.so"
NUMBERS = [os.makedev(1, 5), os.makedev(1, 7), os.makedev(1, 9)]
# No driver has it, so opening it fails as a GPU does that has fallen off its bus.
DEAD = os.makedev(1, 200)

# It prints the count of uncorrected errors that a test has put beside it.
TOOL = '#!/bin/sh\nfor last; do :; done\n/bin/cat "{}/errors-$last" 2>/dev/null || echo 0\n'


class Host:
    def __init__(self, site, count=2):
        self.folder = Path(tempfile.mkdtemp(prefix="gpus-", dir=site.folder))
        self.folder.chmod(0o755)
        self.settings = {"cdi_dirs": [str(self.folder)]}
        self.spec = self.folder / "standin.json"
        # Any real library will do.
        library = self.folder / "libstandin.so.1.2"
        library.write_bytes(Path("/lib/x86_64-linux-gnu/libz.so.1").read_bytes())
        (self.folder / "libstandin.so.1").symlink_to(library.name)
        tool = self.folder / "nvidia-smi"
        tool.write_text(TOOL.format(self.folder))
        tool.chmod(0o755)
        for gpu in range(count):
            self.repair(gpu)

        def edits(gpu):
            node = {"path": f"/dev/standin{gpu}", "hostPath": str(self.folder / f"gpu{gpu}")}
            return {"deviceNodes": [node], "env": [f"STANDIN_{gpu}=yes"]}

        def mount(host, inside):
            return {"hostPath": str(host), "containerPath": inside, "options": ["ro", "bind"]}

        names = [(name, gpu) for gpu in range(count) for name in (str(gpu), f"GPU-{gpu}")]
        every = [node for gpu in range(count) for node in edits(gpu)["deviceNodes"]]
        link = ["hook", "create-symlinks", "--link", f"libstandin.so.1::{LIBRARY}"]
        spec = {
            "cdiVersion": "0.5.0",
            "kind": "example.com/gpu",
            "devices": [{"name": name, "containerEdits": edits(gpu)} for name, gpu in names]
            + [{"name": "all", "containerEdits": {"deviceNodes": every}}],
            "containerEdits": {
                "env": ["STANDIN_DRIVER=1.2"],
                "deviceNodes": [{"path": "/dev/standin-caps/control", "major": 1, "minor": 3}],
                "mounts": [mount(library, f"{LIBRARY}.1.2"), mount(tool, "/usr/bin/nvidia-smi")],
                "hooks": [{"hookName": "createContainer", "path": "/bin/false", "args": link}],
            },
        }
        self.spec.write_text(json.dumps(spec))

    def unplug(self, gpu):
        self._make(gpu, DEAD)

    def corrupt(self, gpu):
        (self.folder / f"errors-{gpu}").write_text("3\n")

    def repair(self, gpu):
        (self.folder / f"errors-{gpu}").unlink(missing_ok=True)
        self._make(gpu, NUMBERS[gpu])

    def _make(self, gpu, number):
        os.mknod(self.folder / "new", stat.S_IFCHR | 0o600, number)
        (self.folder / "new").replace(self.folder / f"gpu{gpu}")
