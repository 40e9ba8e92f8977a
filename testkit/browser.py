"""Real Chromium, which may load nothing but files."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from testkit import needs, system_only

QUIET = "--disable-background-networking --disable-component-update --disable-sync --disable-quic"


@contextmanager
def chromium() -> Iterator[Any]:
    """Start Chromium under Playwright."""
    system_only("a browser")
    needs(shutil.which("chromium"), "chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = [*QUIET.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser
        browser.close()


def open_page(
    browser: Any, path: Path, width: int = 1366, height: int = 800, **options: Any
) -> Any:
    """Open a file, and wait until its figures are drawn.

    `page.faults` gathers console messages, errors, dialogs and requests for anything but files.
    """
    page = browser.new_page(viewport={"width": width, "height": height}, offline=True, **options)
    faults: list[str] = []
    page.faults = faults
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("dialog", lambda dialog: dialog.dismiss())
    page.on(
        "request", lambda asked: None if asked.url.startswith("file:") else faults.append(asked.url)
    )
    page.goto(path.as_uri())
    page.wait_for_function("() => !document.querySelector('figure:not(details *) > div:empty')")
    return page
