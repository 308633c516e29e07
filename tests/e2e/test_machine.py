"""Inside, it is a normal Linux machine, for root and for other users."""

import pytest
from harness.inside import python, sh

either_user = pytest.mark.parametrize("user", ["root", "nobody"])


@pytest.mark.lab
async def test_a_new_user_with_su_and_sudo(sandbox):
    await sh(sandbox, "adduser --disabled-password --gecos '' dev; adduser dev tty")
    assert await sh(sandbox, "su - dev -c 'echo $(id -un) $PWD'") == "dev /home/dev"
    assert await sh(sandbox, "echo $HOME; id -Gn | grep -ow tty", user="dev") == "/home/dev\ntty"
    assert (await sandbox.run(["sudo", "-n", "true"], user="dev")).exit_code == 1

    await sandbox.write_file("/etc/sudoers.d/dev", "dev ALL=(ALL) NOPASSWD: ALL\n", mode=0o440)
    result = await sandbox.run(["sudo", "-n", "id", "-u"], user="dev")
    assert (result.stdout, result.stderr) == (b"0\n", b"")


async def test_a_package_is_built_installed_and_removed(sandbox):
    control = "Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: dsec\nDescription: test\n"
    await sandbox.write_file("/greet/DEBIAN/control", control)
    postinst = "#!/bin/sh\nadduser --system --quiet greeter\n"
    await sandbox.write_file("/greet/DEBIAN/postinst", postinst, mode=0o755)
    await sandbox.write_file("/greet/usr/bin/greet", "#!/bin/sh\necho hello\n", mode=0o755)

    await sh(sandbox, "dpkg-deb --build /greet /tmp/greet.deb; dpkg -i /tmp/greet.deb")
    assert await sh(sandbox, "greet", user="greeter") == "hello"
    await sh(sandbox, "apt-get purge --yes greet")
    assert (await sandbox.run(["greet"])).exit_code == 127


@either_user
async def test_git_and_make(sandbox, user):
    script = """
        git init --quiet first; cd first
        printf 'all: a b\\na b:\\n\\techo $@ >$@\\n' >Makefile
        git add .; git -c user.name=t -c user.email=t@localhost commit --quiet -m first
        git clone --quiet . ../second; cd ../second
        make --silent -j2; git fsck 2>/dev/null; git status --short
    """
    assert await sh(sandbox, script, user=user, cwd="/tmp") == "?? a\n?? b"


@either_user
async def test_multiprocessing(sandbox, user):
    code = "import multiprocessing; print(multiprocessing.Pool(2).map(abs, [-1, -2]))"
    assert await python(sandbox, code, user=user) == "[1, 2]"


@either_user
async def test_pseudo_terminals(sandbox, user):
    script = "script --quiet --return --command 'stat -c %U $(tty); echo hi >/dev/tty' /dev/null"
    assert (await sh(sandbox, script, user=user, env={"SHELL": "/bin/sh"})).split() == [user, "hi"]


@either_user
async def test_standard_streams_can_be_reopened(sandbox, user):
    script = "cat /dev/stdin >/dev/stdout; cat <(echo err) >/dev/stderr"
    result = await sandbox.run_shell(script, stdin="in", user=user)
    assert (result.stdout, result.stderr) == (b"in", b"err\n")


@either_user
async def test_no_signal_is_ignored_or_blocked(sandbox, user):
    result = await sandbox.run(["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"], user=user)
    assert result.text.split() == ["SigBlk:", "0" * 16, "SigIgn:", "0" * 16]
    assert await sh(sandbox, "yes | head -1; echo ${PIPESTATUS[0]}", user=user) == "y\n141"


@either_user
async def test_the_usual_process_settings(sandbox, user):
    assert await sh(sandbox, "umask; nice; stat -c %a / /tmp /dev/shm", user=user) == "\n".join(
        ["0022", "0", "755", "1777", "1777"]
    )
    assert int(await sh(sandbox, "ulimit -n", user=user)) >= 1024


@either_user
async def test_the_usual_devices(sandbox, user):
    script = "echo >/dev/null; head -qc 4 /dev/zero /dev/random /dev/urandom | wc -c"
    assert await sh(sandbox, script, user=user) == "12"


async def test_its_own_names_resolve_without_dns(sandbox):
    script = "hostname; getent -s files ahostsv4 localhost $(hostname) | cut -d. -f1 | sort -u"
    assert await sh(sandbox, script) == "sandbox\n127"
    lookup = "import socket; print(socket.gethostbyname(socket.gethostname()))"
    assert (await python(sandbox, lookup)).startswith("127.")


