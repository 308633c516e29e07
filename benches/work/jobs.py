"""The jobs, as lines for bash. They run in this order in one sandbox, in the folder /w."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    title: str
    script: str


SMALL_FILES = """
import os
os.mkdir("s")
for i in range(30000):
    with open(f"s/{i}", "w") as file:
        file.write("x" * 2000)
"""
SQLITE = """
import sqlite3
db = sqlite3.connect("d.db")
db.execute("create table t(a)")
for i in range(1000):
    db.execute("insert into t values(?)", (i,))
    db.commit()
"""
# The library without its test suite, which is many times its size.
LIBRARY = "$(ls -d /usr/lib/python3.*/* | grep -v '/test$')"
TESTS = " ".join(f"test.test_{name}" for name in ("csv", "glob", "json", "pathlib", "tempfile"))
OBJECTS = "$(ls common/*.c decompress/*.c dictBuilder/*.c | sed s/c$/o/)"

READ = Job("Read all of `/usr` again", "tar cf - /usr | cat >/dev/null")

JOBS = {
    "read": READ,
    "find": Job(
        "`find` with `stat` over `/usr`, 5 times",
        "for i in {1..5}; do find /usr -type f -size +1k >/dev/null; done",
    ),
    "copy": Job("Copy Python's library", f"mkdir repo; cp -a {LIBRARY} repo"),
    "commit": Job(
        "`git add` and `commit` of it",
        "cd repo; git init -q; git add -A; git -c user.name=a -c user.email=a@b commit -qm x",
    ),
    "status": Job("`git status`, 20 times", "cd repo; for i in {1..20}; do git status; done"),
    "compile": Job(
        "Compile three Python packages in place",
        "python3 -m compileall -q -f /usr/lib/python3.*/{asyncio,email,unittest}",
    ),
    "python": Job(
        "Start Python, 50 times", "for i in {1..50}; do python3 -c 'import json,re,unittest'; done"
    ),
    "forks": Job("Run `true`, 1,500 times", "for i in {1..1500}; do /bin/true; done"),
    "write": Job("Write 30,000 files of 2 kB", f"python3 -c '{SMALL_FILES}'"),
    "remove": Job("Remove 30,000 files and that copy", "rm -rf s repo"),
    "big": Job("Write a file of 1,000 MiB", "dd if=/dev/zero of=big bs=1M count=1000"),
    "calls": Job("4 million system calls", "dd if=/dev/zero of=/dev/null bs=1 count=2000000"),
    "sqlite": Job("1,000 commits of SQLite", f"python3 -c '{SQLITE}'"),
    "pip": Job(
        "`pip install` of pytest, requests and rich",
        "python3 -m venv --without-pip v; v/bin/python $(ls /opt/wheels/pip-*)/pip install"
        " --no-index --find-links /opt/wheels pytest requests rich",
    ),
    "tests": Job("Five modules of CPython's tests", f"python3 -m unittest {TESTS}"),
    "build": Job(
        "Build part of Zstandard with `make -j2`",
        f"cp -r /opt/zstd .; cd zstd; make -j2 CC=gcc CFLAGS=-O1 {OBJECTS}; ar rc z.a */*.o",
    ),
    "chown": Job("`chown -R` of Python's library", f"chown -R 1000 {LIBRARY}"),
}
