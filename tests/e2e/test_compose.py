"""What the keys of a Compose file mean."""

import os

import pytest
from harness.groups import PRELUDE, fetch
from harness.inside import sh, succeeds
from harness.node import binary, run
from harness.timing import FOREVER

from libdsec import BuildFailed, DSecWarning, ImageNotFound, InvalidArgument, Unsupported


async def variables(sandbox, names):
    return (await sh(sandbox, "".join(f'echo "${{{name}-unset}}";' for name in names))).split("\n")


async def test_variables_come_from_the_caller_then_the_process_then_dotenv(up, monkeypatch):
    monkeypatch.setenv("B", "process")
    monkeypatch.setenv("C", "process")
    text = """
        services:
          app:
            <<: *idle
            env_file: [app.env, {path: absent.env, required: false}]
            environment:
              {A: , B: , C: "${C}", D: "${NONE:-usual} $$x", E: 1.0, F: True, G: own, H: }
    """
    files = {".env": "A=file\nB=file\nC=file", "app.env": "G=file\nI='${A}'\nJ=${A}-${E}"}
    group = await up(text, files, env={"C": "caller"})
    expected = [
        "file",
        "process",
        "caller",
        "usual $x",
        "1",
        "true",
        "own",
        "unset",
        "${A}",
        "file-1",
    ]
    assert await variables(group["app"], "ABCDEFGHIJ") == expected


async def test_a_later_file_goes_over_an_earlier_one(client, project, tmp_path):
    text = """
        services:
          app:
            <<: *idle
            environment: [A=1, B=1]
            tmpfs: [/first]
            mem_limit: 64m
            labels: {old: "1"}
            privileged: true
    """
    override = """
        services:
          app:
            environment: {B: 2}
            tmpfs: /second
            labels: !override {new: "2"}
            privileged: !reset
    """
    project(text, {"compose.override.yaml": override})
    last = {"services": {"app": {"deploy": {"resources": {"limits": {"memory": "0.125g"}}}}}}
    async with await client.run_compose([tmp_path, last]) as group:
        info = await group["app"].info()
        assert (info.memory_limit_mb, info.labels) == (128, {"new": "2"})
        assert await variables(group["app"], "AB") == ["1", "2"]
        assert await sh(group["app"], "stat -fc %T /first /second") == "tmpfs\ntmpfs"


async def test_what_is_extended_or_included_keeps_its_own_folder(up):
    text = """
        include: [other/compose.yaml]
        services:
          app: {extends: {file: base/common.yaml, service: base}, environment: [B=app]}
          twin: {extends: app, depends_on: [db]}
    """
    service = "{image: debian, volumes: [./note:/note], environment: {A: '${WHO:-base}', B: base}}"
    files = {
        "base/common.yaml": f"services: {{base: {service}}}",
        "base/note": "from base",
        "other/compose.yaml": f"services: {{db: {service}}}",
        "other/note": "from other",
        "other/.env": "WHO=other",
    }
    group = await up(text, files)
    assert await sh(group["twin"], "echo $A $B $(cat /note)") == "base app from base"
    assert await sh(group["db"], "echo $A $(cat /note)") == "other from other"


async def test_profiles_and_replicas_decide_what_runs(up):
    text = """
        services:
          app: {<<: *idle, depends_on: {debug: {required: false}}, links: ["web:site"]}
          web: {<<: *server, deploy: {replicas: 2}}
          debug: {<<: *idle, profiles: [tools]}
          unsafe: {<<: *idle, profiles: [never], privileged: true}
    """
    group = await up(text)
    assert set(group) == {"app", "web", "web-2"}
    assert await fetch(group["app"], "web-2") == ["web-2"]
    assert await sh(group["app"], "getent hosts site | wc -l") == "2"
    assert "debug" in await up(text, profiles=["tools"])


