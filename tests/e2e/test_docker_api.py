"""`dsec docker`, through docker-py."""

import io
import select
import socket
import stat
import time

import docker
import pytest
from docker.errors import APIError, BuildError, ImageNotFound, NotFound
from harness import docker_front, network, tars
from harness.docker_front import read, sh
from harness.timing import PATIENCE_S, wait_until


def test_its_socket_is_its_users_alone(daemon):
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == 0o600


def test_a_run_gives_its_streams_and_its_exit_code(daemon):
    script = "echo out; echo error >&2; exit 3"
    container = daemon.client.containers.run("debian", ["sh", "-c", script], detach=True)
    assert container.wait()["StatusCode"] == 3
    assert container.logs(stderr=False) == b"out\n"
    assert container.logs(stdout=False) == b"error\n"
    assert [each.id for each in daemon.client.containers.list(filters={"exited": 3}, all=True)] == [
        container.id
    ]


def test_a_removal_cuts_no_log_short(daemon):
    output = daemon.client.containers.run("debian", ["seq", "500000"], remove=True)
    assert output == b"".join(b"%d\n" % number for number in range(1, 500_001))


@pytest.mark.parametrize("command", ["sleep 1000", "tail -f /dev/null", "sh -c 'sleep infinity'"])
def test_a_container_that_only_waits_outlives_a_models_kill(daemon, command):
    container = daemon.client.containers.run("debian", command, detach=True)
    assert sh(container, "kill -9 -1; sleep 0.3; echo survived") == "survived"
    container.stop()
    assert container.wait()["StatusCode"] == 143


def test_with_an_init_it_does_not(daemon):
    container = daemon.sleeper(init=True)
    container.exec_run(["sh", "-c", "kill -9 -1"])
    assert container.wait()["StatusCode"] == 137


def test_mounts_in_memory_are_empty_at_each_start(daemon):
    script = "find /run/x /dev/shm -type f; touch /run/x/lock /dev/shm/lock /run/x/inner/kept"
    mounts = {"tmpfs": {"/run/x": ""}, "volumes": ["inner:/run/x/inner"]}
    container = daemon.client.containers.create("debian", ["sh", "-c", script], **mounts)
    for _ in range(2):
        container.start()
        container.wait()
    assert container.logs() == b"/run/x/inner/kept\n"


def test_files_last_from_before_the_first_start_to_after_the_last_stop(daemon):
    script = "cat /given >>/seen; exec sleep infinity"
    container = daemon.client.containers.create("debian", ["sh", "-c", script])
    container.put_archive("/", tars.content([tars.file("given", b"once\n")]))
    container.put_archive("/", tars.content([]))
    for runs in 1, 2:
        container.start()
        sh(container, f"until [ $(cat /seen 2>/dev/null | wc -l) = {runs} ]; do sleep 0.01; done")
        until_it_runs = "until [ $(cat /proc/$!/comm) = sleep ]; do sleep 0.01; done"
        sh(container, f"setsid sleep 1000 >/dev/null 2>&1 & {until_it_runs}")
        assert [row[-1] for row in container.top()["Processes"]].count("sleep 1000") == 1
        container.stop()
    assert read(container, "/seen") == b"once\nonce\n"
    with pytest.raises(APIError, match="not running"):
        container.exec_run("true")


def test_nothing_races_what_a_container_does_at_once(daemon):
    script = "n=0; while [ $n -lt 5000 ]; do n=$((n + 1)); done; echo >/ready; exec sleep infinity"
    container = daemon.client.containers.run("debian", ["sh", "-c", script], detach=True)
    assert container.exec_run("test -e /ready").exit_code == 0


def test_an_exec_has_its_user_its_folder_and_both_streams(daemon):
    script = 'id -un; echo "$PWD $WORD" >&2; exit 7'
    options = {"user": "nobody", "workdir": "/tmp", "environment": {"WORD": "x"}, "demux": True}
    assert daemon.sleeper().exec_run(["sh", "-c", script], **options) == (
        7,
        (b"nobody\n", b"/tmp x\n"),
    )


