"""The overview, the search and the images."""

import re

import pytest
from fronts import button, listed, short
from harness.timing import FOREVER, wait_until
from playwright.sync_api import expect

pytestmark = pytest.mark.parametrize("server", ["node", "gateway"])


def test_a_plot_leads_to_the_sandboxes_behind_it(server, front, tab):
    slow, fine = front.create(), front.create("true")
    page = tab.open("/ui")
    nodes = page.get_by_role("table", name="Nodes").locator("tbody tr", has_text="ready")
    expect(nodes).to_have_count(1 if server == "node" else 2)
    expect(listed(page).first).to_have_text(short(fine))
    expect(page.get_by_role("region", name="Sandboxes")).to_contain_text("running 2")

    slow.run(["sleep", FOREVER], timeout=0.05)
    page.keyboard.press("r")
    plot = page.get_by_role("region", name="Cut short")
    expect(plot).to_contain_text("timed out 1")
    # The page's own calls are no faults.
    expect(page.get_by_role("region", name="Faults by blame")).to_contain_text("caller 0")

    box = plot.locator(".u-over").bounding_box()
    page.mouse.move(box["x"] + 2, box["y"] + 10)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] + 4, box["y"] + 10, steps=3)
    page.mouse.up()
    expect(page.get_by_label("Search")).to_have_value(re.compile("outcome:timed_out since:.*until"))
    expect(listed(page).first).to_have_text(short(slow))
    expect(listed(page).filter(has_text=short(fine))).to_have_count(0)

    page.go_back()
    plot.get_by_role("link", name="timed out").click()
    expect(listed(page).first).to_have_text(short(slow))


def test_a_search_finds_live_and_ended_sandboxes_and_its_link_can_be_shared(front, tab, new_tab):
    passed = front.ended("true", labels={"task": "two words"})
    failed = front.ended("false", labels={"task": "b"})
    live = front.create("false")
    page = tab.open("/ui/search")

    def search(text):
        page.get_by_label("Search").fill(f"job={front.job} {text}")
        page.keyboard.press("Enter")

    for text, found in [
        ("", [live, failed, passed]),
        ('task="two words"', [passed]),
        ("state:live", [live]),
        (failed.id[:8], [failed]),
        ("image:debian outcome:failed", [live, failed]),
    ]:
        search(text)
        expect(listed(page)).to_have_text([short(sandbox) for sandbox in found])
    button(page.get_by_role("group", name="State"), "stopped").click()
    expect(listed(page)).to_have_text([short(failed)])

    colleague = new_tab(front.url, front.token).open(page.url.removeprefix(front.url))
    expect(listed(colleague)).to_have_text([short(failed)])

    search("image:absent")
    expect(page.get_by_text("No sandbox matches")).to_be_visible()
    search("outcome:great")
    expect(page.get_by_role("alert")).to_contain_text("An outcome is one of succeeded")


@pytest.mark.slow
def test_a_long_search_has_pages_that_miss_nothing(front, tab):
    newest_first = [short(front.ended()) for _ in range(105)][::-1]
    page = tab.open(f"/ui/search?q=job={front.job}")
    expect(listed(page)).to_have_text(newest_first[:100])
    page.keyboard.press("]")
    expect(listed(page)).to_have_text(newest_first[100:])


def test_an_image_has_its_size_its_last_use_and_its_users(front, tab):
    name = f"packed-{front.job}"
    front.create("head -c 3M /dev/urandom >/data").pack_diff(name, ttl=7200)
    page = tab.open(f"/ui/images?q={name}")
    row = page.get_by_role("table", name="Images").locator("tbody tr")
    expect(row).to_contain_text([re.compile(rf"{name}.*\d MiB.*2 h unused")])
    expect(row).not_to_contain_text("live")

    user = front.create(image=name)
    page.keyboard.press("r")
    expect(row).to_contain_text("in use")
    row.get_by_role("link", name="1 live").click()
    expect(listed(page)).to_have_text([short(user)])

    user.stop()
    page.go_back()
    last_use = row.get_by_role("cell").nth(5)

    def is_past():
        # A press abandons the load that is under way.
        with page.expect_request_finished(lambda request: request.url.endswith("/api/images")):
            page.keyboard.press("r")
        return re.search("just now|ago", last_use.inner_text())

    wait_until(is_past, "the image is no longer in use")