async def test_images_are_built_and_known_to_one_another(up):
    text = """
        services:
          base:
            image: only-here
            build: {context: base, args: [WORD], target: wanted, secrets: [token]}
          same: {image: "only-here:latest"}
          stored: {image: debian, pull_policy: missing, build: {dockerfile_inline: FROM absent}}
          child:
            build:
              additional_contexts: {parent: "service:base", extra: ./extra}
              dockerfile_inline: |
                FROM parent
                COPY --from=extra note /note
                CMD echo $$(cat /built /note) >/ran
        secrets: {token: {environment: TOKEN}}
    """
    dockerfile = """
        FROM debian AS wanted
        ARG WORD
        RUN --mount=type=secret,id=token echo $WORD $(wc -c </run/secrets/token) >/built
        FROM absent
    """
    files = {"base/Dockerfile": dockerfile, "extra/note": "extra"}
    group = await up(text, files, env={"WORD": "hello", "TOKEN": "abc"})
    assert await sh(group["same"], "cat /built") == "hello 3"
    await group["child"].wait()
    assert await sh(group["child"], "cat /ran") == "hello 3 extra"


async def test_a_bind_is_a_copy_that_the_services_share(up, tmp_path):
    text = """
        services:
          writer: {<<: *idle, volumes: [./src:/src, ./missing:/empty]}
          reader: {<<: *idle, volumes: ["./src/sub/file:/etc/file:ro", ./src/new/out:/out]}
    """
    (tmp_path / "src/sub").mkdir(parents=True)
    os.chown(tmp_path / "src/sub", 1234, 56)
    group = await up(text, {"src/sub/file": "old"})
    assert await sh(group["writer"], "stat -c %u:%g /src/sub; ls /empty") == "1234:56"
    await sh(group["writer"], "echo new >/src/sub/file")
    assert await sh(group["reader"], "cat /etc/file") == "new"
    assert not await succeeds(group["reader"], "echo >/etc/file")
    await sh(group["reader"], "touch /out/made")
    assert await sh(group["writer"], "ls /src/new/out") == "made"
    assert (tmp_path / "src/sub/file").read_text() == "old"
    assert not (tmp_path / "missing").exists()
    changed = await up(text, {"src/sub/file": "edited"})
    assert await sh(changed["reader"], "cat /etc/file") == "edited"


async def test_a_volume_starts_with_what_the_image_has_there(up):
    text = """
        services:
          db: {build: ., volumes: [data:/data, "bare:/seed:nocopy"], read_only: true}
          backup: {<<: *idle, volumes_from: ["db:ro"]}
        volumes: {data: , bare: }
    """
    dockerfile = """
        FROM debian
        RUN mkdir /data /seed /state && touch /data/a /seed/b
        RUN chown -R 70:71 /data && chmod 750 /data
        VOLUME /state
    """
    group = await up(text, {"Dockerfile": dockerfile})
    listing = await sh(group["db"], "touch /state/c; stat -c '%u:%g %a' /data /data/a; ls /seed")
    assert listing == "70:71 750\n70:71 644"
    assert not await succeeds(group["db"], "touch /file")
    assert await sh(group["backup"], "ls /state; ! touch /data/d") == "c"


async def test_configs_secrets_and_tmpfs(up):
    text = """
        services:
          app:
            <<: *idle
            configs: [{source: inline, target: /etc/app.conf, uid: "7", mode: 0440}, plain]
            secrets: [token]
            tmpfs: ["/run:size=1m,mode=700"]
            volumes: [{type: tmpfs, target: /cache}]
        configs: {inline: {content: "port=${PORT}"}, plain: {file: plain.txt}}
        secrets: {token: {environment: TOKEN}}
    """
    app = (await up(text, {"plain.txt": "plain"}, env={"PORT": "80", "TOKEN": "abc"}))["app"]
    assert await sh(app, "cat /etc/app.conf /plain /run/secrets/token") == "port=80plainabc"
    assert await sh(app, "stat -c '%u %a' /etc/app.conf /run") == "7 440\n0 700"
    assert not await succeeds(app, "head -c 2M /dev/zero >/run/file")
    assert not await succeeds(app, "cp /bin/true /cache && /cache/true")


