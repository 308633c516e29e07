"""`dsec shell`, through a real terminal."""

import os
import re
import select
import signal
import subprocess
import termios
from contextlib import ExitStack

import pytest
from harness.inside import sh, until_sleepers
from harness.node import binary, environment
from harness.timing import FOREVER, PATIENCE_S, wait_until


class Terminal:
    """Runs `dsec shell` as a login would: in a session whose controlling terminal this is."""

    def __init__(self, node, arguments, size):
        self.keyboard, self.device = os.openpty()
        termios.tcsetwinsize(self.keyboard, size)
        self.modes = termios.tcgetattr(self.device)
        self.screen = b""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", binary(), "shell", *arguments],
            env=environment(DSEC_ENDPOINT=node.endpoint),
            stdin=self.device,
            stdout=self.device,
            stderr=self.device,
        )

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self.device)

    def is_raw(self):
        return termios.tcgetattr(self.device) != self.modes

    def type(self, keys):
        wait_until(self.is_raw, "the terminal is raw")
        os.write(self.keyboard, keys.encode())

    def expect(self, pattern):
        while not (found := re.search(pattern.encode(), self.screen)):
            assert select.select([self.keyboard], [], [], PATIENCE_S)[0], self.screen
            self.screen += os.read(self.keyboard, 65536)
        self.screen = self.screen[found.end() :]

    def exit_code(self):
        code = self.process.wait(PATIENCE_S)
        assert not self.is_raw()
        return code


@pytest.fixture
def shell(node):
    def start(*arguments, size=(30, 100)):
        terminal = Terminal(node, arguments, size)
        terminals.callback(terminal.close)
        return terminal

    with ExitStack() as terminals:
        yield start


async def test_an_interactive_bash(shell, sandbox):
    terminal = shell(sandbox.id[:-2])
    terminal.type("echo $0 $TERM $(tty) $(stty size)\r")
    terminal.expect(r"bash xterm-256color /dev/pts/\d+ 30 100\r\n")

    terminal.type(f"sleep {FOREVER}\r")
    await until_sleepers(sandbox, 1)
    terminal.type("\x03")
    await until_sleepers(sandbox, 0)
    terminal.type("echo code=$?; exit 7\r")
    terminal.expect("code=130")
    assert terminal.exit_code() == 7


async def test_an_image_without_bash_gets_sh(shell, sandbox):
    await sh(sandbox, "rm /usr/bin/bash")
    terminal = shell(sandbox.id)
    terminal.type("echo shell=$0\r")
    terminal.expect("shell=/bin/sh")
    terminal.type("exit\r")
    assert terminal.exit_code() == 0


async def test_a_command_with_options(shell, sandbox):
    options = ["-u", "nobody", "-w", "/tmp", "-e", "TERM=vt100"]
    script = "echo $(id -un) $PWD $TERM $(stty size) >&2"
    terminal = shell(*options, sandbox.id, "--", "sh", "-c", script, size=(0, 0))
    terminal.expect("nobody /tmp vt100 24 80\r\n")
    assert terminal.exit_code() == 0


async def test_a_resize_reaches_the_command(shell, sandbox):
    script = f"trap 'stty size; exit' WINCH; echo ready; sleep {FOREVER} & wait"
    terminal = shell(sandbox.id, "--", "bash", "-c", script)
    terminal.expect("ready")
    termios.tcsetwinsize(terminal.keyboard, (50, 132))
    terminal.expect("50 132")


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM])
async def test_a_signal_restores_the_terminal_and_ends_the_command(shell, sandbox, number):
    terminal = shell(sandbox.id, "sleep", FOREVER)
    wait_until(terminal.is_raw, "the terminal is raw")
    await until_sleepers(sandbox, 1)
    terminal.process.send_signal(number)
    assert terminal.exit_code() == 128 + number
    await until_sleepers(sandbox, 0)


async def test_a_fault_restores_the_terminal_and_is_no_exit_code(shell, sandbox):
    terminal = shell(sandbox.id)
    wait_until(terminal.is_raw, "the terminal is raw")
    await sandbox.stop()
    terminal.expect("dsec: .*\r\n")
    assert terminal.exit_code() == 125
    assert shell(sandbox.id).exit_code() == 125


async def test_without_a_terminal_it_reads_a_script(node, sandbox):
    done = node.cli("shell", sandbox.id, input="tty; echo $0 >&2; exit 3\n", expect=3)
    assert (done.stdout, done.stderr) == ("not a tty\n", "bash\n")