def test_an_exec_takes_input_and_loses_none_of_much_output(daemon):
    container, size = daemon.sleeper(), 40 << 20
    assert container.exec_run(["head", "-c", str(size), "/dev/zero"]) == (0, bytes(size))
    started = daemon.api.exec_create(container.id, ["wc", "-c"], stdin=True)
    with daemon.api.exec_start(started, socket=True) as stream:
        stream._sock.sendall(bytes(size))
        stream._sock.shutdown(socket.SHUT_WR)
        assert stream.read()[8:] == b"%d\n" % size


def test_an_exec_has_a_terminal_that_can_be_resized(daemon):
    command = ["sh", "-c", "echo ready; read line; stty size"]
    started = daemon.api.exec_create(daemon.sleeper().id, command, stdin=True, tty=True)
    with daemon.api.exec_start(started, socket=True, tty=True) as stream:
        assert stream.readline() == b"ready\r\n"
        daemon.api.exec_resize(started, height=33, width=99)
        stream._sock.sendall(b"\n")
        assert stream.read() == b"\r\n33 99\r\n"


def test_what_a_model_can_do_to_an_exec_is_an_exit_code(daemon):
    container = daemon.sleeper(mem_limit="64m")
    assert container.exec_run("no-such-program").exit_code == 127
    assert container.exec_run(["python3", "-c", "b'x' * (1 << 30)"]).exit_code == 137
    assert container.exec_run("true", workdir="/no/such/folder").exit_code in (126, 127)
    sh(container, "sed -i /nobody/d /etc/passwd")
    assert container.exec_run("true", user="nobody").exit_code == 126


def test_events_and_stats_tell_what_a_container_did(daemon):
    began, container = time.time() - 1, daemon.sleeper(mem_limit="128m")
    stats = container.stats(stream=False, one_shot=True)
    assert 0 < stats["memory_stats"]["usage"] < stats["memory_stats"]["limit"] == 128 << 20
    container.kill()
    container.remove()
    events = daemon.api.events(began, time.time(), {"container": container.id}, decode=True)
    assert [event["Action"] for event in events] == ["create", "start", "kill", "die", "destroy"]


def test_an_image_is_built_committed_and_removed(daemon):
    images, run = daemon.client.images, daemon.client.containers.run
    dockerfile = b'FROM debian\nRUN echo built >/note\nCMD ["cat", "/note"]'
    images.build(fileobj=io.BytesIO(dockerfile), tag="made:1")
    container = daemon.sleeper("made:1")
    sh(container, "echo committed >>/note")
    container.commit("made", "2", changes='CMD ["cat", "/note"]')
    assert (run("made:1"), run("made:2", remove=True)) == (b"built\n", b"built\ncommitted\n")
    with pytest.raises(APIError, match="being used"):
        images.remove("made:1")
    images.remove("made:2")
    with pytest.raises(ImageNotFound):
        images.get("made:2")
    with pytest.raises(BuildError, match="5"):
        images.build(fileobj=io.BytesIO(b"FROM debian\nRUN exit 5"))


def test_an_image_stays_when_its_tag_moves_on(daemon):
    def build(script):
        dockerfile = io.BytesIO(f"FROM debian\nRUN {script}".encode())
        return daemon.client.images.build(fileobj=dockerfile, tag="moving")

    first, _ = build("touch /first")
    container = daemon.sleeper("moving")
    _, lines = build("python3 -c 'print(chr(0x20AC) * 100000)'")
    assert "\u20ac" * 100_000 in "".join(line.get("stream", "") for line in lines)
    assert (container.image.id, container.image.tags) == (first.id, [])


def test_a_health_check_that_cannot_start_fails(daemon):
    check = {"test": ["CMD", "true"], "interval": 10**7, "retries": 2}
    container = daemon.sleeper(user="nobody", healthcheck=check)
    sh(container, "sed -i /nobody/d /etc/passwd", user="root")
    health = lambda: daemon.api.inspect_container(container.id)["State"]["Health"]  # noqa: E731
    wait_until(lambda: health()["Status"] == "unhealthy", "it is unhealthy")