@pytest.mark.lab
async def test_limits_and_settings_of_the_container(up):
    group = await up(f"""
        services:
          app:
            image: debian
            entrypoint: [sleep]
            command: ["{FOREVER}"]
            user: nobody
            group_add: [tty, "4321"]
            working_dir: /tmp
            hostname: box
            extra_hosts: ["mirror.test:10.1.2.3"]
            cpus: 0.5
            mem_limit: 0.25gb
            pids_limit: 77
            shm_size: 3m
            ulimits: {{nofile: {{soft: 100, hard: 200}}, stack: -1}}
            sysctls: [net.core.somaxconn=99]
            cap_drop: [ALL]
            cap_add: [CAP_CHOWN]
            security_opt: ["no-new-privileges:true"]
    """)
    info = await group["app"].info()
    assert (info.cpu_cores_limit, info.memory_limit_mb, info.pids_limit) == (0.5, 256, 77)
    script = """
        echo $(id -G) $PWD $(hostname) $(getent hosts mirror.test) $(df -k --output=size /dev/shm)
        echo $(ulimit -Sn) $(ulimit -Hn) $(ulimit -s) $(cat /proc/sys/net/core/somaxconn)
        echo $(grep -E 'CapBnd|NoNewPrivs' /proc/self/status | cut -f2)
    """
    assert (await sh(group["app"], script)).split("\n") == [
        "65534 5 4321 /tmp box 10.1.2.3 mirror.test 1K-blocks 3072",
        "100 200 unlimited 99",
        "0000000000000001 1",
    ]


@pytest.mark.parametrize(
    ("key", "warning"),
    [
        ("ports: ['8080:80']", "ports: no port of the node is opened"),
        ("mem_reservation: 1g", "mem_reservation: it is not in force"),
        ("environment: [A=$NOT_SET]", "the variable NOT_SET is not set"),
    ],
)
async def test_a_hint_that_is_not_in_force_is_a_warning(up, key, warning):
    with pytest.warns(DSecWarning, match=rf"compose.yaml:7:\d+: .*{warning}"):
        await up(f"services:\n  app: {{<<: *idle, {key}}}")


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("privileged: true", "privileged: it is unsafe"),
        ("cap_add: [SYS_ADMIN]", "cap_add: SYS_ADMIN: it is unsafe"),
        ("security_opt: [seccomp=unconfined]", "security_opt: .*allow_namespaces"),
        ("network_mode: host", "network_mode: .* unsafe"),
        ("pid: host", "pid: it is unsafe"),
        ("devices: [/dev/kvm]", "devices: it is unsafe"),
        ("volumes: [/var/run/docker.sock:/s]", "volumes: .* unsafe"),
        ("extra_hosts: [a:host-gateway]", "extra_hosts: host-gateway"),
        ("deploy: {resources: {reservations: {devices: [{count: 1}]}}}", "deploy.* GPU"),
        ("sysctls: {kernel.shmmax: 1}", "sysctls.kernel.shmmax"),
        ("dns: [192.0.2.53]", "dns: dsec cannot honour this key"),
        ("runtime: nvidia", "runtime: dsec cannot honour 'nvidia'"),
        ("platform: linux/arm64", "platform: .* cannot run here"),
    ],
)
async def test_a_key_that_cannot_be_honoured_is_refused_by_name(up, key, reason):
    with pytest.raises(Unsupported, match=rf"compose.yaml:7:\d+: services.app.{reason}"):
        await up(f"services:\n  app: {{<<: *idle, {key}}}")


def services(*lines):
    return "services:\n" + "".join(f"  {line}\n" for line in lines)


def many(pattern, count):
    return ", ".join(pattern.format(number) for number in range(count))


