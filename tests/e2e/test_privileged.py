"""`privileged`: root in a microVM is the real one, Docker runs, and the walls outside hold."""

import pytest
from harness import processes
from harness.inside import sh, succeeds
from harness.network import ECHO, INDEX, OTHER, assert_reach
from harness.stores import import_layer
from harness.swap import processes_of
from harness.timing import eventually

from libdsec import InvalidArgument, SandboxLost

pytestmark = [pytest.mark.microvm, pytest.mark.lab]

# The layer is unpacked, so no package has chosen an iptables.
START_DOCKER = """
for name in iptables ip6tables; do ln -s $name-nft /usr/sbin/$name; done
dockerd &>/var/log/dockerd &
until docker info &>/dev/null; do kill -0 $! || { cat /var/log/dockerd >&2; exit 1; }; sleep 1; done
"""
DOCKERFILE = """
FROM scratch
COPY busybox /bin/
RUN ["/bin/busybox", "--install", "/bin"]
CMD ["sh", "-c", "n=0; while read step </talk/in; do n=$((n + step)); echo $n >/talk/out; done"]
"""
COMPOSE = """
version: "3"
services:
  main:
    image: counter
    privileged: true
    command: sh -c 'mount -t tmpfs none /bin && echo mounted'
"""


@pytest.fixture
def node(networked_node):
    return networked_node


@pytest.fixture
def launch(launchers):
    return lambda *args, **keywords: launchers["microvm"](*args, **{"privileged": True} | keywords)


@pytest.mark.lab_ci
async def test_root_is_the_real_one_and_only_where_that_is_asked_for(node, create):
    vm, plain = await create(), await create(privileged=False)
    assert [(await each.info()).privileged for each in (vm, plain)] == [True, False]
    assert (await sh(vm, "cat /proc/self/uid_map")).split() == ["0", "0", str(2**32 - 1)]
    for script in (
        "mount -t tmpfs none /mnt",
        "echo 1 >/proc/sys/net/ipv4/ip_forward",
        "mkdir /sys/fs/cgroup/mine",
        "mknod /zero c 1 5 && head -c 1 /zero",
        "unshare --user --map-root-user --pid --fork --mount-proc true",
    ):
        assert [await succeeds(each, script) for each in (vm, plain)] == [True, False], script
    assert not await succeeds(vm, "su nobody -s /bin/sh -c 'mount -t tmpfs none /mnt'")
    assert await sh(vm, "stat -f -c %T /var/lib/docker; cat /sys/fs/cgroup/memory.max") == (
        f"ext2/ext3\n{512 << 20}"
    )
    async with vm.session() as shell:
        await shell.run_shell("cd /etc; kill -9 -1")
        assert (await shell.run_shell("pwd")).text == "/etc\n"
    for pid in processes_of(node, vm):
        assert int(processes.status(pid)["CapPrm"], 16) == 0


async def test_a_pack_has_the_owners_that_root_gave_and_no_data_root(create):
    vm = await create()
    await sh(vm, "touch /a /b /var/lib/docker/layer; chown 1000:70000 /b")
    packed = await create(await vm.pack_diff("from-privileged"), privileged=False)
    assert await sh(packed, "stat -c %u:%g /a /b; ls /var/lib/docker") == "0:0\n1000:70000"

    await sh(packed, "echo kept >/var/lib/docker/of-the-image")
    again = await create(await packed.pack_diff("with-a-data-root"))
    assert await sh(again, "cat /var/lib/docker/of-the-image") == "kept"


async def test_the_disk_and_memory_limits_bind_root(create):
    vm = await create(disk_limit_mb=64)
    await sh(vm, "fallocate -l 40M /var/lib/docker/first")
    for place in "/var/lib/docker", "/root":
        assert not await succeeds(vm, f"fallocate -l 40M {place}/second")
        await sh(vm, f"rm {place}/second")
    assert (await vm.run(["tail", "/dev/zero"])).status == "out_of_memory"
    assert await sh(vm, "echo unharmed") == "unharmed"


async def test_network_rules_bind_root(internet, create):
    vm = await create(network_rules={INDEX: True})
    await assert_reach(vm, open=[f"tcp {INDEX}"], closed=[f"tcp {OTHER}", f"udp {OTHER}"])


@pytest.mark.parametrize(
    "key",
    [
        pytest.param("b", id="reboot"),
        pytest.param("o", id="power off"),
        pytest.param("c", id="hang", marks=pytest.mark.slow),
    ],
)
async def test_a_guest_that_its_root_shuts_down_is_the_workloads_loss(create, key):
    vm = await create()
    await sh(vm, "echo 0 >/proc/sys/kernel/panic")
    for script in f"echo {key} >/proc/sysrq-trigger; sleep 60", "true":
        with pytest.raises(SandboxLost) as lost:
            await vm.run_shell(script, timeout=30)
        assert lost.value.blame == "workload"


async def test_commands_run_although_root_has_removed_their_cgroups(create):
    vm = await create()
    await sh(vm, "true")
    async with vm.session() as shell:
        await shell.run_shell("rmdir /sys/fs/cgroup/*/")
    assert [await sh(vm, "echo runs") for _ in range(2)] == ["runs"] * 2


async def test_nothing_can_be_protected_from_it(create):
    with pytest.raises(InvalidArgument, match="no path can be protected"):
        await create(protected_paths=["/etc"])


@pytest.mark.slow
async def test_docker_builds_and_its_container_goes_on_after_a_pause_and_in_a_fork(
    node, internet, create
):
    async def add(vm, step):
        return int(await sh(vm, f"echo {step} >/talk/in; cat /talk/out"))

    import_layer(node, "docker")
    vm = await create(toolkits=["docker"], network_rules={INDEX: True})
    await vm.write_file("/task/Dockerfile", DOCKERFILE)
    await vm.write_file("/task/docker-compose.yml", COMPOSE)
    await sh(vm, START_DOCKER)
    assert await sh(vm, "docker info --format '{{.Driver}}'") == "overlay2"
    await sh(vm, "cp /bin/busybox /task; docker build --tag counter /task")
    await sh(vm, "mkdir /talk; mkfifo /talk/in /talk/out")
    await sh(vm, "docker run --detach --name counter --memory 64m --volume /talk:/talk counter")
    assert await add(vm, 1) == 1

    await vm.pause()
    assert await add(vm, 1) == 2
    [clone] = await vm.fork(1)
    async with clone:
        assert [await add(vm, 10), await add(clone, 20)] == [12, 22]

        def echoes(host):
            ask = f"(echo hello; sleep 1) | nc -w 5 {host} {ECHO} | grep hello"
            return succeeds(clone, f"docker exec counter sh -c '{ask}'")

        await eventually(lambda: echoes(INDEX), "the clone's container reaches what is allowed")
        assert not await echoes(OTHER)
    assert "mounted" in await sh(vm, "docker-compose run -T main", cwd="/task")