async def test_two_sandboxes_listen_on_one_port(create):
    fetch = """
        import time, urllib.request
        while True:
            try:
                print(urllib.request.urlopen("http://localhost:8000/name").read().decode())
                break
            except OSError:
                time.sleep(0.05)
    """
    sandboxes = {name: await create(workdir="/site") for name in ("first", "second")}
    for name, sandbox in sandboxes.items():
        await sh(sandbox, f"echo {name} >name; python3 -m http.server 8000 &")
    for name, sandbox in sandboxes.items():
        assert await python(sandbox, fetch) == name


async def test_root_binds_a_low_port(sandbox):
    bind = "import socket; print(socket.create_server(('', 80)).getsockname()[1])"
    assert await python(sandbox, bind) == "80"


@pytest.mark.lab
async def test_the_images_files_can_be_changed_like_any_others(sandbox):
    # `mv` would hide a refused rename by copying.
    code = """
        import os
        names = os.listdir("/etc/apt")
        os.rename("/etc/apt", "/opt/apt")
        assert sorted(os.listdir("/opt/apt")) == sorted(names) and not os.path.exists("/etc/apt")

        before = os.stat("/etc/passwd")
        os.link("/etc/passwd", "/tmp/passwd")
        os.chown("/etc/passwd", 1234, 77)
        after = os.stat("/tmp/passwd")
        assert (after.st_dev, after.st_ino, after.st_uid) == (before.st_dev, before.st_ino, 1234)
        assert after.st_dev == os.stat("/").st_dev
    """
    await python(sandbox, code)
    assert (
        await sh(sandbox, "rm -r /usr/share/perl5; mkdir /usr/share/perl5; ls /usr/share/perl5")
        == ""
    )


async def test_attributes_locks_and_file_capabilities(sandbox):
    script = """
        cp /bin/cat reader; setcap cap_dac_override+ep reader
        setfattr -n user.note -v kept reader; getfattr --only-values -n user.note reader
        flock reader flock --nonblock reader true || echo ' locked'
    """
    assert await sh(sandbox, script, cwd="/tmp") == "kept locked"
    assert (await sh(sandbox, "/tmp/reader /etc/shadow", user="nobody")).startswith("root:")


async def test_a_debugger_can_trace_its_child(sandbox):
    code = """
        import ctypes, os, signal
        if (child := os.fork()) == 0:
            os._exit(ctypes.CDLL(None).ptrace(0, 0, None, None) or os.kill(os.getpid(), 10) or 0)
        print(os.WIFSTOPPED(os.waitpid(child, 0)[1]))
        os.kill(child, signal.SIGKILL)
    """
    assert await python(sandbox, code) == "True"


async def test_ids_go_far_past_16_bits(sandbox):
    script = """
        cd /tmp; echo hi >f; tar --owner=200001 -cf a.tar f; tar -xf a.tar; stat -c %u f
        useradd -l -u 100500 dev 2>/dev/null; su dev -c 'id -u'
    """
    assert await sh(sandbox, script) == "200001\n100500"


async def test_an_image_keeps_such_ids_and_may_run_as_one(build):
    sandbox = await build("FROM debian\nRUN touch /own && chown 200001:70000 /own\nUSER 200001")
    assert await sh(sandbox, "id -u; stat -c %u:%g /own; echo >/own") == "200001\n200001:70000"


async def test_any_user_may_listen_on_port_80(sandbox):
    code = "import socket; print(socket.create_server(('', 80)).getsockname()[1])"
    assert await python(sandbox, code, user="nobody") == "80"


@pytest.mark.lab
async def test_mknod_succeeds_and_reaches_no_new_device(sandbox):
    script = """
        cd /tmp; mknod null c 1 3; echo x >null
        tar -C / -cf a.tar dev/null; tar -xf a.tar
        mknod zero c 1 5; head -c1 zero 2>/dev/null | wc -c; find . -type c -o -type b
    """
    assert await sh(sandbox, script) == "0"


@pytest.mark.containers_only
async def test_a_sandbox_does_not_inherit_its_nodes_priority(new_node, launch):
    node = new_node()
    node.argv[:0] = "nice", "--adjustment=-3"
    async with node.start().client() as client, await launch(client) as sandbox:
        assert await sh(sandbox, "nice") == "0"