def test_an_image_is_imported_saved_and_loaded(daemon):
    images, tar = daemon.client.images, tars.content([tars.file("note", b"small")])
    daemon.api.import_image_from_data(tar, "small", "1", changes=['CMD ["/absent"]'])
    saved = b"".join(images.get("small:1").save(named=True))
    images.remove("small:1")
    assert [image.tags for image in images.load(saved)] == [["small:1"]]
    container = daemon.client.containers.create("small:1")
    assert (container.attrs["Path"], read(container, "/note")) == ("/absent", b"small")


REFUSED = {
    "Privileged": {"privileged": True},
    "CapAdd=SYS_MODULE": {"cap_add": ["SYS_MODULE"]},
    "DeviceRequests": {"device_requests": [docker.types.DeviceRequest(count=-1)]},
    "PidMode": {"pid_mode": "host"},
    "host": {"network_mode": "host"},
    "SecurityOpt=seccomp=unconfined": {"security_opt": ["seccomp=unconfined"]},
    "udp": {"ports": {"53/udp": None}},
    "OomKillDisable": {"oom_kill_disable": True},
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(daemon, name):
    with pytest.raises(APIError, match=name) as refusal:
        daemon.client.containers.create("debian", "true", name="refused", **REFUSED[name])
    assert refusal.value.status_code == 400
    with pytest.raises(NotFound):
        daemon.client.containers.get("refused")


def test_sys_admin_allows_namespaces(daemon):
    command = "unshare --user --map-root-user true"
    assert daemon.sleeper().exec_run(command).exit_code != 0
    assert daemon.sleeper(cap_add=["SYS_ADMIN"]).exec_run(command).exit_code == 0


def reaches(container, host, port=network.ECHO):
    code = f"import socket; socket.create_connection(({host!r}, {port}), {PATIENCE_S / 4})"
    return container.exec_run(["python3", "-c", code]).exit_code == 0


def test_a_container_reaches_all_but_its_node_unless_it_asks_for_no_network(daemon):
    usual, cut_off = daemon.sleeper(network_mode=None), daemon.sleeper(network_mode="none")
    targets = "index.test", network.OTHER, network.NODE, "node.index.test"
    assert [reaches(usual, target) for target in targets] == [True, True, False, False]
    assert not any(reaches(cut_off, target) for target in targets)


def serve(container, port=8000):
    container.exec_run(["python3", "-m", "http.server", str(port)], detach=True)
    wait_until(lambda: reaches(container, "localhost", port), "it listens")


def test_containers_find_each_other_on_their_network_alone(daemon):
    inner = daemon.client.networks.create("inner", internal=True)
    daemon.client.networks.create("other")
    server, near = daemon.sleeper(name="server", network="inner"), daemon.sleeper(network="inner")
    far = daemon.sleeper(network="other")
    serve(server)
    assert reaches(near, "server", 8000)
    assert sh(server, "hostname -i") == sh(near, "getent hosts server").split()[0]
    assert not reaches(near, "index.test")
    assert not reaches(far, "server", 8000)
    inner.connect(far)
    assert reaches(far, "server", 8000)
    inner.disconnect(far)
    assert not reaches(far, "server", 8000)


def test_a_published_port_is_on_loopback_for_as_long_as_its_container_runs(daemon):
    container = daemon.sleeper(network_mode=None, ports={8000: None})
    serve(container)
    container.reload()
    [published] = container.ports["8000/tcp"]
    assert published["HostIp"] == "127.0.0.1"
    address = published["HostIp"], int(published["HostPort"])
    container.pause()
    with socket.create_connection(address, PATIENCE_S) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert select.select([connection], [], [], 0.2) == ([], [], [])
        container.unpause()
        assert connection.makefile().readline().startswith("HTTP/1.0 200")
    container.kill()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_a_create_is_refused_where_the_operator_forbids_the_network(site, new_node):
    node = new_node(**{"network.allowed": []}).start()
    with docker_front.daemon(site, node.endpoint) as daemon:
        with pytest.raises(APIError, match=r"network\.allowed") as refusal:
            daemon.sleeper(network_mode=None)
        assert refusal.value.status_code == 403
        assert sh(daemon.sleeper(network_mode="none"), "echo runs") == "runs"