LAUGHS = "x-0: &a0 [x]\n" + "".join(
    f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}x]\n" for n in range(12)
)
MISTAKES = {
    "7:.* not YAML": services("app: {image: debian]"),
    "8:.* not YAML": services("app:", "\timage: debian"),
    "8:3: 'app' is already defined on line 7": services("app: *idle", "app: *idle"),
    "7:8: no anchor &other": services("app: *other"),
    "7:.* needs quotes": services("app: {command: [test, !, -e, x]}"),
    "7:.*app.imagee: Compose has no such key": services("app: {imagee: debian}"),
    "7:3: services.app: it needs an image or a build": services("app: {}"),
    "7:.*mem_limit: 'lots' is not a size": services("app: {<<: *idle, mem_limit: lots}"),
    "7:.*command: a quote is not closed": services("app: {image: debian, command: a 'b}"),
    "7:.* the variable TAG is required: set it": services("app: {image: 'a:${TAG:?set it}'}"),
    "7:.*depends_on.db: there is no service 'db'": services("app: {<<: *idle, depends_on: [db]}"),
    "8:.*b.depends_on.a: this is a cycle: a -> b -> a": services(
        "a: {<<: *idle, depends_on: [b]}", "b: {<<: *idle, depends_on: [a]}"
    ),
    "7:.* no profile of the service 'b' is active": services(
        "a: {<<: *idle, depends_on: [b]}", "b: {<<: *idle, profiles: [p]}"
    ),
    "7:.*extends: this is a cycle": services("a: {extends: a}"),
    "6:.*include: this is a cycle": "include: [compose.yaml]",
    "7:.* 'v' is not among the top-level volumes": services("a: {<<: *idle, volumes: ['v:/v']}"),
    "7:.* 'n' is not among the top-level networks": services("a: {<<: *idle, networks: [n]}"),
    "7:.*env_file: .*absent": services("a: {<<: *idle, env_file: absent}"),
    "7:3: service 'a': .*nobody-here": services("a: {<<: *idle, hostname: 'nobody-here!'}"),
    "6:.* at most 64 services": f"services: {{{many('s{}: *idle', 65)}}}",
    "7:.* at most 32 aliases": services(
        f"a: {{<<: *idle, networks: {{default: {{aliases: [{many('a{}', 33)}]}}}}}}"
    ),
    "7:.* at most 16 networks": services(f"a: {{<<: *idle, networks: [{many('n{}', 17)}]}}")
    + f"networks: {{{many('n{}: {{}}', 17)}}}",
    "7:.* at most 64 mounts": services(f"a: {{<<: *idle, tmpfs: [{many('/t{}', 60_000)}]}}"),
    "6:.* nested at most 64 deep": "x-deep: " + "[" * 100_000,
    r"\d+:.* expand to over the limit": LAUGHS,
}


@pytest.mark.parametrize("reason", MISTAKES)
async def test_a_mistake_is_named_with_its_file_and_place(up, reason):
    with pytest.raises(InvalidArgument, match=f"compose.yaml:{reason}"):
        await up(MISTAKES[reason])


async def test_a_failure_with_an_image_names_its_service(up):
    with pytest.raises(ImageNotFound, match=r"compose.yaml:7:3: service 'a': "):
        await up(services("a: {image: absent}"))
    with pytest.raises(BuildFailed, match=r"service 'a': Dockerfile line 2(.|\n)*no luck"):
        await up(services("a: {build: .}"), {"Dockerfile": "FROM debian\nRUN echo no luck; false"})


async def test_files_as_windows_saves_them_give_the_same_group(client, tmp_path, name):
    files = {
        ".env": "A=a\nB='two\nlines'\n",
        "app.env": "C=c # note\n",
        "base.yaml": "services:\n  base:\n    image: debian\n",
        "compose.yaml": PRELUDE
        + "services:\n  app:\n    extends: {file: base.yaml, service: base}\n"
        + "    env_file: app.env\n    environment:\n      D: |\n        $A\n        $B",
    }
    ids = set()
    for encoding, newline in ("utf-8", "\n"), ("utf-8-sig", "\r\n"):
        for file, text in files.items():
            (tmp_path / file).write_text(text, encoding, newline=newline)
        # Under one key, any difference between the two requests would be a conflict.
        group = await client.run_compose(tmp_path, key=name)
        ids.add(group.id)
    async with group:
        assert (len(ids), await sh(group["app"], 'echo "$C $D"')) == (1, "c a\ntwo\nlines")
    (tmp_path / "compose.yaml").write_text(files["compose.yaml"], "utf-16")
    with pytest.raises(InvalidArgument, match=r"compose.yaml:1: this is not UTF-8"):
        await client.run_compose(tmp_path)


def test_a_file_is_checked_without_a_node(project):
    path = project(services("a: {build: .}"), {"Dockerfile": "FROM debian"})
    assert run([binary(), "compose", "--check", path]).stderr == ""
    project(services("a: {build: .}"), {"Dockerfile": "FROM debian\nRUNN x"})
    assert "Dockerfile line 2" in run([binary(), "compose", "--check", path], expect=1).stderr
