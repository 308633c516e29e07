"""Dockerfiles, built through `build_image` and `dsec image build`."""

import asyncio
import os
import pickle
import signal
import subprocess

import pytest
from harness import tars
from harness.builds import ADD_USER, files, names, temporary_names, write
from harness.inside import sh
from harness.node import binary, environment
from harness.timing import FOREVER, PATIENCE_S, eventually, wait_until

from libdsec import BuildFailed, DSecError, ImageNotFound, InvalidArgument, sync


async def test_variables_directory_and_user_reach_later_steps_and_the_image(build):
    sandbox = await build(
        f"""
        ARG BASE=debian GLOBAL=g UNDECLARED=u
        FROM $BASE
        ARG GLOBAL
        ARG GIVEN=default HIDDEN=arg
        ENV HIDDEN=env A="x y" PATH=/opt/bin:$PATH
        ENV A=${{MISSING:-z}} B=$A
        {ADD_USER}
        USER app
        WORKDIR /work
        WORKDIR $GLOBAL
        RUN echo "$GLOBAL,$GIVEN,$HIDDEN,$UNDECLARED,$(id -u),$HOME" >shell
        RUN ["touch", "$A"]
        SHELL ["/bin/bash", "-c"]
        RUN echo ${{BASH_VERSION:+bash}} >>shell
        EXPOSE 80 53/udp
        LABEL a=b
        ENTRYPOINT ["false"]
        CMD false
        """,
        build_args={"GIVEN": "given"},
    )
    assert await sh(sandbox, "cat shell '$A'") == "g,given,env,,1234,/home/app\nbash"
    assert await sh(sandbox, 'echo "$PWD,$A,$B,$GIVEN,$(id -un)"') == "/work/g,z,x y,,app"
    assert (await sh(sandbox, "echo $PATH")).startswith("/opt/bin:/usr/local/sbin:")


async def test_a_step_keeps_its_deletions_and_not_its_processes(build):
    sandbox = await build(f"""
        FROM debian
        RUN rm /etc/debian_version; sleep {FOREVER} &
        RUN ! pgrep sleep
        """)
    assert (await sandbox.run(["test", "-e", "/etc/debian_version"])).exit_code == 1


async def test_heredocs(build):
    sandbox = await build("""
        FROM debian
        ARG V=value
        WORKDIR /out
        RUN <<EOF
        # a comment
        echo $V >1
        EOF
        RUN cat <<A >2 && cat <<-'B' >3
        $V
        A
        \t$V
        \tB
        RUN <<EOF
        #!/usr/bin/env python3
        print("python", file=open("4", "w"))
        EOF
        COPY <<5 <<"6" ./
        it's $V
        5
        $V
        6
        COPY --chmod=755 <<EOF 7
        echo seven
        EOF
        """)
    expected = ["value", "value", "$V", "python", "it's value", "$V", "seven"]
    assert (await sh(sandbox, "cat [1-6]; ./7")).split("\n") == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a.txt /out/b", ["b"]),
        ("a.txt /out/b/", ["b/a.txt"]),
        ("a.txt /out", ["a.txt"]),
        ("a.txt new/.", ["new/a.txt"]),
        ("dir /out/b", ["b/.hidden", "b/sub/c.txt"]),
        ("dir/ a.txt .", [".hidden", "a.txt", "sub/c.txt"]),
        ("*.txt d?r/*/[a-c].txt none* ./", ["a.txt", "b c.txt", "c.txt"]),
        ("dir/* ./", [".hidden", "c.txt"]),
        ('["b c.txt", "d e"]', ["d e"]),
        ("/dir/../a.txt ./", ["a.txt"]),
    ],
)
@pytest.mark.parametrize("source", ["", "--from=files"])
async def test_where_copy_puts_things(build, context, source, arguments, expected):
    write(context, "a.txt", "b c.txt", "dir/.hidden", "dir/sub/c.txt")
    sandbox = await build(f"""
        FROM scratch AS files
        COPY . /
        FROM debian
        WORKDIR /out
        COPY {source} {arguments}
        """)
    assert await files(sandbox, "/out") == expected


