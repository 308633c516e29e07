"""Small scripts that look around a container, and what a real Docker gave for each."""

from pathlib import Path

HERE = Path(__file__).parent
RECORDED = HERE / "docker.json"
LAYERS = ["compilers", "runtimes"]
MEMORY_MB, CORES, PIDS = 512, 1, 256

PRELUDE = """
mkdir -p /tmp/probes; cd /tmp/probes; exec 2>&1
can() { if "$@" >/dev/null 2>&1; then echo can; else echo cannot; fi; }
cg() { (cd /sys/fs/cgroup; if [ -e "$1" ]; then cat "$1"; else cat "${@:2}"; fi); }
java() { /usr/lib/jvm/default-java/bin/java "$@"; }
"""


def commands():
    lines = (HERE / "probes.txt").read_text().splitlines()
    probes = (line.split(": ", 1) for line in lines if line and not line.startswith("#"))
    return {name: ["bash", "-c", PRELUDE + script] for name, script in probes}


def value(output):
    return " ".join(output.split())
