import pytest
from playwright.sync_api import expect

from tests.support.browser import launch_chromium
from tests.support.web_harness import LOGIN

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser_tab():
    """Yield one tab per module, since opening a tab takes longer than most tests."""
    with launch_chromium() as browser:
        yield browser.new_page(http_credentials=LOGIN)


@pytest.fixture
def page(browser_tab, harness):
    """Return the tab, with an `open(path)` method that navigates to a path on the module's harness."""
    browser_tab.set_viewport_size({"width": 1200, "height": 800})
    browser_tab.open = lambda path: browser_tab.goto(harness.url + path)
    return browser_tab


@pytest.fixture(scope="module")
def login_url(harness):
    """Yield the base URL of an exporter that requires a login, on the Redis of the module's harness."""
    with harness.start_login_exporter() as exporter:
        yield f"http://{exporter.address}"
