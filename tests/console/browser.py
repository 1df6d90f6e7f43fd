"""Real Chromium, which can reach nothing but loopback."""

import os
import shutil

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_NAMES = ("chromium", "chromium-browser", "google-chrome")


def launch(playwright):
    program = os.environ.get("SLOTBOOK_TEST_CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), None)
    assert program, (
        "The console's tests need Chromium. Install it (`apt-get install chromium`), or set SLOTBOOK_TEST_CHROMIUM."
    )
    return playwright.chromium.launch(executable_path=program, args=_FLAGS)