async def test_copy_sets_owners_and_modes_and_leaves_the_destination_alone(build, context):
    write(context, "dir/sub/file", "tool")
    os.chown(context / "tool", 5, 5)
    (context / "tool").chmod(0o4711)
    sandbox = await build(f"""
        FROM debian AS first
        {ADD_USER}
        USER app
        COPY tool dir /tmp/
        COPY --chown=app dir /new/named
        COPY --chown=7:extra --chmod=640 tool /new/
        FROM first
        COPY --from=first /new /again
        """)
    paths = "/tmp /tmp/tool /new /new/named/sub/file /new/tool /again/tool"
    expected = ["0:0 1777", "0:0 4711", "1234:50 755", "1234:50 644", "7:77 640", "7:77 640"]
    assert (await sh(sandbox, f"stat -c '%u:%g %a' {paths}")).split("\n") == expected


async def test_copy_goes_through_the_images_links_to_folders(build, context):
    write(context, "root/link/a", "b", "c")
    sandbox = await build("""
        FROM debian
        RUN mkdir /real && ln -s real /link && ln -s /real/later /dangling
        COPY root /
        COPY b /link
        COPY c /dangling/
        """)
    assert await files(sandbox, "/real") == ["a", "b", "later/c"]
    assert await sh(sandbox, "readlink /link") == "real"


async def test_nothing_outside_the_context_is_read(build, context):
    write(context.parent, "secret")
    write(context, "dir/inside")
    (context / "absolute").symlink_to(context.parent / "secret")
    (context / "up").symlink_to("..")
    (context / "rooted").symlink_to("/dir/inside")
    (context / "loop").symlink_to("loop")
    for source in "../secret", "absolute", "up/secret", "loop":
        with pytest.raises(BuildFailed, match=r"line 2: .*(not in the context|loop of links)"):
            await build(f"FROM debian\nCOPY {source} /out")

    sandbox = await build("FROM debian\nCOPY . /all\nCOPY rooted up/sec* /out/")
    assert await sh(sandbox, "readlink /all/up; cat /out/*") == "..\ndir/inside"


async def test_dockerignore(build, context):
    write(context, "a.py", "a.pyc", "d/b.pyc", "logs/1", "logs/keep", ".git/config")
    (context / ".dockerignore").write_bytes(b"**/*.pyc\r\n/logs/\r\n!logs/keep\r\n.*\r\nDocker*")
    assert await files(await build("FROM debian\nCOPY . /out"), "/out") == ["a.py", "logs/keep"]
    with pytest.raises(BuildFailed, match=r"excluded by \.dockerignore"):
        await build("FROM debian\nCOPY logs/1 /out")


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
async def test_add_extracts_tars_whatever_their_name(build, context, compression):
    entries = [
        tars.folder(".", 0o700),
        tars.file("./implied/file", b"text", 0o2750, uid=7, gid=8),
        tars.entry("hard", tars.tarfile.LNKTYPE, linkname="./implied/file"),
        tars.entry("hard", tars.tarfile.LNKTYPE, linkname="hard"),
        tars.entry("soft", tars.tarfile.SYMTYPE, linkname="/" + "long/" * 40),
    ]
    tars.write(context / "data", entries, f"w:{compression}")
    write(context, "plain.tar")
    sandbox = await build("FROM debian\nADD data plain.tar /out/\nCOPY data /out/")
    assert await files(sandbox, "/out") == ["data", "hard", "implied/file", "plain.tar", "soft"]
    assert await sh(sandbox, "stat -c '%u:%g %a %h' /out/hard") == "7:8 2750 2"
    assert await sh(sandbox, "readlink /out/soft") == "/" + "long/" * 40


async def test_add_refuses_a_bad_tar(build, context):
    tars.write(context / "climbs", [tars.file("../a")])
    whole = tars.write(context / "cut", [tars.file("a", os.urandom(1 << 20))], "w:gz")
    os.truncate(whole, 1 << 19)
    for source in "climbs", "cut":
        with pytest.raises(BuildFailed, match=f"line 2: {source}: "):
            await build(f"FROM debian\nADD {source} /out/")


