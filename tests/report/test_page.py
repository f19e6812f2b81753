"""The page, as headless Chromium shows it."""

import functools
import json
import shutil

import pytest

from graphlife import testing
from tests.support.boots import boot, engine_boot, failing_boot, logging_to
from tests.support.helpers import read_events
from tests.support.monitoring import served

if not (shutil.which("chromium") and shutil.which("chromedriver")):
    pytest.skip("needs chromium and chromedriver", allow_module_level=True)

from tests.support.browser import chromium, eight_ranks, page_of

HOSTILE = "</title></div>\"'><script>alert(1)</script><img src=x onerror=alert(1)>{{7*7}}&lt;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


def elements(within, selector):
    return within.find_elements("css selector", selector)


def boxes(browser, within, selector):
    script = "return [...arguments[0].querySelectorAll(arguments[1])].map(%s)"
    return browser.execute_script(script % "e => e.getBoundingClientRect()", within, selector)


def assert_self_contained(browser):
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert elements(browser, "script, link, img, [src], [href]") == []
    assert browser.get_log("browser") == []


def test_eight_ranks_with_a_hundred_graphs(browser, tmp_path):
    browser.get(page_of(eight_ranks(tmp_path)))
    assert_self_contained(browser)
    assert elements(browser, "h1")[0].text.startswith("ERROR: rank 5 failed in 'boot/draft'")
    assert {label.text for label in elements(browser, ".blamed")} == {"rank 5"}

    tracks = elements(browser, "#timeline .track")
    assert [len(elements(track, ".capture.failed")) for track in tracks] == [0] * 5 + [1, 0, 0]
    for rank, track in enumerate(tracks):
        script = "return [...arguments[0].querySelectorAll('.capture')].map(bar => bar.title)"
        tips = [tip.partition(", and ")[2] for tip in browser.execute_script(script, track)]
        assert sum(1 + int(tip.split()[0] if tip else 0) for tip in tips) == (
            86 if rank == 5 else 100
        )
        outer, target, draft = boxes(browser, track, ".session")
        assert outer["left"] <= target["left"] < target["right"] <= draft["left"] + 1
        assert draft["right"] <= outer["right"] + 1 <= track.rect["x"] + track.rect["width"] + 2
        for bar in boxes(browser, track, ".capture"):
            assert bar["top"] >= draft["bottom"] and target["left"] <= bar["left"] <= draft["right"]

    assert "boot/target" in elements(browser, "#memory .key")[0].text
    charts = elements(browser, "#memory svg")
    for chart in charts:
        heights = sorted(box["height"] for box in boxes(browser, chart, "polygon"))
        assert 0 < heights[-2] < heights[-1] <= chart.rect["height"]
    assert len(charts) == 8

    peers, culprit = elements(browser, "#holdings details")
    assert peers.text.startswith("ranks 0-4, 6, 7") and len(elements(peers, "code")) == 100
    assert all(
        words in peers.text for words in ("channel all_reduce#0", "workspace kv#0", "pinned")
    )
    assert culprit.text == "rank 5"
    elements(culprit, "summary")[0].click()
    assert "decode/16" in culprit.text and len(elements(culprit, "code")) == 85

    for width in (400, 1280):
        browser.set_window_size(width, 1000)
        assert browser.execute_script("return document.body.scrollWidth <= innerWidth")


def test_an_engines_boot_fits_two_screens(browser, tmp_path):
    testing.run_ranks(engine_boot, 2, env=logging_to(tmp_path), timeout=600)
    browser.set_window_size(1280, 1000)
    browser.get(page_of(tmp_path))
    assert_self_contained(browser)
    assert browser.execute_script("return document.body.scrollHeight") < 1600
    assert [chip.text for chip in elements(browser, "#holdings code")] == [
        "1,683 piecewise of sizes 1-512",
        "35 full of sizes 1-256",
        "3 full of sizes 1-4",
    ]
    (body,), (slowest,) = elements(browser, "body"), elements(browser, ".scroll details")
    assert "boot/target piecewise 1-512 (51) 1,683" in body.text
    assert slowest.text == "Graphs: the slowest 100 of 1,721"
    elements(slowest, "summary")[0].click()
    assert len(slowest.text.splitlines()) == 102


def test_names_and_errors_stay_text(browser, tmp_path):
    body = functools.partial(failing_boot, error=RuntimeError(f"{HOSTILE}\udc80"), name=HOSTILE)
    testing.run_ranks(body, 2, env=logging_to(tmp_path))
    browser.get(page_of(tmp_path))
    assert_self_contained(browser)
    assert elements(browser, "h1")[0].text.endswith(f"RuntimeError: {HOSTILE}\\udc80")
    assert elements(browser, ".bar.session")[0].get_attribute("title").startswith(f"{HOSTILE}: ")
    assert elements(browser, "#holdings td")[0].text == f"{HOSTILE}/target"


def test_days_of_serving_and_a_wrong_clock_do_not_squeeze_the_boot(browser, tmp_path):
    testing.run_ranks(boot, 2, env=logging_to(tmp_path))
    times = [event["time"] for event in read_events(tmp_path, 0)]  # so only the clocks differ
    for rank in range(2):
        events = read_events(tmp_path, rank)
        commit = max(n for n, event in enumerate(events) if event["event"] == "session.committed")
        for number, event in enumerate(events):
            event["time"] = times[number] + 5000 * rank + 3 * 86400 * (number > commit)
        (tmp_path / f"rank-{rank}.jsonl").write_text("\n".join(map(json.dumps, events)))
    browser.get(page_of(tmp_path))
    tracks = elements(browser, "#timeline .track")
    first, second = (boxes(browser, track, ".session")[0] for track in tracks)
    assert min(first["width"], second["width"]) > 200 > 10 * abs(first["right"] - second["right"])
    tips = [cut.get_attribute("title") for cut in elements(tracks[0], ".cut")]
    assert "72.0 h with no session open" in tips


def test_a_served_run(browser, tmp_path):
    browser.get(page_of(served(tmp_path)))
    assert_self_contained(browser)
    assert elements(browser, "h1")[0].text.endswith("Ranks 0, 1 closed all sessions.")
    rows = [row.text for row in elements(browser, "tr")]
    assert "0, 1 all closed boot, eager step 1 30 1" in rows
    assert "boot decode 8, 32 1, 2 30 44%" in rows
    assert "With the sizes 5, 17, it would have been 0%." in elements(browser, "body")[0].text
    for width in (400, 1280):
        browser.set_window_size(width, 1000)
        assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
