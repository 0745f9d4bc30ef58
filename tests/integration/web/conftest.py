"""Browser fixtures: one browser per test module, and one tab per viewport size."""

import shutil
import time

import pytest
from playwright.sync_api import expect

from tests.conftest import require_dependency
from tests.support.browser import DESKTOP_VIEWPORT, PHONE_VIEWPORT, launch_chromium

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def promtool():
    return require_dependency(shutil.which("promtool"), "promtool, from Prometheus")


@pytest.fixture(scope="module")
def chrome():
    with launch_chromium(require_dependency(shutil.which("chromium"), "Chromium")) as browser:
        yield browser


@pytest.fixture(scope="module")
def open_tabs(chrome):
    """The browser's time zone differs from that of every station and coordinator in the tests."""
    return {
        "desktop": chrome.new_page(viewport=DESKTOP_VIEWPORT, timezone_id="Asia/Tokyo"),
        "phone": chrome.new_page(viewport=PHONE_VIEWPORT, timezone_id="Asia/Tokyo", has_touch=True, is_mobile=True),
    }


@pytest.fixture
def tabs(open_tabs):
    """Both tabs. Teardown asserts that no request was external, no script failed or was injected, and the page fits."""
    requested_urls = []
    errors = []
    listeners = {
        "request": lambda request: requested_urls.append(request.url),
        "pageerror": lambda error: errors.append(error),
    }
    for tab in open_tabs.values():
        for event, listener in listeners.items():
            tab.on(event, listener)
    yield list(open_tabs.values())
    page_states = []
    for tab in open_tabs.values():
        page_states.append(tab.evaluate("[window.hit, document.documentElement.scrollWidth]"))
        for event, listener in listeners.items():
            tab.remove_listener(event, listener)
    assert not errors
    assert all(url.startswith(("http://127.0.0.1:", "file:")) for url in requested_urls)
    for tab, (hit, width) in zip(open_tabs.values(), page_states, strict=True):
        assert hit is None and (tab.url == "about:blank" or width <= tab.viewport_size["width"])


@pytest.fixture(params=["desktop", "phone"])
def tab(request, tabs, open_tabs):
    return open_tabs[request.param]


@pytest.fixture
def move_clock(monkeypatch):
    real_time = time.time
    return lambda offset_s: monkeypatch.setattr(time, "time", lambda: real_time() + offset_s)