async def test_stages_targets_and_images_as_sources(build):
    dockerfile = """
        FROM debian AS Tools
        RUN echo made >/made
        FROM debian AS unused
        RUN false
        FROM scratch
        COPY --from=tools /made /
        COPY --from=debian /etc/debian_version /version
        """
    sandbox = await build(dockerfile)
    assert await sandbox.read_file("/made") == b"made\n"
    with pytest.raises(FileNotFoundError):
        await sandbox.read_file("/etc/passwd")
    tools = await build(dockerfile, target="tools")
    assert await tools.read_file("/etc/debian_version") == await sandbox.read_file("/version")


async def test_a_whole_stage_can_be_copied(build, context):
    write(context, "d/a")
    sandbox = await build("FROM scratch\nCOPY d /d\nFROM debian\nCOPY --from=0 / /out")
    assert "d/a" in await files(sandbox, "/out")
    assert await sh(sandbox, "ls /out | grep -c -x -e proc -e sys -e dev || true") == "0"


async def test_the_cache_follows_content_and_arguments_but_not_times(build, context):
    async def stamps(**options):
        dockerfile = """
            FROM debian
            RUN cat /proc/sys/kernel/random/uuid >/1
            COPY src /src
            ARG V
            RUN cat /proc/sys/kernel/random/uuid >/2
            """
        return (await sh(await build(dockerfile, **options), "cat /1 /2")).split()

    write(context, "src/a", "other")
    first = await stamps()
    os.utime(context / "src/a", (1, 1))
    (context / "other").write_text("changed")
    assert await stamps() == first

    changed = [await stamps(build_args={"V": "1"})]
    (context / "src/a").write_text("src/b")
    changed.append(await stamps())
    (context / "src/a").chmod(0o755)
    changed.append(await stamps())
    assert {one for one, _ in changed} == {first[0]}
    assert len({two for _, two in [first, *changed]}) == 4

    fresh = await stamps(no_cache=True)
    assert fresh[0] != first[0] and await stamps() == fresh


async def test_builds_of_one_dockerfile_at_once_each_stay_whole(client, create, context, name):
    (context / "Dockerfile").write_text(
        f"FROM debian\nRUN cat /proc/sys/kernel/random/uuid >/a # {name}\nRUN cp /a /b"
    )
    builds = [client.build_image(context, f"{name}-{index}") for index in range(4)]
    for image in await asyncio.gather(*builds):
        assert await sh(await create(image), "cmp /a /b && echo same") == "same"


async def test_a_failed_run_is_no_platform_fault_and_leaves_nothing(node, client, build, name):
    before = temporary_names(node)
    with pytest.raises(BuildFailed, match="exited with 3") as caught:
        await build("FROM debian\n\nRUN seq 100000 && \\\n  echo last && exit 3")
    failure = pickle.loads(pickle.dumps(caught.value))
    assert (failure.line, failure.exit_code, len(failure.output)) == (3, 3, 8192)
    assert str(failure).endswith("100000\nlast") and not isinstance(failure, DSecError)
    assert (await client.list(), temporary_names(node)) == ([], before)
    assert name not in names(node)


@pytest.mark.parametrize(
    "instruction",
    ["RUN --mount=type=cache a", "RUN --network=host a", "COPY --lnik a b", "ENV a=${b"],
)
async def test_what_is_unsupported_is_refused_before_anything_runs(build, instruction):
    with pytest.raises(BuildFailed) as caught:
        await build(f"FROM debian\nRUN false\n{instruction}")
    assert (caught.value.line, caught.value.exit_code) == (3, None)


