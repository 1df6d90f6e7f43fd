"""Follows a page of the manual as a reader would, and checks what each example prints.

The page's fenced blocks are taken in order:

- An `sh` or `python` block is run, and must succeed. Variables that it exports hold for the later blocks.
- A `text` block is what the block before it must print. In it, `...` stands for any text.
- A `yaml` block whose first line is a comment with a file's name is saved as that file.
- An `sh` block whose first line begins with `# Needs` says why it cannot run here, and is skipped.
- A placeholder such as `BOOKING_ID` is replaced with the last such value that an example printed.
"""

import json
import re
import shlex
import subprocess
import sys

from tests.docs.pages import blocks
from tests.support.locations import ROOT
from tests.support.waiting import PATIENCE_S

CANNOT_RUN = "# Needs "

_PLACEHOLDERS = {
    "YOUR_KEY": r"sk-slotbook-\w+",
    "KEY_ID": r"(?<=Made key )\w+",
    "BOOKING_ID": r"\bbk_[0-9a-f]{16}",
    "DEVICE_ID": r"\bsimulated-\S+-\d+",
    "CODE": r"(?<=--confirm )\S+",
}
_RANDOM_IDS = r"\b(bk|key|mnt)_[0-9a-f]{16}|\b(simulated)-\S+-\d+"
# `make test` is what runs this, and the quick start's own test runs `make up`. So here a target only has to exist.
_CHECKING_MAKE = f'make() {{ grep -q "^$1:" {shlex.quote(str(ROOT / "Makefile"))}; }}'
_SAVE_ENVIRONMENT = "python -Sc 'import json, os; print(json.dumps(dict(os.environ)))' > .environment"


def matches(shown, printed):
    """Says whether a page shows this output, apart from white space, random ids and what `...` leaves out."""
    shown, printed = (" ".join(re.sub(_RANDOM_IDS, r"\1\2", text).split()) for text in (shown, printed))
    return bool(re.fullmatch(".*?".join(re.escape(part.strip()) for part in shown.split("...")), printed))


class Reader:
    """One person at a terminal in the server's folder, who remembers what the examples have printed."""

    def __init__(self, server, seen=""):
        self.server, self.seen = server, seen
        self.env = server.env | {"SLOTBOOK_URL": server.url}  # The machine may have other Slotbooks.

    def follow(self, page, from_heading=None):
        """Goes through the page, or its rest from a heading, and returns how many examples ran."""
        first_line = page.read_text().splitlines().index(from_heading) if from_heading else 0
        ran, printed = 0, None
        for block in (block for block in blocks(page) if block.map[0] >= first_line):
            place, text = f"{page.name}:{block.map[0] + 1}", block.content.replace(":8000", f":{self.server.port}")
            if block.info == "text":
                assert printed is not None, f"{place} shows output, but no example has run before it."
                assert matches(text, printed), f"{place} shows\n{text}\nbut the example printed\n{printed}"
            elif block.info == "yaml":
                if name := re.match(r"# (\S+\.yaml)\n", text):
                    (self.server.folder / name[1]).write_text(text)
            elif not text.startswith(CANNOT_RUN):
                printed = self._run(place, block.info, self._fill_in(text))
                self.seen += printed
                ran += 1
        return ran

    def _fill_in(self, code):
        code = re.sub(r"^slotbook (up|doctor)\b", rf"\g<0> --port {self.server.port}", code, flags=re.MULTILINE)
        names = "|".join(_PLACEHOLDERS)
        return re.sub(rf"\b({names})\b", lambda name: re.findall(_PLACEHOLDERS[name[0]], self.seen)[-1], code)

    def _run(self, place, language, code):
        if code.startswith("slotbook up"):  # It keeps running, as if in a terminal of its own.
            return self.server.start(*shlex.split(code)).output
        script = {"sh": code, "python": shlex.join([sys.executable, "-c", code])}[language]
        done = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", f"{_CHECKING_MAKE}\n{script}\n{_SAVE_ENVIRONMENT}"],
            cwd=self.server.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=3 * PATIENCE_S,
        )
        print(f"{place}\n{code}\n{done.stdout}")
        assert done.returncode == 0, f"{place} exited with {done.returncode}:\n{code}\n{done.stdout}"
        self.env = json.loads((self.server.folder / ".environment").read_text())
        return done.stdout
