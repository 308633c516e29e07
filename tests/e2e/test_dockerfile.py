"""The Dockerfile language, with the meaning that BuildKit gives it."""

import hashlib
import json
import os
import threading
import uuid
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import tars
from harness.builds import ADD_USER, files, write
from harness.inside import sh
from harness.node import run

from libdsec import BuildFailed

TOP = "ls -A / | xargs"


def config_of(site, name):
    return json.loads((site.store / "images/default" / f"{name}.json").read_text())["config"]


@pytest.mark.parametrize("platform", ["linux/amd64", "linux/x86_64", "$BUILDPLATFORM"])
async def test_the_platform_and_its_arguments(build, platform):
    sandbox = await build(f"""
        FROM --platform={platform} debian AS tools
        RUN echo "[$TARGETARCH]" >/name
        ARG TARGETARCH TARGETOS TARGETPLATFORM TARGETVARIANT BUILDARCH TARGETSTAGE
        RUN echo tool-$TARGETARCH $TARGETOS $TARGETPLATFORM.$TARGETVARIANT $TARGETSTAGE >>/name
    """)
    assert await sh(sandbox, "cat /name") == "[]\ntool-amd64 linux linux/amd64. tools"


async def test_another_platform_is_refused(build):
    with pytest.raises(BuildFailed, match=r"line 1.*linux/arm64"):
        await build("FROM --platform=linux/arm64 debian")


async def test_the_later_of_an_argument_and_a_variable_counts(build):
    dockerfile = """
        FROM debian
        ENV A=env C=env
        ARG A B=arg C
        ENV B=env
        RUN echo $A $B $C >/seen
        ENV SHORT=${A%en} NAME=${A/g?/x}
    """
    sandbox = await build(dockerfile, build_args={"A": "given", "B": "given"})
    assert await sh(sandbox, "cat /seen; echo $A $SHORT $NAME") == "given env env\nenv giv xven"


async def test_proxies_reach_each_step_and_neither_the_image_nor_the_cache(build):
    dockerfile = f"FROM debian\nRUN echo $http_proxy $HTTP_PROXY $OTHER >/seen # {uuid.uuid4()}"
    for proxy in "first", "second":
        sandbox = await build(dockerfile, build_args={"http_proxy": proxy, "OTHER": "x"})
        assert await sh(sandbox, "cat /seen; echo $http_proxy") == "first first"


async def test_what_is_only_recorded(site, build, name):
    sandbox = await build("""
        FROM debian
        MAINTAINER The owner of the task
        ARG DATA=/data SIGNAL=SIGQUIT
        VOLUME $DATA /logs
        VOLUME ["/with space"]
        STOPSIGNAL $SIGNAL
        HEALTHCHECK --interval=1m30s --retries=5 CMD test -e /ready
        RUN mkdir /data; echo kept >/data/file
    """)
    assert await sh(sandbox, "cat /data/file") == "kept"
    config = config_of(site, name)
    assert (config["volumes"], config["stop_signal"]) == (
        ["/data", "/logs", "/with space"],
        "SIGQUIT",
    )
    check = config["health_check"]
    assert (check["test"], check["retries"]) == (["CMD-SHELL", "test -e /ready"], 5)
    assert check["interval_ns"] == 90e9


async def test_a_bases_triggers_run_once_in_the_build_that_uses_it(client, build, context, name):
    write(context, "app.txt")
    (context / "Dockerfile").write_text(
        "FROM debian\nONBUILD ARG WHO=nobody\nONBUILD COPY app.txt /\n"
        "onbuild copy --from=tools /tool /\nONBUILD RUN <<END\necho $WHO >>/triggered\nEND\n"
    )
    base = await client.build_image(context, f"{name}-base")
    dockerfile = f"""
        FROM debian AS tools
        RUN echo tool >/tool
        FROM {base} AS child
        RUN echo own >>/triggered
        FROM child
    """
    sandbox = await build(dockerfile, build_args={"WHO": "given"})
    assert await sh(sandbox, "cat /tool /triggered /app.txt") == "tool\ngiven\nown\napp.txt"
    with pytest.raises(BuildFailed, match="line 2"):
        (context / "app.txt").unlink()
        await build(f"# no tools\nFROM {base}")


