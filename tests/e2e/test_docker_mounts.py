"""Binds and volumes, with a `dsec docker` that is not root."""

import grp
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from docker.errors import APIError
from harness import docker_front
from harness.docker_front import NOBODY, sh
from harness.node import Node


@pytest.fixture(scope="module")
def module_daemon(site):
    node = Node(site, socket_group=grp.getgrgid(NOBODY).gr_name)
    try:
        with docker_front.daemon(site, node.start().endpoint, user=NOBODY) as daemon:
            yield daemon
    finally:
        node.destroy()


def give(*paths):
    for path in paths:
        os.chown(path, NOBODY, NOBODY, follow_symlinks=False)


@pytest.fixture
def bound(site):
    """It has a file beside it that is the same user's."""
    above = Path(tempfile.mkdtemp(dir=site.folder))
    (above / "bound").mkdir()
    (above / "beside").write_text("untouched")
    give(above, above / "bound", above / "beside")
    yield above / "bound"
    shutil.rmtree(above)


@pytest.mark.lab
def test_each_side_sees_at_once_what_the_other_writes(daemon, bound):
    container = daemon.sleeper(volumes=[f"{bound}:/data"])
    for text in "first", "later", "a longer one":
        (bound / "given").write_text(text)
        assert sh(container, "cat /data/given") == text
        sh(
            container,
            f"mkdir -p /data/logs; printf '{text}' >/data/logs/new; cd /data/logs; mv new reward",
        )
        assert (bound / "logs/reward").read_text() == text
    assert (bound / "logs/reward").stat().st_uid == NOBODY
    (bound / "given").unlink()
    assert sh(container, "ls /data") == "logs"


def test_ordinary_tools_work_in_a_bind(daemon, bound):
    script = """
        cd /data
        cp -a /usr/lib/python3*/json copy && diff -r /usr/lib/python3*/json copy
        printf '#!/bin/sh\\necho ran' >tool && chmod +x tool && ./tool
        cp /bin/echo . && ./echo mapped
        ln tool hard && ln -s tool soft && stat -Lc %h soft
        chown 70:71 tool && stat -c %u:%g hard
        flock tool flock -n tool true || echo locked
        python3 -c 'import sqlite3; c = sqlite3.connect("db"); c.execute("create table t(a)")'
        rm -r copy
    """
    assert sh(daemon.sleeper(volumes=[f"{bound}:/data"]), script).split() == [
        *("ran", "mapped", "2", "70:71", "locked")
    ]
    assert sorted(os.listdir(bound)) == ["db", "echo", "hard", "soft", "tool"]


def test_a_link_in_a_bind_leads_only_to_the_containers_own_files(daemon, bound):
    beside = bound.parent / "beside"
    (bound / "absolute").symlink_to(beside)
    (bound / "relative").symlink_to("../beside")
    container = daemon.sleeper(volumes=[f"{bound}:/data"])
    for path in "absolute", "relative", "../beside":
        assert container.exec_run(["cat", f"/data/{path}"]).exit_code == 1
    sh(container, "echo inside >/data/relative; test -f /beside")
    assert beside.read_text() == "untouched"


def test_a_folder_that_has_become_a_link_is_not_followed(daemon, bound):
    (bound / "folder").mkdir()
    give(bound / "folder")
    container = daemon.sleeper(volumes=[f"{bound}:/data"], working_dir="/data")
    script = "cd folder; touch ../entered; until [ -e /go ]; do sleep 0.01; done; cat beside"
    output = container.exec_run(["sh", "-c", script], stream=True).output
    sh(container, "until [ -e entered ]; do sleep 0.01; done")
    (bound / "folder").rmdir()
    (bound / "folder").symlink_to(bound.parent)
    sh(container, "touch /go")
    assert b"".join(output).startswith(b"cat: beside:")


def test_a_bind_gives_the_host_no_device_and_no_setuid_file(daemon, bound):
    container = daemon.sleeper(volumes=[f"{bound}:/data"])
    sh(container, "mknod /data/null c 1 3; cp /bin/true /data; chmod 6755 /data/true")
    assert not stat.S_ISCHR((bound / "null").lstat().st_mode)
    assert (bound / "true").stat().st_mode & 0o6000 == 0


def test_a_read_only_bind_and_a_bind_of_one_file(daemon, bound):
    beside = bound.parent / "beside"
    container = daemon.sleeper(volumes=[f"{bound}:/data:ro", f"{beside}:/etc/one"])
    assert b"Read-only" in container.exec_run("touch /data/new").output
    sh(container, "echo ' and more' >>/etc/one")
    assert beside.read_text() == "untouched and more\n"


def test_what_the_user_cannot_read_cannot_be_bound(daemon, bound):
    (bound / "roots").mkdir(0o700)
    (bound / "roots/secret").write_text("secret")
    container = daemon.sleeper(volumes=[f"{bound}:/data"])
    assert b"Permission denied" in container.exec_run("cat /data/roots/secret").output
    with pytest.raises(APIError, match="invalid mount config"):
        daemon.sleeper(volumes=[f"{bound}/roots/inner:/data"])


def test_a_volume_starts_as_the_images_folder_and_outlasts_its_containers(daemon):
    first = daemon.sleeper(volumes=["kept:/etc/skel"])
    sh(first, "test -f /etc/skel/.profile; echo note >/etc/skel/note; chown 70 /etc/skel/note")
    with pytest.raises(APIError, match="in use"):
        daemon.api.remove_volume("kept")
    first.remove(force=True)
    daemon.restart()
    assert (
        sh(daemon.sleeper(volumes=["kept:/kept"]), "stat -c %u /kept/note; cat /kept/note")
        == "70\nnote"
    )


def test_containers_share_a_volumes_files_and_sockets(daemon):
    reader = daemon.sleeper(volumes=["shared:/etc/skel:ro", "other:/other"])
    writer = daemon.sleeper(volumes=["shared:/shared"])
    assert b"Read-only" in reader.exec_run("rm /etc/skel/.profile").output
    make = "import socket; own = socket.socket(socket.AF_UNIX)"
    answer = f"{make}; own.bind('/shared/s'); own.listen(); print(flush=True); own.accept()"
    next(writer.exec_run(["python3", "-c", answer], stream=True).output)
    sh(reader, f"""python3 -c "{make}; own.connect('/etc/skel/s')" """)


def test_binds_and_volumes_nest(daemon, bound):
    volumes = [
        f"{bound}:/app",
        "/app/modules",
        f"{bound.parent}/beside:/app/modules/one",
        "last:/z",
    ]
    container = daemon.sleeper(volumes=volumes)
    assert (
        sh(container, "touch /app/modules/own /app/seen /z/own; cat /app/modules/one")
        == "untouched"
    )
    assert sorted(str(path.relative_to(bound)) for path in bound.rglob("*")) == ["modules", "seen"]


def test_an_open_file_in_a_bind_outlasts_the_daemon(daemon, bound):
    container = daemon.sleeper(volumes=[f"{bound}:/data"])
    script = """
        mkdir /data/in; exec >/data/in/log
        echo one; until [ -e /go ]; do sleep 0.01; done; echo two
        touch /done
    """
    container.exec_run(["sh", "-ec", script], detach=True)
    sh(container, "until [ -s /data/in/log ]; do sleep 0.01; done")
    daemon.restart()
    sh(container, "touch /go; until [ -e /done ]; do sleep 0.01; done")
    assert (bound / "in/log").read_text() == "one\ntwo\n"
