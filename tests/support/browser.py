"""Runs headless Chromium with its background networking disabled."""

import os
import shlex
import subprocess
import sysconfig
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

DESKTOP_VIEWPORT = {"width": 1150, "height": 800}
PHONE_VIEWPORT = {"width": 320, "height": 740}
NO_NETWORK_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
NO_GPU_FLAGS = ["--disable-gpu", "--disable-software-rasterizer"]  # GPU emulation is slow


@contextmanager
def launch_chromium(path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=[*NO_NETWORK_FLAGS, *NO_GPU_FLAGS, "--no-proxy-server"]
        )
        try:
            yield browser
        finally:
            browser.close()


def refresh_page(tab):
    """Trigger the page's periodic refresh immediately."""
    tab.evaluate("refreshPage()")


def is_on_screen(locator):
    """Return whether the element is in the viewport and not covered by another element."""
    return locator.evaluate("""element => {
        const box = element.getClientRects()[0];
        if (!box) return false;
        return element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    }""")


def read_text(tab, selector):
    """Return the element's visible text, with each run of whitespace as one space."""
    return " ".join(tab.inner_text(selector).split())


def assert_labels_are_readable(tab):
    """Assert that no two axis labels of a chart overlap or touch, and that none is off the screen."""
    unreadable_labels = tab.evaluate("""() => [...document.querySelectorAll(".plot")].flatMap(plot => {
        const labels = [...plot.querySelectorAll(".tick, .level span")].filter(label => label.offsetWidth);
        const boxes = labels.map(label => {
            const range = document.createRange();
            range.selectNodeContents(label);
            return range.getBoundingClientRect();
        });
        const overlap = (a, b) =>
            a.left < b.right + 4 && b.left < a.right + 4 && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
        const isUnreadable = box =>
            box.left < 0 || box.right > innerWidth || boxes.some(other => other !== box && overlap(box, other));
        return labels.filter((_, index) => isUnreadable(boxes[index])).map(label => label.textContent);
    })""")
    assert not unreadable_labels, unreadable_labels


def run_page_command(locator, directory, **placeholders):
    """Paste the element's text into a shell, with `placeholders` filled in. Return the standard output."""
    command = locator.inner_text()
    for placeholder, value in placeholders.items():
        command = command.replace(f" {placeholder}", f" {shlex.quote(str(value))}")
    default_home = directory / "default state"
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    environment = os.environ | {"XDG_STATE_HOME": str(default_home), "PATH": path}
    output = subprocess.check_output(command, shell=True, cwd="/", env=environment, text=True)
    assert not default_home.exists()
    return output
