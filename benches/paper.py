"""Simulates the report's cluster, and rewrites the end of docs/paper.md."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benches.markdown import rewrite, table

CONTAINERS = "--set workload.container."
VARIATIONS = {
    "As assumed": "",
    "Another seed": "--seed 2",
    "The surge in 3 minutes, not 15": "--set surge.length=3min",
    "Twice the memory in each container": CONTAINERS + "memory={median='500MB',p90='1.4GB'}",
    "The same, without reclaim": CONTAINERS
    + "memory={median='500MB',p90='1.4GB'} --set mechanisms.reclaim=false",
    "10 s between commands, not 20": CONTAINERS + "think_time={mean='10s'}",
    "A store of 20 GB/s, not 3 TB/s": "--set cluster.store_bandwidth=20GB/s",
    "Whole images are fetched first": "--set mechanisms.lazy_loading=false",
    "A node fails every 5 minutes": "--set failures.every=5min",
    "1.5 times the load": "--load 1.5",
    "The same, with 200 burst nodes": "--load 1.5 --set cluster.burst_nodes=200",
}


def simulate(options: str) -> Any:
    command = [os.environ["DSEC_BIN"], "sim", *options.split(), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def time(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def latency(percentiles: dict[str, float]) -> str:
    return f"{time(percentiles['p50'])} / {time(percentiles['p99'])}"


def findings(day: Any, saturation: Any, plan: Any) -> str:
    peak = day["at_peak"]
    return table(
        ("Simulated", "Value"),
        (
            "Created, of those offered",
            f"{day['sandboxes_created']:,} of {day['sandboxes_offered']:,}",
        ),
        (
            "Alive at the peak, and on average",
            f"{day['peak_concurrency']:,} and {day['mean_concurrency']:,.0f}",
        ),
        ("Created in the busiest second", f"{day['peak_creates_per_second']:,}"),
        ("A create in the surge, p50 / p99", latency(day["surge_create_latency_s"])),
        (
            "A command in the surge with its own work, p50 / p99",
            latency(day["surge_command_latency_s"]),
        ),
        (
            "On a node at the peak",
            f"{peak['fewest_on_a_node']:,.0f} to {peak['most_on_a_node']:,.0f}",
        ),
        ("Memory and cores in use then", f"{peak['memory_share']:.0%} and {peak['cpu_share']:.0%}"),
        (
            "The most load that the peak hour holds",
            f"{saturation['load']:.2f} times, or {saturation['peak_concurrency']:,} at once,"
            f" bound by {saturation['binding_resource']}",
        ),
        ("The fewest nodes for that hour", f"{plan['nodes']}, bound by {plan['binding_resource']}"),
    )


def variation(name: str, hour: Any) -> tuple[str, ...]:
    failed = sum(hour["refused"].values()) + hour["ended_early"]["out_of_memory"]
    on_burst = hour["created_on_burst_nodes"] / hour["sandboxes_created"]
    return (
        name + (f", which take {on_burst:.0%} of creates" if on_burst else ""),
        f"{hour['peak_concurrency']:,}",
        f"{failed / hour['sandboxes_offered']:.1%}",
        latency(hour["surge_create_latency_s"]),
        latency(hour["surge_command_latency_s"]),
    )


def main() -> None:
    runs = ["run paper", "run paper --peak-hour --saturation", "plan paper --peak-hour --seeds 2"]
    runs += [f"run paper --peak-hour {options}" for options in VARIATIONS.values()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        day, hour, plan, *hours = pool.map(simulate, runs)
    heading = ("The peak hour", "Peak", "Failed", "Create, p50 / p99", "Command, p50 / p99")
    text = "\n\n".join(
        [
            findings(day, hour["saturation"], plan),
            "### How much the assumptions matter",
            table(heading, *map(variation, VARIATIONS, hours)),
        ]
    )
    rewrite("docs/paper.md", "simulated", text)
    print(text)


if __name__ == "__main__":
    main()
