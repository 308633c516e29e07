"""A long chain of packs is merged, and shows the same files as one sandbox that did it all."""

import asyncio
import resource
import signal

import pytest
from harness import tars
from harness.inside import python, sh
from harness.stores import noise
from harness.timing import PATIENCE_S, eventually

from libdsec import DSecClient, DSecContainerRunArgs, Unavailable

# One generation's changes, which its seed and the tree decide. Most paths are the image's at first.
CHANGE = """
    import os, random, shutil
    random.seed(%d)
    def paths():
        found = ["/usr/share/perl", "/usr/share/dpkg"]
        for top in list(found):
            os.makedirs(top, exist_ok=True)
            for folder, folders, files in os.walk(top):
                found += [os.path.join(folder, name) for name in folders + files]
        return sorted(found)
    for _ in range(4):
        every = paths()
        folders = [path for path in every if os.path.isdir(path) and not os.path.islink(path)]
        folder, path = random.choice(folders), random.choice(every)
        new = os.path.join(folder, random.choice("abc"))
        try:
            match random.randrange(10):
                case 0: os.mkdir(new)
                case 1 | 2: os.rename(folder, random.choice(folders) + "/" + random.choice("abc"))
                case 3: os.rename(folder, folder + "x")
                case 4: os.unlink(path)
                case 5 if folder.count("/") > 4: shutil.rmtree(folder); os.mkdir(folder)
                case 6: os.symlink("nowhere", new)
                case 7: os.chmod(folder, 0o700); os.setxattr(folder, "user.n", random.randbytes(4))
                case _: open(new, "ab").write(random.randbytes(100))
        except OSError:
            pass
"""

DESCRIBE = """
    import hashlib, os, stat
    for folder, folders, files in os.walk("/usr/share"):
        folders[:] = sorted(n for n in folders if folder != "/usr/share" or n[:4] in "perl dpkg")
        for path in sorted(os.path.join(folder, name) for name in folders + files):
            s = os.lstat(path)
            names = os.listxattr(path, follow_symlinks=False)
            facts = [path, s.st_mode, s.st_uid, [os.getxattr(path, name) for name in names]]
            if stat.S_ISREG(s.st_mode):
                facts += [hashlib.md5(open(path, "rb").read()).hexdigest()]
            print(facts)
"""


def run(client, image, **options):
    return client.run_container(DSecContainerRunArgs(image, **options), PATIENCE_S)


async def next_generation(client, image, code, name="chain", **options):
    async with await run(client, image, **options) as sandbox:
        await python(sandbox, code)
        return await sandbox.pack_diff(name)


async def described(client, image):
    async with await run(client, image) as sandbox:
        return await python(sandbox, DESCRIBE)


@pytest.mark.parametrize("generations", [32, pytest.param(1000, marks=pytest.mark.slow)])
async def test_a_chain_stays_short_and_has_the_same_files(new_own_node, own_store, generations):
    node = new_own_node().start()
    async with node.client() as client, await run(client, "debian") as witness:
        image, depths, early = "debian", [], None
        for seed in range(generations):
            change = CHANGE % seed
            image, _ = await asyncio.gather(
                next_generation(client, image, change), python(witness, change)
            )
            depths.append(len(own_store.record(image)["layers"]))
            if seed == 6:
                # Its layers are merged, and lose their names, while it runs.
                early = await run(client, image), await python(witness, DESCRIBE)
            if len(depths) > 1 and depths[-1] < depths[-2]:
                assert await described(client, image) == await python(witness, DESCRIBE), seed
        assert max(depths) == 9
        assert await described(client, image) == await python(witness, DESCRIBE)
        assert await python(early[0], DESCRIBE) == early[1]


async def test_packs_of_one_parent_share_a_merge_that_spares_large_layers(new_own_node, own_store):
    node = new_own_node().start()
    toolkit = tars.write(own_store.path.parent / "toolkit.tar", [tars.file("opt/tool", b"tool")])
    node.cli("image", "import", toolkit, "toolkit")
    async with node.client() as client:
        image = await next_generation(client, "debian", "open('/large', 'w').write('x' * 2**23)")
        large = own_store.digest(image)
        for number in range(20):
            code = f"open('/{number}', 'w').write('{number}')"
            image = await next_generation(client, image, code, toolkits=["toolkit"])
            while number == 19 and len(own_store.record(image)["layers"]) < 10:
                image = await next_generation(client, image, "open('/more', 'a').write('x')")
        for name in "ab":
            await next_generation(client, image, f"open('/{name}', 'w')", name)
        a, b = ([it["digest"] for it in own_store.record(name)["layers"]] for name in "ab")
        assert a[:-1] == b[:-1] and len(a) < 10
        assert {own_store.digest("debian"), large, own_store.digest("toolkit")} < set(a)
        async with await run(client, "a") as sandbox:
            assert await sh(sandbox, "cat /0 /19 /opt/tool; wc -c </large") == f"019tool{2**23}"


async def test_an_engine_that_is_killed_in_a_merge_loses_nothing(new_own_node, own_store):
    node = new_own_node().start()
    async with node.client() as client:
        image = "debian"
        for number in range(8):
            async with await run(client, image) as sandbox:
                await sandbox.write_file(f"/part{number}", noise(number, 3 << 20))
                image = await sandbox.pack_diff("chain")
        sandbox, before = await run(client, image), own_store.record(image)
        sums = await sh(sandbox, "touch /part8; md5sum /part?")

        # The kernel kills it when it has written half of the merged layer.
        resource.prlimit(node.engine, resource.RLIMIT_CORE, (0, 0))
        resource.prlimit(node.engine, resource.RLIMIT_FSIZE, (12 << 20,) * 2)
        async with DSecClient(node.endpoint, retry_timeout=0) as impatient:
            attached = await impatient.attach(sandbox.id)
            with pytest.raises(Unavailable):
                await attached.pack_diff("chain")
        await eventually(lambda: f'"signal":{signal.SIGXFSZ}' in node.log(), "it has died of that")
        assert own_store.record(image) == before

        await sandbox.pack_diff("chain")
        assert len(own_store.record(image)["layers"]) == 3
        async with await run(client, image) as later:
            assert await sh(later, "md5sum /part?") == sums