async def test_a_copy_between_stages_keeps_all_that_a_file_has(build):
    # The capability's bytes have a line feed among them.
    describe = """python3 -c 'import os
for name in sorted(os.listdir()):
    it, kept = os.lstat(name), dict(follow_symlinks=False)
    keys = sorted(os.listxattr(name, **kept))
    attributes = [(key, os.getxattr(name, key, **kept)) for key in keys]
    links = os.path.isdir(name) or it.st_nlink
    print(name, oct(it.st_mode), it.st_uid, it.st_gid, links, it.st_mtime_ns, attributes)'"""
    sandbox = await build(f"""FROM debian AS first
RUN <<END
set -e; mkdir /made; cd /made
echo data >a; ln a b; ln a c; mkfifo pipe; ln -s a link; touch tool; mkdir folder
chown -h 12:34 a link folder; chmod 4750 a; touch -hd @1000000000.123456789 link
python3 -c 'import os; os.setxattr("a", "user.a=b", b"x\\ny")
os.setxattr("folder", "user.empty", b"")
os.setxattr("tool", "security.capability", bytes([1, 0, 0, 2, 10] + [0] * 15))'
{describe} >/expected
END
FROM debian
COPY --from=first /made /copy
COPY --from=first /expected /made/[bc] /some/
""")
    expected = await sh(sandbox, "cat /some/expected")
    assert "security.capability" in expected
    assert await sh(sandbox, f"cd /copy; {describe}") == expected
    assert await sh(sandbox, "cd /some; test b -ef c; cat b; stat -c %h c") == "data\n2"


async def test_flags_of_copy(build, context):
    write(context, "src/a.py", "src/a.txt", "src/deep/b.py", "src/docs/c.txt", "top.txt")
    os.link(context / "src/a.py", context / "src/same.py")
    (context / "src/docs").chmod(0o700)
    sandbox = await build("""
        FROM debian AS first
        COPY --link src /all
        FROM debian
        COPY --exclude=*.txt --exclude=deep --chmod=u=rwX,go=rX src /less
        COPY --parents src/**/*.py top.txt /parents/
        COPY --parents src/./deep/b.py /pivot
        COPY --from=first --parents --exclude=**/a.py /all/./**/*.py /staged/
    """)
    assert await files(sandbox, "/less") == ["a.py", "docs/c.txt", "same.py"]
    assert await sh(sandbox, "cd /less; stat -c %a docs; stat -c %a-%h a.py") == "755\n644-2"
    assert await files(sandbox, "/parents") == [
        "src/a.py",
        "src/deep/b.py",
        "src/same.py",
        "top.txt",
    ]
    assert await sh(sandbox, "ls /parents/src | xargs") == "a.py deep same.py"
    assert await files(sandbox, "/pivot") == ["deep/b.py"]
    assert await sh(sandbox, "cd /staged; grep -r . | sort") == (
        "deep/b.py:src/deep/b.py\nsame.py:src/a.py"
    )


async def test_an_exclusion_holds_after_a_tar(build, context):
    write(context, "b.key", "c.txt")
    for name in "a.tar", "d.key":
        tars.write(context / name, [tars.file(f"in-{name}")])
    sandbox = await build("FROM debian\nADD --exclude=*.key ?.* /added/")
    assert await files(sandbox, "/added") == ["c.txt", "in-a.tar"]


