"""Drives real Chromium, which can reach nothing but loopback."""

import os
import shutil
from urllib.parse import urlsplit

from tests.support.waiting import PATIENCE_S

HOST = "slotbook.test"
"""Loopback, under a name that makes it another site than the sign-on provider's, and no secure context."""
DESKTOP, NARROW = {"width": 1360, "height": 860}, {"width": 375, "height": 720}

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
"""The first is the quickest, since it draws no window around each test's page."""


def launch(playwright):
    program = os.environ.get("SLOTBOOK_TEST_CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
    assert program, (
        "These tests need Chromium: `apt-get install chromium-headless-shell`, or set SLOTBOOK_TEST_CHROMIUM."
    )
    return playwright.chromium.launch(executable_path=program, args=_FLAGS)


class Console:
    """Acts as one person's browser, and notes in `faults` whatever a page must never do."""

    def __init__(self, browser, server, **options):
        self.origin = f"http://{HOST}:{server.port}"
        self.context = browser.new_context(**{"viewport": DESKTOP, "locale": "en-GB", "timezone_id": "UTC"} | options)
        self.context.set_default_timeout(1000 * PATIENCE_S)
        self.page = self.context.new_page()
        self.faults, self.requests, self.refusals_expected = [], [], set()
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", self._note_message)
        self.page.on("request", self._note_request)
        self.dialog, self.toast = self.page.get_by_role("dialog"), self.page.locator(".toast")

    def sign_in(self, key, at=""):
        self.page.goto(f"{self.origin}/console#/{at}")
        self.page.get_by_label("Key", exact=True).fill(key)
        self.page.keyboard.press("Enter")
        self.page.get_by_role("navigation").wait_for()
        return self.loaded()

    def go(self, at):
        old = self.page.query_selector("main")
        self.page.goto(f"{self.origin}/console#/{at}")
        old.wait_for_element_state("hidden")
        return self.loaded()

    def loaded(self):
        self.page.locator(".live[aria-busy]").first.wait_for(state="detached")
        return self

    def refresh(self):
        """Makes the page refresh at once, as it does when its tab is shown again."""
        self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def press(self, name, within=None):
        (within or self.page).get_by_role("button", name=name, exact=True).click()

    def fill(self, **fields):
        """Fills in the open dialog's fields, by their names in the request."""
        for name, value in fields.items():
            control = self.dialog.locator(f"[name={name}]")
            is_menu = control.evaluate("control => control.matches('select')")
            (control.select_option if is_menu else control.fill)(str(value))

    def submit(self, name, /, **fields):
        self.fill(**fields)
        asked = self.dialog.element_handle()
        self.press(name, self.dialog)
        asked.wait_for_element_state("hidden")

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def stat(self, name):
        return self.page.locator(".stats .card", has=self.page.get_by_text(name, exact=True)).locator("strong")

    def row(self, text):
        return self.page.get_by_role("row").filter(has_text=text)

    def download(self, within):
        with self.page.expect_download() as begun:
            within.get_by_role("link", name="Download CSV").click()
        return begun.value.path().read_text()

    def _note_message(self, message):
        """Chromium reports violations of the content security policy here, and every answer that is a refusal."""
        is_expected = "Failed to load" in message.text and any(f"{r}" in message.text for r in self.refusals_expected)
        # A form that is half filled in is priced too, if the next key is slow to come.
        is_expected |= message.location["url"].endswith(("/quotes", "/preview")) and "status of 4" in message.text
        if message.type == "error" and not is_expected:
            self.faults.append(f"{message.text} {message.location['url']}")

    def _note_request(self, request):
        self.requests.append(request.url.removeprefix(self.origin))
        if urlsplit(request.url).hostname != HOST and not request.is_navigation_request():
            self.faults.append(f"It asked another host: {request.url}")
