"""One rollout, two side by side, and what the page does to a live one."""

import base64
import re

import pytest
from fronts import button, open_terminal, short, step
from harness import disks
from harness.timing import FOREVER, PATIENCE_S, wait_until
from playwright.sync_api import expect

from libdsec import DSecFullVMRunArgs

pytestmark = pytest.mark.parametrize("server", ["node", "gateway"])

# With null arguments it does nothing, even where it is let through.
BPF = "perl -e 'syscall(321, 0, 0, 0)'"


def test_a_rollout_shows_its_steps_as_they_come_and_then_its_files(front, tab):
    sandbox = front.create("echo out-$((6*7)); echo err-$((6*8)) >&2; exit 3")
    page = tab.rollout(sandbox)
    expect(step(page, 1).get_by_role("region", name="stdout")).to_contain_text("out-42")
    expect(step(page, 1).get_by_role("region", name="stderr")).to_contain_text("err-48")
    expect(step(page, 1)).to_contain_text("exit 3")

    large = sandbox.run_shell("perl -e '$text = q(x) x (20 << 20)'", timeout=PATIENCE_S)
    sandbox.run_shell(
        f"{BPF}; echo 1234 >/root/new; rm /etc/issue; chmod 777 /opt", timeout=PATIENCE_S
    )
    sandbox.run(["sleep", FOREVER], timeout=0.05)
    sandbox.stop()
    usage = step(page, 2).locator(".usage")
    expect(usage).to_contain_text(re.compile(r"time[\d.]+ m?sCPU[\d.]+ m?s"))
    # The page rounds a tie up, and Python to even.
    expect(usage).to_contain_text(f"memory{(large.max_rss_bytes + 1) / 2**20:.3g} MiB")
    expect(step(page, 3).get_by_label("Refusals")).to_have_text("Refused system call: bpf")
    expect(step(page, 4)).to_contain_text("timed out")
    expect(page.locator(".title")).to_contain_text("stopped")

    timeline = page.get_by_role("region", name="Timeline")
    expect(timeline.get_by_role("img", name="Refusals")).to_be_visible()
    timeline.get_by_role("img", name="Commands").locator("path.warn").click()
    expect(page).to_have_url(re.compile(r"\?step=4$"))
    page.get_by_label("Only what failed").check()
    expect(page.get_by_role("article").locator("a.id")).to_have_text(["#1", "#3", "#4"])

    page.get_by_role("link", name="Changed files").click()
    rows = page.get_by_role("table", name="Changed files").get_by_role("row")
    expect(rows).to_have_text(
        ["deleted/etc/issue", "modified/opt/777folder", "added/root/new6445 B"]
    )


@pytest.mark.slow
def test_a_step_that_was_held_back_shows_its_stall(front, tab):
    sandbox = front.create()
    crowd = [front.create() for _ in range(8)]
    for each in crowd:
        each.run_shell(
            "for n in 1 2 3 4; do timeout 60 sh -c 'while :; do :; done' & done &>/dev/null"
        )
    work = lambda: sandbox.run_shell("perl -e '1 for 1..1e7'", timeout=PATIENCE_S)  # noqa: E731
    wait_until(lambda: work().stalled_seconds > 0, "a command has stalled")
    for each in crowd:
        each.stop()
    page = tab.open(f"/ui/search?q=job={front.job} stalled:0.001")
    page.get_by_role("link", name=short(sandbox)).click()
    expect(page.locator(".usage").last).to_contain_text(re.compile(r"stall[\d.]+ m?s"))
    expect(page.get_by_role("img", name="Stall")).to_be_visible()


def test_the_tree_has_forks_and_checkpoints_which_can_be_restored(front, tab):
    sandbox = front.create("echo first >/state")
    [fork] = sandbox.fork(1)
    page = tab.rollout(sandbox)
    button(page, "Checkpoint").click()
    tree = page.get_by_role("list", name="Forks and checkpoints")
    expect(tree).to_contain_text("after step 1")
    expect(tree.locator("a.id")).to_have_text([short(sandbox), short(fork)])
    sandbox.run_shell("echo second >/state")

    button(tree, "Restore").click()
    expect(page.get_by_text("Restored from the checkpoint")).to_be_visible()
    copy = front.client.attach(page.url.rpartition("/")[2])
    assert (copy.read_file("/state"), sandbox.read_file("/state")) == (b"first\n", b"second\n")

    page.get_by_role("link", name="Forks and checkpoints").click()
    expect(tree.locator("a.id")).to_have_text([short(sandbox), short(fork), short(copy)])
    expect(tree.locator("[aria-current]")).to_contain_text(short(copy))
    button(tree, "Roll back").click()
    button(page.get_by_role("dialog"), "Roll back").click()
    expect(tree).to_contain_text("Rolled back to")
    assert sandbox.read_file("/state") == b"first\n"