@pytest.mark.parametrize(
    ("instructions", "cause"),
    [
        ("USER nobody-here\nRUN true", "no user 'nobody-here'"),
        ("\nCOPY --chown=nobody-here Dockerfile /", "nobody-here"),
        ("\nCOPY --from=debian /missing /", "/missing"),
        ("\nCOPY Dockerfile /etc/passwd/", "/etc/passwd"),
        ("\nWORKDIR /etc/passwd", "/etc/passwd"),
        ("\nEXPOSE http", "not a port"),
    ],
)
async def test_a_step_that_cannot_work_names_its_line(build, instructions, cause):
    with pytest.raises(BuildFailed, match=f"line 3: .*{cause}"):
        await build(f"FROM debian\n{instructions}")


async def test_bad_arguments(client, build, context):
    with pytest.raises(FileNotFoundError, match="Dockerfile"):
        await client.build_image(context, "name")
    with pytest.raises(ImageNotFound, match="line 1"):
        await build("FROM _missing")
    with pytest.raises(InvalidArgument, match="no stage"):
        await build("FROM debian\nRUN false", target="missing")
    with pytest.raises(InvalidArgument, match="bad name"):
        await client.build_image(context, "bad name")


async def test_cancelling_a_build_clears_up(node, client, build):
    async def is_running():
        return await client.list()

    async def is_clear():
        return not await client.list() and temporary_names(node) == before

    before = temporary_names(node)
    building = asyncio.create_task(build(f"FROM debian\nRUN sleep {FOREVER}"))
    await eventually(is_running, "the step has a sandbox")
    building.cancel()
    await eventually(is_clear, "the sandbox and the names have gone")


def test_an_interrupt_cancels_a_blocking_build(node, context, name):
    def interrupt_once_running(*_):
        if watcher.list():
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.05)

    (context / "Dockerfile").write_text(f"FROM debian\nRUN sleep {FOREVER}")
    with sync.DSecClient(node.endpoint) as client, sync.DSecClient(node.endpoint) as watcher:
        handler = signal.signal(signal.SIGALRM, interrupt_once_running)
        timer = signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            with pytest.raises(KeyboardInterrupt):
                client.build_image(context, name)
        finally:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, *timer)
        wait_until(lambda: not watcher.list(), "the sandbox has gone")


def test_the_command_line_builds_a_file_saved_on_windows(node, context, name):
    text = f"\ufefffrom debian as one\narg V\nrun echo $V \\ \n# why\n\t{name} | tee /v\nfrom _no\n"
    (context / "other").write_bytes(text.replace("\n", "\r\n").encode())
    argv = ["image", "build", context, name, "-f", context / "other", "--target", "one"]
    argv += ["--build-arg", "V=a=b"]
    built = node.cli(*argv)
    assert built.stdout.startswith(f"built {name}") and f"a=b {name}\n" in built.stderr
    assert node.cli("run", name, "--", "cat", "/v").stdout == f"a=b {name}\n"
    assert "cached" in node.cli(*argv).stderr
    assert "cached" not in node.cli(*argv, "--no-cache").stderr

    assert not any(name.startswith("_") for name in names(node))
    node.cli("image", "gc")
    assert any(name.startswith("_build/") for name in names(node, "--all"))
    node.cli("image", "gc", "--build-cache")
    assert not any(name.startswith("_build/") for name in names(node, "--all"))
    assert node.cli("run", name, "--", "cat", "/v").stdout == f"a=b {name}\n"


def test_the_command_line_reports_a_failure_and_obeys_ctrl_c(node, context, name):
    (context / "Dockerfile").write_text("FROM debian\nRUN exit 7")
    assert "line 2: RUN exited with 7" in node.cli("image", "build", context, name, expect=1).stderr

    (context / "Dockerfile").write_text(f"FROM debian\nRUN echo up; sleep {FOREVER}")
    argv, env = [binary(), "image", "build", context, name], environment()
    env["DSEC_ENDPOINT"] = node.endpoint
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE) as building:
        assert b"up\n" in iter(building.stderr.readline, b"")
        building.send_signal(signal.SIGINT)
        assert building.wait(PATIENCE_S) == 1
    assert node.cli("ps", "--quiet").stdout == ""
