"""A rollout that carries on while its trainer is gone. Usage: trainer.py JOB

Kill this program at any moment and run it again with the same JOB: keys lead it to the same worker
and the same agent loop. Use `kill`, since Ctrl-C cancels the call and so ends the rollout.
"""

import json
import sys
from pathlib import Path

import h11

import libdsec
from libdsec.sync import DSecClient, DSecContainerRunArgs

HERE = Path(__file__).parent
HOME = "/opt/agent"


def pack_toolkit(client: DSecClient) -> str:
    """A layer with the agent loop, what it imports, and its task."""
    packages = [Path(package.__path__[0]) for package in (libdsec, h11)]
    # The time to live removes it if we are killed here.
    with client.run_container(DSecContainerRunArgs("debian", ttl_running_stop=60)) as packer:
        for part in HERE / "agent.py", HERE.parent / "intervals", *packages:
            packer.upload(part, f"{HOME}/{part.name}")
        return packer.pack_diff("detached-agent", [HOME])


def main(job: str) -> int:
    with DSecClient() as client:
        toolkits = [pack_toolkit(client)]
        args = DSecContainerRunArgs("debian", toolkits=toolkits, labels={"job": job}, worker=True)
        worker = client.run_container(args, key=f"{job}/worker")
        print(f"The worker is {worker.id}", file=sys.stderr)

        # Starts the loop, joins it, or gives its saved result, even once the worker has stopped.
        loop = worker.run(["python3", f"{HOME}/agent.py"], key="loop", timeout=600)
        client.stop(labels={"dsec.worker": worker.id})
        worker.stop()
        if loop.exit_code != 0:
            print(f"Not scored:\n{loop.stderr.decode(errors='replace')}", file=sys.stderr)
            return 1

        outcome = json.loads(loop.stdout)
        for step in client.trajectory(outcome["sandbox"]):
            ending = f"exit {step.result.exit_code}" if step.result else step.error
            print(f"{step.number}  {ending}  {step.script}")
        print(f"Reward: {outcome['reward']}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
