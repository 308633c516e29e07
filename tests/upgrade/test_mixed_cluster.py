"""A cluster is upgraded a part at a time, so gateways and nodes of both builds must agree."""

import episodes
import pytest
from harness import cluster as clusters
from harness import projects
from harness.cluster import OPERATOR
from harness.node import post_json

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("first", ["nodes", "gateway"])
def test_each_stage_of_an_upgrade_works(old_site, old, new, first):
    with clusters.cluster(old_site(), etcd=True) as cluster:
        nodes = [cluster.add_node(program=old.program) for _ in range(2)]
        gateway = cluster.add_gateway("--http-image", "debian", program=old.program)
        listing = projects.fill(gateway)
        token = listing["tokens"]["lab"]

        def upgrade_nodes():
            for node in nodes:
                node.upgrade(new.program)

        def upgrade_gateway():
            nonlocal gateway
            gateway.kill()
            gateway = cluster.add_gateway("--http-image", "debian", program=new.program)

        stages = [upgrade_nodes, upgrade_gateway][:: 1 if first == "nodes" else -1]
        for stage in stages:
            # With a project's token, since its keys are stored under its name.
            begun = {
                sdk: old.call(
                    episodes.begin,
                    gateway.endpoint,
                    *(f"{stage.__name__} {index}", "container", {}, False),
                    token=token,
                )
                for index, sdk in enumerate([old, new])
            }
            stage()
            for node in nodes:
                gateway.until_state(node, "ready")
            assert gateway.states().keys() == {node.id for node in nodes}
            projects.check(gateway, listing)
            for sdk, episode in begun.items():
                # The changelog says to upgrade the SDK last, for this reason.
                can_fork = sdk is old or upgrade_nodes in stages[: stages.index(stage) + 1]
                sdk.call(episodes.finish, gateway.endpoint, episode, can_fork, token=token)

            body = {"code": "print(6 * 7)", "language": "python"}
            answer = post_json(f"{gateway.url}/run_code", body, token=OPERATOR)
            assert answer["run_result"]["stdout"] == "42\n"
