"""All that a sandbox prints or names stays text, however much it is."""

import re
import shlex

import pytest
from fronts import button, open_terminal, step
from playwright.sync_api import expect

# Harmless: as markup it would only add an element, and ask this server for a picture.
MARKUP = "<img class=planted src=planted>"
ESCAPES = r"\e[2J\e]0;title\a\e]8;;http://127.0.0.1/\e\\link\e]8;;\e\\ \u202eright"
SHOWN = "␛[2J␛]0;title␇␛]8;;http://127.0.0.1/␛\\link␛]8;;␛\\ <U+202E>right"
PRINT = f"LC_ALL=C.UTF-8; printf '{MARKUP}{ESCAPES}'"


def assert_nothing_is_planted(page):
    assert page.locator(".planted, a:not([href^='/ui'], [download])").count() == 0
    expect(page).to_have_title(re.compile(" · dsec$"))


def test_markup_and_escapes_stay_text_in_every_view(front, tab):
    names = rf"{shlex.quote(MARKUP)} $'a\nb\e[1m' $'\xff'"
    labels = {"note": MARKUP, "__proto__": "x"}
    sandbox = front.create(PRINT, f"cd /root; touch {names}", labels=labels)

    page = tab.rollout(sandbox)
    expect(step(page, 1).locator(".command")).to_have_text(PRINT)
    expect(step(page, 1).locator(".output")).to_have_text(MARKUP + SHOWN)
    expect(page.locator(".labels")).to_contain_text("__proto__=x")
    button(step(page, 1), "stdout").click()
    expect(page.get_by_role("dialog").locator("pre")).to_have_text(MARKUP + SHOWN)
    assert_nothing_is_planted(page)

    paths = [f"/root/{MARKUP}", "/root/a␊b␛[1m", r"/root/\xff"]
    pair = f"/ui/compare?a={sandbox.id}&b={sandbox.id}"
    for view, texts in [
        (f"/ui/sandboxes/{sandbox.id}?tab=files", paths),
        (f"{pair}&tab=files", paths),
        (pair, [MARKUP + SHOWN]),
        (f"/ui/search?q=job={front.job}", [f"note={MARKUP}"]),
        (f"/ui/search?q={MARKUP}", ["<img is not a label"]),
        ("/ui", [f"note={MARKUP}"]),
    ]:
        tab.open(view)
        for text in texts:
            expect(page.locator("main")).to_contain_text(text)
        assert_nothing_is_planted(page)


def test_a_terminal_gives_a_program_no_title_and_no_link(front, tab):
    sandbox = front.create()
    sandbox.write_file("/print", f"{PRINT}; echo {shlex.quote(MARKUP)} done-$((6*7))".encode())
    page = tab.rollout(sandbox, "terminal")
    screen = open_terminal(page)
    page.keyboard.type("bash /print\n")
    expect(screen).to_contain_text(f"{MARKUP} done-42")
    assert screen.locator("[class*=underline]").count() == 0
    assert_nothing_is_planted(page)


def test_megabytes_of_output_put_little_into_the_page(front, tab):
    """Its size is what makes a page slow, and unlike a time it is the same on a loaded machine."""
    lines = "seq 1000000"
    one_line = "head -c 4M /dev/zero | tr '\\0' '\\033'"
    sandbox = front.ended(lines, one_line)
    page = tab.rollout(sandbox)

    def assert_small():
        size = "[document.querySelectorAll('*').length, document.body.textContent.length]"
        elements, characters = page.evaluate(size)
        assert (elements < 3000, characters < 100_000) == (True, True), (elements, characters)

    expect(step(page, 1)).to_contain_text("999999\n1000000")
    expect(step(page, 2)).to_contain_text("Show all 4 MiB")
    assert_small()
    assert not [url for url in tab.requests if url.endswith("/text")]

    button(step(page, 1), "Show all 6.57 MiB").click()
    viewer = page.get_by_role("dialog")
    viewer.get_by_label("Find").fill("765432")
    page.keyboard.press("Enter")
    expect(viewer.locator("mark")).to_have_text("765432")
    expect(viewer.locator("pre")).to_contain_text("765431\n765432\n765433")
    assert_small()
    with page.expect_download() as download:
        viewer.get_by_role("link", name="Download").click()
    assert download.value.path().read_text().split() == [str(n) for n in range(1, 1_000_001)]

    page.keyboard.press("Escape")
    button(step(page, 2), "Show all 4 MiB").click()
    expect(viewer).to_contain_text("Page 1 of 128")
    assert_small()


@pytest.mark.slow
def test_a_terminal_still_takes_keys_under_a_flood(front, tab):
    page = tab.rollout(front.create(), "terminal")
    screen = open_terminal(page)
    page.keyboard.type("seq 1000000; yes flood-$((6*7))\n")
    expect(screen).to_contain_text("flood-42")
    page.keyboard.press("Control+c")
    page.keyboard.type("echo after-$((6*7))\n")
    expect(screen).to_contain_text("after-42")
