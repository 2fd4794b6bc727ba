"""Headless Chromium, for the browser tests."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import Error, sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
HOW_TO_GET_IT = (
    "Chromium could not be started. Install it (`apt-get install chromium fonts-noto-cjk`, or "
    "`playwright install chromium`), or set TRIPTYCH_CHROMIUM to the path of its executable."
)


@contextmanager
def chromium():
    """The browser that the setting names, else the first on PATH, else Playwright's own."""
    on_path = next(filter(None, map(shutil.which, NAMES)), None)
    path = os.environ.get("TRIPTYCH_CHROMIUM") or on_path
    with sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=path)
        except Error as error:
            raise RuntimeError(f"{HOW_TO_GET_IT} ({error.message.splitlines()[0]})") from None
        yield browser
        browser.close()
