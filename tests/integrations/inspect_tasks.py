"""Tasks for `inspect eval`. A sample's input is the command that its mock model runs."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, includes, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import sandbox

from libdsec.inspect_ai import DsecSandboxEnvironment

MODEL = "mockllm/model"


def act(messages, *_):
    """Makes one call, and then answers with what came of it."""
    last = messages[-1]
    if last.role == "tool":
        output = ModelOutput.from_content(MODEL, last.error.type if last.error else last.text)
    elif last.text.startswith("view "):
        view = {"command": "view", "path": last.text.removeprefix("view ")}
        output = ModelOutput.for_tool_call(MODEL, "text_editor", view)
    else:
        output = ModelOutput.for_tool_call(MODEL, "bash", {"command": last.text})
    # Or the mock would download a tokenizer.
    output.usage = ModelUsage()
    return output


@solver
def lose_the_sandbox():
    async def solve(state, generate):
        if state.sample_id == "lost":
            await sandbox().as_type(DsecSandboxEnvironment).sandbox.stop()
        return state

    return solve


@task
def commands():
    samples = [
        Sample("cat /etc/debian_version >/dev/null && hostname", target="sandbox", id="right"),
        Sample("echo 41", target="42", id="wrong"),
        Sample("cat note", target="from files", files={"note": "from files"}, id="files"),
        Sample("cat made", target="by setup", setup="echo by setup >made", id="setup"),
        Sample("view /tmp/a", target="injected", files={"/tmp/a": "injected"}, id="editor"),
        Sample("echo a\0b", target="NUL", id="nul"),
        Sample("echo " + "x" * 200_000, target="too long", id="long"),
        Sample("echo 42", target="42", id="lost"),
    ]
    return Task(
        samples,
        solver=[lose_the_sandbox(), use_tools(bash(), text_editor()), generate()],
        scorer=includes(),
        model=get_model(MODEL, custom_outputs=act),
        sandbox="docker",
        fail_on_error=False,
    )


@task
def shop(file, command, count):
    @scorer(metrics=[accuracy()])
    def ordered():
        async def score(state, target):
            report = await sandbox().exec(["shop", "report"])
            orders = await sandbox("cache").exec(["redis-cli", "get", "orders"])
            is_right = (report.stdout, orders.stdout) == ("apple=3 orders=1\n", "1\n")
            return Score(value=int(is_right))

        return score

    return Task(
        [Sample(command) for _ in range(count)],
        solver=[use_tools(bash()), generate()],
        scorer=ordered(),
        model=get_model(MODEL, custom_outputs=act),
        sandbox=("docker", file),
    )
