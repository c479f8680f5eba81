import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import needs_namespace

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    needs_namespace()  # Chromium calls home otherwise.
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("no chromium on the PATH")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium)
        yield launched
        launched.close()


@pytest.fixture
def tab(browser):
    """An empty page, on which a script's error or a breach of the page's policy fails the test."""
    opened, faults = browser.new_page(), []
    opened.on("pageerror", faults.append)
    opened.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    yield opened
    opened.close()
    assert faults == []
