"""The command line as the documentation and the shells know it. None of this needs a node."""

import re
from functools import cache
from pathlib import Path

import pytest
from harness.node import binary, run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The help leaves out commands for work on dsec itself, which the pages of internals name.
HIDDEN = {("sim",): ["faults"]}

FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# `dsec` where a shell would run it, and its words.
CALL = re.compile(
    r"(?:^|[|(;&]|^\$) *(?:sudo +|-E +|\w+=\S* +)*(?:[\w./]*/)?dsec +([^|)<>;&#\n]*)", re.MULTILINE
)

# Calls the function as readline does, with the last argument under the cursor.
COMPLETE = """
source <("$0" completions bash)
[[ $(complete -p dsec) =~ -F\\ ([^ ]+) ]] || exit
COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
"${BASH_REMATCH[1]}" dsec "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
printf '%s\\n' "${COMPREPLY[@]}"
"""


@cache
def known(*path):
    """The subcommands and the options that a command's help lists."""
    shown = run([binary(), *path, "--help"]).stdout.partition("\nExamples:")[0]
    commands = shown.partition("\nCommands:\n")[2].partition("\n\n")[0]
    options = re.findall(r"^ {2,6}(-\w\b)?(?:, )?(--[\w-]+)?", shown, re.MULTILINE)
    aliases = re.findall(r"\[alias(?:es)?: (--[\w-]+)\]", shown)
    return re.findall(r"^  (\w+)", commands, re.MULTILINE), set(aliases).union(*options)


def calls(page):
    """Those in blocks of shell, and in the spans of code in the text."""
    blocks = [code for language, code in FENCED.findall(page) if language in ("sh", "console")]
    spans = [span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", FENCED.sub("", page))]
    found = CALL.findall("\n".join(blocks + spans).replace("\\\n", " "))
    return [call.strip() for call in found]


def unknown(call):
    """The first word that dsec would not know. One in capitals stands for any."""
    path = ()
    for word in re.sub(r"""\[|\]\.*|"[^"]*"|'[^']*'""", " ", call).split():
        commands, options = known(*path)
        if word == "--":
            break
        if word in commands or word in HIDDEN.get(path, ()):
            path += (word,)
        elif word.startswith("-") and word != "-":
            if word.partition("=")[0] not in options:
                return word
        elif commands and not word.isupper():
            return word
    return None


def test_calls_are_found_in_a_page():
    page = """dsec is `dsec top`, or `sudo -E target/dsec
serve`.
```sh
id=$(dsec run -d a)  # dsec b
cat x | A=1 dsec image import - \\
a >y
kubectl -n dsec create
```
"""
    assert calls(page) == ["run -d a", "image import -  a", "top", "serve"]


@pytest.mark.parametrize(
    ("call", "word"),
    [
        ("exec -w /repo ID -- ls --all", None),
        ("image build CONTEXT NAME [-f FILE] [--build-arg A=B]...", None),
        ("top --no-stream", None),
        ("image push a", "push"),
        ("iam token create lab --notes a", "--notes"),
        ("ps [-z]", "-z"),
    ],
)
def test_a_wrong_word_is_noticed(call, word):
    assert unknown(call) == word


def test_the_documentation_names_only_commands_and_options_that_exist():
    found = [(page.name, call) for page in PAGES for call in calls(page.read_text())]
    assert len(found) > 50
    assert [(page, call, word) for page, call in found if (word := unknown(call))] == []


def completed(line):
    return run(["bash", "-c", COMPLETE, binary(), *line.split(" ")]).stdout.split()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("dsec scr", ["screenshot"]),
        ("dsec image im", ["import"]),
        ("dsec run --mem", ["--memory-mb"]),
        ("dsec iam project create lab --sand", ["--sandboxes"]),
        ("dsec top --sort ", ["cpu", "memory"]),
    ],
)
def test_bash_completes(line, words):
    assert completed(line) == words


def test_bash_offers_the_commands_of_the_help_and_no_hidden_one():
    assert {word for word in completed("dsec ") if word[0] != "-"} == set(known()[0])


@pytest.mark.parametrize("shell", ["zsh", "fish", "elvish", "powershell"])
def test_other_shells_get_a_script(shell):
    assert "memory-mb" in run([binary(), "completions", shell]).stdout
