"""Programs whose right rewards are known."""

import hashlib
import random
from dataclasses import dataclass
from functools import cache

from libdsec import Result

MIB = 2**20
#: The size of the file /data, of which each episode reads a piece that is seldom cached.
DATA_BYTES = 128 * MIB
PIECE_BYTES = 256 << 10

TIMEOUT_S = 0.6
MEMORY_MB = 64

# It takes a fifth of its timeout on an idle node. Its direct read comes from the disk.
TEST = """
import hashlib, mmap, os, sys, time
with open("/data", "rb") as data:
    data.seek({offset})
    piece = data.read({size})
with open("/copy", "wb") as copy:
    copy.write(piece)
back = mmap.mmap(-1, {size})
os.readv(os.open("/copy", os.O_RDONLY | os.O_DIRECT), [back])
while time.process_time() < 0.12:
    pass
sys.exit(hashlib.md5(back).hexdigest() != "{digest}")
"""

#: Each kind's share of the episodes.
KINDS = {"passed": 6, "failed": 2, "timed_out": 1, "out_of_memory": 1}


@dataclass(frozen=True)
class Episode:
    program: str
    reward: str


@cache
def data() -> bytes:
    return b"".join(random.Random(part).randbytes(MIB) for part in range(DATA_BYTES // MIB))


def draw(rng: random.Random) -> Episode:
    [reward] = rng.choices(list(KINDS), list(KINDS.values()))
    if reward == "timed_out":
        return Episode("while True: pass", reward)
    if reward == "out_of_memory":
        return Episode(f"b'x' * ({4 * MEMORY_MB} << 20)", reward)
    offset = rng.randrange(0, DATA_BYTES, PIECE_BYTES)
    piece = data()[offset : offset + PIECE_BYTES] if reward == "passed" else b""
    digest = hashlib.md5(piece).hexdigest()
    return Episode(TEST.format(offset=offset, size=PIECE_BYTES, digest=digest), reward)


def reward_of(result: Result) -> str:
    if result.status != "exited":
        return result.status
    # A program that fails for another reason than its checksum says so.
    return "crashed" if result.stderr else "failed" if result.exit_code else "passed"
