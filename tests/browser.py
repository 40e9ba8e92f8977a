"""Real Chromium, which may load nothing but files."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

QUIET = "--disable-background-networking --disable-component-update --disable-sync --disable-quic"


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        flags = [*QUIET.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser
        browser.close()


def open_page(browser, path, width=1366, height=800, **options):
    """`page.faults` gathers console messages, errors, dialogs and requests for anything else."""
    page = browser.new_page(viewport={"width": width, "height": height}, offline=True, **options)
    page.faults = faults = []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
    page.on("request", lambda asked: asked.url.startswith("file:") or faults.append(asked.url))
    page.goto(path.as_uri())
    page.wait_for_function("() => !document.querySelector('figure:not(details *) > div:empty')")
    return page