@contextmanager
def served(folder):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def public(tmp_path, monkeypatch):
    """A folder, and the URL at which it is served."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (folder := tmp_path / "public").mkdir()
    with served(folder) as url:
        yield folder, url


async def test_add_downloads(build, public):
    folder, url = public
    tar = tars.write(folder / "pack.tar", [tars.file("inner", b"inner")])
    os.utime(tar, (10**9, 10**9))
    digest = hashlib.sha256(tar.read_bytes()).hexdigest()
    sandbox = await build(f"""
        FROM debian
        ADD --checksum=sha256:{digest} {url}/pack.tar?version=1 /got/
        ADD --unpack=true {url}/pack.tar /got/unpacked
        ADD --chmod=644 {url}/pack.tar /got/renamed
        ADD {url}/pack%2Etar /got/decoded/
    """)
    assert await files(sandbox, "/got") == [
        "decoded/pack.tar",
        "pack.tar",
        "renamed",
        "unpacked/inner",
    ]
    assert await sh(sandbox, "cd /got; stat -c %a-%Y pack.tar; stat -c %a renamed") == (
        "600-1000000000\n644"
    )
    for step, cause in [
        (f"ADD --checksum=sha256:{'0' * 64} {url}/pack.tar /", f"its checksum is sha256:{digest}"),
        (f"ADD {url}/missing?token=hidden /", "missing: .*404"),
        (f"COPY {url}/pack.tar /", "use ADD"),
        ("ADD file:///etc/repository /", "not allowed"),
    ]:
        with pytest.raises(BuildFailed, match=cause):
            await build(f"FROM debian\n{step}")


async def test_add_checks_out_a_repository(build, public, tmp_path):
    (folder, url), work = public, tmp_path / "work"

    def git(*arguments, cwd=work):
        who = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        return run(["git", *who, *arguments], cwd=cwd).stdout.strip()

    write(work, "top", "docs/old")
    git("init"), git("add", "."), git("commit", "-m", "first"), git("tag", "v1")
    first = git("rev-parse", "HEAD")
    git("mv", "docs/old", "docs/new"), git("commit", "-m", "second")
    git("clone", "--bare", ".", folder / "task.git")
    git("update-server-info", cwd=folder / "task.git")
    sandbox = await build(f"""
        FROM debian
        ADD {url}/task.git /latest
        ADD --checksum={first[:10]} {url}/task.git#v1:docs /docs
        ADD --keep-git-dir=true {url.replace("//", "//user:hidden@")}/task.git?tag=v1 /whole
    """)
    assert await files(sandbox, "/latest") == ["docs/new", "top"]
    assert await files(sandbox, "/docs") == ["old"]
    assert await sh(sandbox, "cat /whole/.git/HEAD; ! grep -rl hidden /whole") == first


async def test_a_bind_is_there_for_one_step(build, context, sandbox):
    write(context, "pyproject.toml", "src/a", "ignored")
    (context / ".dockerignore").write_text("ignored")
    dockerfile = """
        FROM debian AS first
        RUN mkdir /made; echo made >/made/file
        FROM debian
        WORKDIR /usr
        RUN --mount=type=bind,target=/new/context \\
            --mount=source=pyproject.toml,target=project.toml \\
            --mount=type=bind,from=first,source=/made,target=/var/run/made,rw \\
            --mount=type=tmpfs,target=/new/context/src,size=1m \\
            ls /new/context >/tmp/seen && cat project.toml /run/made/file >>/tmp/seen && \\
            ! touch /new/context/x && touch /run/made/x /new/context/src/x && \\
            ! head -c 2M /dev/zero >/new/context/src/x
    """
    built = await build(dockerfile)
    assert await sh(built, "xargs </tmp/seen") == "Dockerfile pyproject.toml src pyproject.tomlmade"
    everything = f"{TOP}; ls -A /usr /run"
    assert await sh(built, everything) == await sh(sandbox, everything)

    (context / "pyproject.toml").write_text("changed ")
    assert (await sh(await build(dockerfile), "xargs </tmp/seen")).endswith("changed made")
    with pytest.raises(BuildFailed, match="'absent' is not in the context"):
        await build("FROM debian\nRUN --mount=source=absent,target=/a true")


async def test_a_cache_lasts_between_builds_and_is_in_no_image(build, sandbox):
    mount = f"--mount=type=cache,id={uuid.uuid4()},target=/var/cache/tool,uid=1234,sharing=locked"
    count = "echo x >>/var/cache/tool/runs; wc -l </var/cache/tool/runs >>/tmp/counts"
    start = f"FROM debian\n{ADD_USER}\nUSER app\nRUN {mount} {count}\n"
    built = await build(f"{start}RUN {mount} {count}")
    assert await sh(built, "xargs </tmp/counts; ! ls -d /var/cache/tool 2>&-") == "1 2"
    assert await sh(built, TOP) == await sh(sandbox, TOP)
    assert await sh(await build(f"{start}RUN {mount} :; {count}"), "xargs </tmp/counts") == "1 3"
    afresh = await build(f"{start}RUN {mount} {count}", no_cache=True)
    assert await sh(afresh, "xargs </tmp/counts") == "1 2"


async def test_a_mounted_folder_keeps_its_owner(build):
    mount = f"--mount=type=cache,id={uuid.uuid4()},target=/cache"
    sandbox = await build(f"""
        FROM debian AS first
        {ADD_USER}
        RUN {mount} chown app /cache; install -d -o app -m 700 /home/app
        USER app
        FROM first
        RUN {mount} --mount=from=first,source=/home/app,target=/mnt,rw \\
            touch /cache/x /mnt/x && stat -c %U-%a /cache /mnt >/tmp/seen
    """)
    assert await sh(sandbox, "xargs </tmp/seen") == "app-755 app-700"


async def test_a_mount_uncovers_nothing(build, context):
    (context / "empty").mkdir()
    sandbox = await build("""
        FROM debian
        RUN mkdir /.dsec-mounts; ln -s /proc /.dsec-mounts/0
        RUN --mount=source=empty,target=/mnt,rw wc -c </mnt/kallsyms >/seen; \\
            test -w /mnt/sys/kernel/hostname || echo closed >>/seen
    """)
    assert await sh(sandbox, "xargs </seen") == "0 closed"


async def test_a_secret_reaches_its_step_and_nothing_else(own_store, new_own_node, launch, context):
    secret, node = uuid.uuid4().hex, new_own_node().start()
    (context / "Dockerfile").write_text(f"""FROM debian
{ADD_USER}
RUN --mount=type=secret,id=token --mount=type=secret,id=absent --mount=type=ssh \\
    echo "token: $(cat /run/secrets/token)"; stat -c '%n %a %u' /run/secrets/* >/seen
USER app
RUN --mount=type=secret,id=token,env=TOKEN --mount=type=secret,id=token,target=/key,uid=1234 \\
    printf %s "$TOKEN" | cmp - /key && printf %s "$TOKEN" | md5sum >/tmp/sum
""")
    (source := context.parent / "token").write_text(secret)
    shown = node.cli(
        "image", "build", "--secret", f"id=token,src={source}", context, "built"
    ).stderr
    assert "token: ****" in shown and secret not in shown
    async with node.client() as client:
        # Another value is no reason to run a step again.
        await client.build_image(context, "built", secrets={"token": b"another"})
        sandbox = await launch(client, "built")
        assert await sh(sandbox, "cat /seen; ! ls -d /key /run/secrets 2>&-") == (
            "/run/secrets/token 400 0"
        )
        assert (await sh(sandbox, "cat /tmp/sum")).split()[0] == hashlib.md5(
            secret.encode()
        ).hexdigest()

        for options, cause in [
            ({}, "no secret 'token'"),
            ({"secrets": {"token": secret}}, "exited"),
        ]:
            step = "RUN --mount=type=secret,id=token,required,env=TOKEN echo $TOKEN; false"
            (context / "Dockerfile").write_text(f"FROM debian\n{step}")
            with pytest.raises(BuildFailed, match=cause) as raised:
                await client.build_image(context, "failed", **options)
        assert raised.value.output == b"****\n"
    assert node.stop() == 0
    places = node.root / "journal", node.root / "cache", own_store.path
    assert run(["grep", "-rl", secret, *places], expect=1).stdout == ""
    assert secret not in node.log()
