"""Output is exact bytes, up to a cap."""

import pytest
from harness.processes import peak_memory_mb
from harness.timing import scaled

from libdsec import KeyConflict

MIB = 1 << 20


@pytest.mark.parametrize(
    ("escaped", "exact"),
    [
        (r"A\377\000B", b"A\xff\0B"),
        (r"\n\nx\r\n\n7", b"\n\nx\r\n\n7"),
        (r"\033[31m \t", b"\x1b[31m \t"),
        (r"\342\202", b"\xe2\x82"),
        ("", b""),
    ],
)
async def test_bytes_are_not_touched(sandbox, escaped, exact):
    result = await sandbox.run_shell(f"printf '{escaped}'; printf '{escaped}!' >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == (exact, exact + b"!", 3)
    assert result.text == exact.decode(errors="replace")


async def test_long_output_is_whole(sandbox):
    result = await sandbox.run(["seq", "1", "300000"])
    assert (len(result.stdout), result.truncated) == (1_988_895, False)
    assert result.stdout.split() == [b"%d" % n for n in range(1, 300_001)]


async def test_both_streams_may_be_long_at_once(sandbox):
    result = await sandbox.run_shell("seq 200000 >&2 & seq 200000; wait")
    assert result.stdout == result.stderr
    assert result.stdout.endswith(b"\n200000\n")


async def test_a_flood_is_capped_in_flat_memory(node, sandbox):
    watched = [node.engine, *node.agents()]
    before_mb = [peak_memory_mb(pid) for pid in watched]
    flood = "head -c 1G /dev/zero; echo done >&2; exit 5"
    result = await sandbox.run_shell(flood, timeout=scaled(120))

    assert (result.exit_code, result.stderr, result.truncated) == (5, b"done\n", True)
    assert len(result.stdout) == 10 * MIB
    assert max(peak_memory_mb(pid) - mb for pid, mb in zip(watched, before_mb, strict=True)) < 48


@pytest.mark.parametrize(
    ("cap", "kept"), [(0, b""), (4, b"0189"), (8, b"01236789"), (10, b"0123456789")]
)
async def test_the_cap_keeps_the_head_and_the_tail_of_each_stream(sandbox, cap, kept):
    out = await sandbox.run_shell("printf 0123456789", max_output_bytes=cap)
    err = await sandbox.run_shell("printf 0123456789 >&2", max_output_bytes=cap)
    assert (out.stdout, out.truncated) == (err.stderr, err.truncated) == (kept, cap < 10)


async def test_the_cap_can_be_raised(sandbox):
    result = await sandbox.run(["head", "-c", "20M", "/dev/zero"], max_output_bytes=20 * MIB)
    assert (len(result.stdout), result.truncated) == (20 * MIB, False)


async def test_a_killed_command_keeps_what_it_wrote(sandbox):
    result = await sandbox.run_shell("echo out; echo err >&2; kill -9 $$")
    assert (result.stdout, result.stderr) == (b"out\n", b"err\n")


ALTERNATING = "for n in $(seq 500); do echo o$n; echo e$n >&2; done; echo end >/dev/stderr"


async def test_merged_output_is_in_the_order_written(sandbox):
    expected = "".join(f"o{n}\ne{n}\n" for n in range(1, 501)) + "end\n"
    async with sandbox.session() as session:
        results = [
            await sandbox.run(["sh", "-c", ALTERNATING], merge_output=True),
            await sandbox.run_shell(ALTERNATING, stdin="", merge_output=True),
            await (await sandbox.start(ALTERNATING, merge_output=True)).wait(),
            await session.run_shell(ALTERNATING, merge_output=True),
        ]
        assert (await session.run_shell("echo apart >&2")).stderr == b"apart\n"
    assert [(result.text, result.stderr) for result in results] == [(expected, b"")] * 4
    steps = (await sandbox.trajectory())[-5:]
    assert [step.merge_output for step in steps] == [True] * 4 + [False]
    assert [step.result for step in steps[:4]] == results


async def test_merged_output_has_one_cap_and_dsecs_own_messages(sandbox):
    result = await sandbox.run_shell(
        "printf abc >&2; printf def", max_output_bytes=4, merge_output=True
    )
    assert (result.stdout, result.truncated) == (b"abef", True)
    missing = await sandbox.run(["no-such-program"], merge_output=True)
    assert (missing.exit_code, missing.stderr) == (127, b"")
    assert missing.text.startswith("dsec: no-such-program")


@pytest.mark.containers_only
async def test_merging_is_part_of_a_keys_request(node, sandbox):
    argv = ["sh", "-c", "echo a >&2; echo b"]
    await sandbox.run(argv, key="k", merge_output=True)
    with pytest.raises(KeyConflict):
        await sandbox.run(argv, key="k")
    for options in [], ["--key", "k"]:
        assert (
            node.cli("exec", "--merge-output", *options, sandbox.id, "--", *argv).stdout == "a\nb\n"
        )
