"""Serves the routes of the Hugging Face hub that Slotbook uses, with faults on demand."""

import hashlib
import json
import re
from urllib.parse import unquote, urlsplit

from tests.support.local_http import LocalHttp


class FakeHub(LocalHttp):
    """Serves the repositories that a test publishes. Its attributes switch the faults on."""

    def __init__(self):
        self.branches = {}
        self.commits = {}
        self.gated = set()
        self.downloads = []  # (file, first byte)
        self.tamper = lambda name, content: content
        self.cut_after = None  # bytes, once
        self.pause_after = self.go_on = None  # bytes, once; and the event that ends the pause
        self.honours_range = True
        self.authorizations = []
        super().__init__()

    def publish(self, repo, files):
        """Adds a commit and returns its hash. `files` is a folder, or contents by name."""
        files = files if isinstance(files, dict) else {path.name: path.read_bytes() for path in files.iterdir()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.branches[repo], self.commits[commit] = commit, files
        return commit

    def handle(self, request):
        self.authorizations.append(request.headers.get("authorization"))
        if request.path == "/api/whoami-v2":
            request.answer(401)
            return
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        if not (known := re.fullmatch(pattern, unquote(urlsplit(request.path).path))):
            request.answer(404)
            return
        repo, route, revision, name = known.groups()
        commit = self.branches.get(repo) if revision == "main" else revision
        if repo not in self.branches:
            request.answer(401, x_error_code="RepoNotFound")
        elif commit not in self.commits:
            request.answer(404, x_error_code="RevisionNotFound")
        elif route == "revision":
            request.answer(200, json.dumps({"id": repo, "sha": commit}).encode())
        elif route == "tree":
            request.answer(200, json.dumps([_entry(*file) for file in self.commits[commit].items()]).encode())
        elif repo in self.gated:
            request.answer(403, x_error_code="GatedRepo")
        else:
            self._send_file(request, name, self.tamper(name, self.commits[commit][name]))

    def _send_file(self, request, name, content):
        start = int(request.headers.get("range", "bytes=0-")[6:-1]) if self.honours_range else 0
        self.downloads.append((name, start))
        body = content[start:]
        if self.cut_after and len(body) > self.cut_after:
            body, self.cut_after = body[: self.cut_after], None
        pause_at = len(body)
        if self.pause_after and len(body) > self.pause_after:
            pause_at, self.pause_after = self.pause_after, None
        request.answer(206 if start else 200, body[:pause_at], length=len(content) - start)
        if body[pause_at:]:
            self.go_on.wait()
            request.wfile.write(body[pause_at:])


def _entry(name, content):
    blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
    entry = {"type": "file", "path": name, "size": len(content), "oid": blob}
    if not name.endswith(".json"):
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry
