"""Scores generated CUDA kernels for correctness and speed.

It needs a node with a GPU, and an image that has `nvcc`: python gpu_kernel.py [IMAGE]
"""

import array
import asyncio
import random
import sys

from libdsec import DSecClient, DSecFnCallArgs

COUNT = 1 << 20
SIGNATURE = "__global__ void add(const float *a, const float *b, float *sum, int count)"
INDEX = "int i = blockIdx.x * blockDim.x + threadIdx.x;"

REFERENCE = f"{SIGNATURE} {{ {INDEX} if (i < count) sum[i] = a[i] + b[i]; }}"
CANDIDATES = {
    "right": REFERENCE,
    "wrong": REFERENCE.replace("a[i] + b[i]", "a[i] - b[i]"),
    "crashes": REFERENCE.replace("sum[i]", "((volatile float *)8)[i]"),
    "does not compile": REFERENCE.replace(";", ""),
}

# It writes the sums to a file, and prints the best of ten times.
HARNESS = """
#include <chrono>
#include <cstdio>
#include <vector>

int main() {
    int count = %d;
    size_t bytes = count * sizeof(float);
    std::vector<float> host(2 * count);
    float *a, *b, *sum;
    if (fread(host.data(), bytes, 2, stdin) != 2) return 1;
    if (cudaMalloc(&a, 2 * bytes) || cudaMalloc(&sum, bytes)) return 1;
    cudaMemcpy(a, host.data(), 2 * bytes, cudaMemcpyHostToDevice);
    b = a + count;

    void *arguments[] = {&a, &b, &sum, &count};
    double best = 1e9;
    for (int turn = 0; turn < 10; turn++) {
        auto start = std::chrono::steady_clock::now();
        if (cudaLaunchKernel(add, count / 256, 256, arguments) || cudaDeviceSynchronize()) return 1;
        std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        if (taken.count() < best) best = taken.count();
    }
    cudaMemcpy(host.data(), sum, bytes, cudaMemcpyDeviceToHost);
    fwrite(host.data(), bytes, 1, fopen("sums", "wb"));
    printf("%%.9f\\n", best);
}
"""


async def measure(client: DSecClient, image: str, kernel: str) -> float | None:
    """The kernel's time in seconds, if it is right. A failed GPU raises, and is not scored."""
    terms = array.array("f", random.choices(range(1000), k=2 * COUNT))
    args = DSecFnCallArgs(
        image,
        kernel + HARNESS % COUNT,
        language="cuda",
        stdin=terms.tobytes(),
        fetch_files=["sums"],
        gpus=1,
        gpu_exclusive=True,
    )
    result = await client.run_fncall(args, timeout=10)
    # The right answer never enters the sandbox.
    sums = array.array("f", (a + b for a, b in zip(terms[:COUNT], terms[COUNT:], strict=True)))
    if result.exit_code != 0 or result.files.get("sums") != sums.tobytes():
        return None
    try:
        return float(result.text)
    except ValueError:
        return None


async def reward(client: DSecClient, image: str, kernel: str) -> float:
    """0 if it is wrong. Otherwise 1, and up to 1 more for its speed beside the reference."""
    own, reference = await asyncio.gather(*(measure(client, image, k) for k in (kernel, REFERENCE)))
    if reference is None:
        raise RuntimeError(f"the reference kernel does not run in {image}")
    return 1 + reference / (reference + own) if own is not None and own > 0 else 0


async def main(image: str = "nvidia/cuda:12.6.3-devel-ubuntu24.04") -> None:
    async with DSecClient() as client:
        for name, kernel in CANDIDATES.items():
            print(f"{name}: {await reward(client, image, kernel):.2f}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
