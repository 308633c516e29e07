"""Scores candidate programs against test cases. It needs a node with an image named "debian"."""

import asyncio

from libdsec import DSecClient, DSecFnCallArgs

CASES = {"1 2": "3", "-5 5": "0", "10 20 30": "60"}
CANDIDATES = {
    "right": "print(sum(map(int, input().split())))",
    "two terms only": "a, b = map(int, input().split()); print(a + b)",
    "endless": "while True: pass",
}


async def passes(client: DSecClient, code: str, stdin: str, expected: str) -> bool:
    # A DSecError is left to the trainer: a fault of the platform is not a wrong answer.
    result = await client.run_fncall(DSecFnCallArgs("debian", code, stdin=stdin), timeout=2)
    return result.exit_code == 0 and result.text.strip() == expected


async def reward(client: DSecClient, code: str) -> float:
    verdicts = await asyncio.gather(*(passes(client, code, *case) for case in CASES.items()))
    return sum(verdicts) / len(verdicts)


async def main() -> None:
    async with DSecClient() as client:
        for name, code in CANDIDATES.items():
            print(f"{name}: {await reward(client, code):.2f}")


if __name__ == "__main__":
    asyncio.run(main())