def test_two_rollouts_are_compared_by_keyboard_alone(front, tab):
    check = "echo same; cat /answer; grep -q 42 /answer"
    wrong = front.ended("uname", "echo 41 >/answer; touch /extra", "id", check)
    right = front.ended("uname", "echo 42 >/answer", check)
    page = tab.open(f"/ui/search?q=job={front.job}")
    expect(page.get_by_text("2 sandboxes")).to_be_visible()
    for key in "jxjx":
        page.keyboard.press(key)
    expect(page.get_by_text("Compare the two")).to_be_visible()
    page.keyboard.press("c")
    expect(page).to_have_url(f"{front.url}/ui/compare?a={right.id}&b={wrong.id}")
    expect(page.get_by_text("They part after 1 step.")).to_be_visible()
    notes = ["The commands differ", "Only one ran this", "The same command, with another result"]
    expect(page.locator(".pair .mark-line")).to_have_text(notes)
    expect(page.locator(".line.differs")).to_have_text(["42", "41"])

    page.keyboard.press("2")
    expect(page.locator("tr.differs .path")).to_have_text(["/extra"])


def test_rollouts_part_at_the_end_of_a_long_command(front, tab):
    a, b = (front.ended("true", f"true {'x' * 3000} {answer}").id for answer in (41, 42))
    page = tab.open(f"/ui/compare?a={a}&b={b}")
    expect(page.get_by_text("They part after 1 step.")).to_be_visible()
    expect(page.locator(".pair .mark-line")).to_have_text(["The commands differ"])


def test_a_terminal_is_a_real_shell_that_ends_with_its_page(front, tab):
    sandbox = front.create("true")
    page = tab.rollout(sandbox, "terminal")
    screen = open_terminal(page)
    page.keyboard.type("sleep 9999 & (echo é$((6*7)) >/typed; exec cat /typed -)\n")
    expect(screen).to_contain_text("é42")
    page.keyboard.press("Control+c")
    expect(screen).to_contain_text(re.compile(r"\^C.*#"))
    assert sandbox.read_file("/typed") == "é42\n".encode()
    assert len(sandbox.trajectory()) == 1

    page.keyboard.press("Control+]")
    expect(button(page, "Close")).to_be_focused()
    sleeps = lambda: sandbox.run_shell("grep -qx sleep /proc/*/comm").exit_code == 0  # noqa: E731
    wait_until(sleeps, "the shell has started its job")
    page.keyboard.press("o")
    expect(page).to_have_url(f"{front.url}/ui")
    wait_until(lambda: not sleeps(), "all that the shell started has ended")


def test_a_sandbox_is_paused_and_stopped_and_no_look_wakes_it(front, tab):
    sandbox = front.create("touch /made")
    page = tab.rollout(sandbox)
    button(page, "Pause").click()
    expect(page.locator(".title")).to_contain_text("paused")
    for key, text in ("2", "/made"), ("3", "It has no forks"), ("4", "resumes the sandbox"):
        page.keyboard.press(key)
        expect(page.locator("main")).to_contain_text(text)
    assert sandbox.info().state == "paused"

    button(page, "Resume").click()
    expect(page.locator(".title")).to_contain_text("running")
    button(page, "Stop").click()
    assert sandbox.info().state == "running"
    button(page.get_by_role("dialog"), "Stop").click()
    expect(page.get_by_text("It has ended, so it has no terminal")).to_be_visible()
    assert sandbox.summary().info.state == "stopped"


@pytest.mark.slow
def test_an_open_page_keeps_no_sandbox_from_idling(front, tab):
    sandbox = front.create("true", ttl_running_stop=20)
    page = tab.rollout(sandbox)
    expect(page.locator(".title")).to_contain_text("stopped", timeout=(20 + PATIENCE_S) * 1000)


@pytest.mark.slow
def test_a_link_leads_to_one_of_thousands_of_steps(front, tab):
    sandbox = front.ended(*(f"echo {number}" for number in range(1, 2101)))
    page = tab.open(f"/ui/sandboxes/{sandbox.id}?step=2077")
    expect(step(page, 2077).locator(".output")).to_have_text("2077")
    expect(step(page, 2077)).to_be_in_viewport()
    expect(page.get_by_role("article")).to_have_count(50)


def test_a_full_vms_screen_follows_the_guest(site, front, tab, tmp_path):
    disks.import_disk(site.store, disks.counter(tmp_path), "counter")
    args = DSecFullVMRunArgs("counter", labels={"job": front.job}, **disks.COUNTER)
    vm = front.client.run_fullvm(args, disks.BOOT_PATIENCE_S)
    page = tab.rollout(vm, "screen")
    screen = page.get_by_alt_text("The VM's screen")
    copy = """async (image) => {
        if (!image.naturalWidth) return null;
        const canvas = document.createElement("canvas");
        [canvas.width, canvas.height] = [image.naturalWidth, image.naturalHeight];
        canvas.getContext("2d").drawImage(image, 0, 0);
        return canvas.toDataURL().split(",")[1];
    }"""

    def is_current():
        png = screen.evaluate(copy)
        return png and disks.cells(base64.b64decode(png)) == disks.cells(vm.screenshot())

    wait_until(is_current, "the page shows the screen")
    before = disks.cells(vm.screenshot())
    vm.type_text("typed")
    wait_until(lambda: disks.cells(vm.screenshot()) != before, "the guest has echoed")
    wait_until(is_current, "the page shows the new screen")

    button(page, "Pause").click()
    expect(page.get_by_text("Resume it to see its screen")).to_be_visible()
