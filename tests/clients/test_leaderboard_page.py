"""The leaderboard in real Chromium, with the network off."""

import shutil
from itertools import combinations
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import rowsift
from tests import support
from tests.results import write

MARKUP = """"'></title></svg></script>--><img src=x onerror="document.title='ran'"> $x^2$ &amp; 中文"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    write(folder, "slow", 0.6, seconds=100, flops=2e13)
    write(folder, "quick", 0.59, spread=0.05, seconds=9, flops=3e12)
    write(folder, "file", 0.3)
    write(folder, "poor", 0.2, seconds=20, flops=1e12)
    write(folder, "poorer", 0.199, seconds=20.1, flops=1e12)
    texts = dict.fromkeys(("task", "setting", "scale", "model", "data", "noise", "hardware", "date"), MARKUP)
    for method, seconds in ((MARKUP, 1), ("<b>bold</b>", 2)):
        figures = {"headline": MARKUP, "metrics": {MARKUP: 1 / seconds, f"{MARKUP}2": 0}, "options": {MARKUP: MARKUP}}
        write(folder, method, 0.5, seconds=seconds, **texts, **figures)
    return Path(rowsift.leaderboard(folder, output=tmp_path_factory.mktemp("site"))["page"]).as_uri()


@pytest.fixture(scope="module")
def browser():
    support.require("chromium")
    with sync_playwright() as driver:
        # `offline` covers the page, and this rule the browser's own calls.
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        with driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags) as running:
            yield running


@pytest.fixture
def page(browser, site):
    """Every test also checks that the page asks for nothing, and that the browser has no complaint."""
    with browser.new_context(offline=True) as context:
        opened, requests, complaints = context.new_page(), [], []
        opened.on("request", lambda request: requests.append(request.url))
        opened.on("console", lambda message: complaints.append(message.text))
        opened.on("pageerror", complaints.append)
        opened.goto(site)
        assert not opened.evaluate("navigator.onLine")
        yield opened
    assert (requests, complaints) == ([site], [])


def methods(table):
    return table.locator("tbody th").all_inner_texts()


def test_a_table_sorts_by_mouse_and_by_keyboard(page):
    table = page.locator("#table-1 table")
    assert methods(table) == ["slow", "quick", "file", "poor", "poorer"]
    assert table.locator(".verdict").all_inner_texts() == ["leader", "within noise", "behind", "behind", "behind"]
    # As text, 100 would come before 9. A method with no time is last either way.
    table.get_by_role("button", name="Time").click()
    assert methods(table) == ["quick", "poor", "poorer", "slow", "file"]
    page.keyboard.press("Enter")
    assert methods(table) == ["slow", "poorer", "poor", "quick", "file"]
    page.keyboard.press("Tab")
    page.keyboard.press("Space")
    assert methods(table) == ["poor", "poorer", "quick", "slow", "file"]
    assert table.locator("[aria-sort]").all_inner_texts() == ["FLOPs"]
    table.get_by_role("button", name="Method").click()
    assert methods(table) == ["file", "poor", "poorer", "quick", "slow"]
    table.get_by_role("button", name="Average precision").click()
    assert methods(table) == ["slow", "quick", "file", "poor", "poorer"]
    assert "0.590 (0.390 to 0.790)" in table.locator("tbody tr").nth(1).inner_text()


def test_quality_is_drawn_against_cost_with_labels_that_can_be_read(page):
    figure = page.locator("#table-1 figure").first
    boxes = {name: figure.get_by_text(name, exact=True).bounding_box() for name in ("slow", "quick", "poor", "poorer")}
    assert boxes["quick"]["x"] < boxes["poor"]["x"] < boxes["slow"]["x"]
    assert boxes["slow"]["y"] < boxes["poor"]["y"]
    for a, b in combinations(boxes.values(), 2):
        sides = (("x", "width"), ("y", "height"))
        assert any(a[at] + a[size] <= b[at] or b[at] + b[size] <= a[at] for at, size in sides)
    assert "none recorded: file" in figure.inner_text()
    page.get_by_text("Quality against FLOPs").click()
    assert page.get_by_text("Scoring FLOPs").is_visible()


def test_published_rows_stand_apart(page):
    measured, published = page.locator("#measured"), page.locator("#published")
    assert "WildGuard" not in measured.inner_text() and "quick" not in published.inner_text()
    assert published.locator("caption").all_inner_texts() == ["Published, not measured here"] * 6
    colour = "element => getComputedStyle(element).backgroundColor"
    assert published.evaluate(colour) != measured.evaluate(colour)
    table = published.locator("table").first
    assert table.locator("tbody tr").first.inner_text().split() == ["WildGuard", "0.817", "0.551", "0.928", "0.972"]
    table.get_by_role("button", name="ToxicChat").click()
    assert table.locator("tbody tr").first.inner_text().split()[:2] == ["Rep-Sim", "Llama-3.1-8B"]


def test_text_stays_text_and_the_page_fits_a_phone(page):
    assert methods(page.locator("#table-2")) == [MARKUP, "<b>bold</b>"]
    assert MARKUP in page.locator("#table-2 tbody th").first.get_attribute("title")
    assert {MARKUP, "<b>bold</b>"} <= set(page.locator("#table-2 svg text").all_text_contents())
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.title() == "Rowsift: leaderboard"
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
