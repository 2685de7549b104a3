import os
import shutil

import pytest
from observability.watching import otlp_receiver
from playwright.sync_api import sync_playwright

# No name resolves, and Chromium's own errands are off, so it can reach nothing but our server.
KEEP_TO_THIS_MACHINE = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--disable-gpu",
]


@pytest.fixture(autouse=True)
def no_telemetry_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def otlp(monkeypatch, no_telemetry_settings):
    with otlp_receiver() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        yield receiver


@pytest.fixture
def page():
    """Playwright keeps an event loop on this thread, so the browser must not outlive the test."""
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert chromium, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=KEEP_TO_THIS_MACHINE)
        yield browser.new_page(viewport={"width": 1280, "height": 900})
        browser.close()
