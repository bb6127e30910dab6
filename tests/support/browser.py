"""The browser for page tests and screenshots."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from jobwatch_exporter.demo.server_process import find_program


@contextmanager
def launch_chromium():
    """Yield the system's Chromium, since Playwright's own build would have to be downloaded."""
    with sync_playwright() as playwright:
        browser_arguments = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=find_program("chromium"), args=browser_arguments)
