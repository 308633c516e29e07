"""The page as a whole: keys, colours, an empty node, a lost one, and the demo's."""

import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from fronts import Front, free_address, listed, short, step
from harness.node import Service, binary, run
from harness.timing import PATIENCE_S
from playwright.sync_api import expect

ROOT = Path(__file__).parents[2]


def test_keys_lead_from_any_view_to_a_steps_output(front, tab):
    sandbox = front.ended("true", "echo found")
    page = tab.open("/ui")
    page.keyboard.press("?")
    expect(page.get_by_role("dialog", name="Keys")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.keyboard.press("/")
    expect(page.get_by_label("Search")).to_be_focused()
    page.keyboard.type(f"job={front.job}\n")
    expect(page).to_have_url(re.compile(front.job))
    expect(listed(page)).to_have_text([short(sandbox)])
    page.keyboard.type("j\n")
    expect(step(page, 2)).to_contain_text("stdout")
    page.keyboard.type("jj")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog", name="Step 2: stdout").locator("pre")).to_have_text("found")


def test_colours_follow_the_system_until_one_is_chosen(front, new_tab):
    light, dark = "rgb(245, 246, 248)", "rgb(15, 18, 24)"
    page = new_tab(front.url, color_scheme="dark").open("/ui")
    body = page.locator("body")
    expect(body).to_have_css("background-color", dark)
    page.emulate_media(color_scheme="light")
    expect(body).to_have_css("background-color", light)
    page.keyboard.press("t")
    page.reload()
    expect(body).to_have_css("background-color", dark)


def test_a_node_that_is_empty_or_gone_says_what_to_do(site, new_node, new_tab, tmp_path):
    address = free_address()
    empty = SimpleNamespace(**vars(site) | {"store": tmp_path / "store"})
    node = new_node(empty, http=address).start()
    page = new_tab(f"http://{address}").open("/ui")
    expect(page.locator(".empty")).to_contain_text("dsec run")
    page.keyboard.press("i")
    expect(page.locator(".empty")).to_contain_text("dsec image pull")

    assert node.stop() == 0
    page.keyboard.press("r")
    banner = page.get_by_role("alert")
    expect(banner).to_contain_text(re.compile("Cut off.*Check that dsec is running"))
    node.start()
    expect(banner).to_have_count(0)


def test_a_lost_sandbox_says_why(new_node, new_tab):
    address = free_address()
    node = new_node(http=address).start()
    with Front(f"http://{address}", node.endpoint) as front:
        sandbox = front.create("echo before")
        assert node.stop() == 0
        node.start()
        page = new_tab(front.url).open("/ui/search?q=state:lost")
        page.get_by_role("link", name=short(sandbox)).click()
        expect(page.locator(".notice")).to_contain_text(re.compile("the platform.*was stopped"))
        expect(step(page, 1).locator(".output")).to_have_text("before")


@pytest.mark.slow
def test_what_the_demo_says_works_after_it_has_ended(site, new_node, new_tab):
    place, address = new_node(), free_address()
    env = {"DSEC_BIN": binary(), "DSEC_TEST_ROOTFS": site.rootfs, "DSEC_NODE_ROOT": place.root}
    demo = place.enclosure.command([ROOT / "scripts/demo"])
    said = run([*demo, "run", address], env=env).stdout.splitlines()[-1]
    [url] = re.findall(rf"`make demo-ui` and open http://{address}(/ui\S*)$", said)

    shown = Service([*demo, "show", address], place.folder / "demo.log", env).spawn()
    try:
        shown.until(lambda: "Ctrl-C" in shown.log(), "the node is up again")
        page = new_tab(f"http://{address}").open(url)
        expect(page.locator(".tally")).to_contain_text("12 sandboxes4 succeeded6 failed2 timed out")
        page.get_by_role("row").filter(has_text="edit=last").locator("a.id").first.click()
        expect(page.locator("main")).to_contain_text("AssertionError")
        page.keyboard.press("2")
        expect(page.locator("main")).to_contain_text("/repo/intervals.py")
    finally:
        os.killpg(shown.process.pid, signal.SIGINT)
        shown.process.wait(PATIENCE_S)
