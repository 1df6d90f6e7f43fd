"""Keeps the node from going to sleep, where the system offers a way. Servers do not sleep; laptops do."""

import threading


class WakeLock:
    def __init__(self) -> None:
        self._release: threading.Event | None = None

    def set(self, wanted: bool) -> None:
        if wanted and self._release is None:
            self._release = threading.Event()
            threading.Thread(target=_stay_awake, args=(self._release,), daemon=True).start()
        elif not wanted and self._release:
            self._release.set()
            self._release = None


def _stay_awake(release: threading.Event) -> None:
    # In a thread of its own: wakepy talks to D-Bus, and must leave in the thread in which it entered.
    from wakepy import keep

    with keep.running(on_fail="pass"):
        release.wait()
