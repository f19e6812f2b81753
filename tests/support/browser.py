"""Headless Chromium. ``python -m tests.support.browser`` takes the README's picture."""

import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path

from selenium import webdriver

from graphlife import testing
from tests.support import ROOT
from tests.support.boots import command, failing_boot, logging_to

_QUIET = "gpu", "quic", "background-networking", "component-update", "sync"


@contextlib.contextmanager
def chromium():
    """From ``PATH``, so that Selenium downloads nothing."""
    options, driver = webdriver.ChromeOptions(), shutil.which("chromedriver")
    options.binary_location = shutil.which("chromium")
    flags = [
        "--headless",
        "--no-first-run",
        "--hide-scrollbars",
        *(f"--disable-{feature}" for feature in _QUIET),
    ]
    for flag in [*flags, "--window-size=1280,1000"] + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.set_page_load_timeout(60)
        yield browser


def eight_ranks(folder):
    """Each captures 100 graphs, but for rank 5, which fails in its 86th."""
    body = functools.partial(failing_boot, rank=5, skip=85, sizes=range(50, 0, -1))
    testing.run_ranks(body, 8, env=logging_to(folder))
    return folder


def page_of(folder):
    command(folder, "--html", folder / "report.html")
    return (folder / "report.html").as_uri()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as logs, chromium() as browser:
        browser.get(page_of(eight_ranks(Path(logs))))
        end = browser.execute_script("return document.querySelector('#holdings').offsetTop")
        browser.set_window_size(1280, end + 450)
        browser.save_screenshot(ROOT / "docs" / "report.png")
