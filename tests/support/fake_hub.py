"""Serves the routes of the Hugging Face hub that Slotbook uses, with faults on demand."""

import hashlib
import json
import math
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
        self.limited = []  # (a part of the path, the headers of a 429), each once
        self.xet_above = math.inf  # bytes
        self.paths = []
        super().__init__()

    def publish(self, repo, files):
        """Adds a commit and returns its hash. `files` is a folder, or contents by name."""
        files = files if isinstance(files, dict) else {path.name: path.read_bytes() for path in files.iterdir()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.branches[repo], self.commits[commit] = commit, files
        return commit

    def handle(self, request):
        self.authorizations.append(request.headers.get("authorization"))
        self.paths.append(request.path)
        if self.limited and self.limited[0][0] in request.path:
            request.answer(429, **self.limited.pop(0)[1])
            return
        if request.path.startswith("/xet/"):
            self._answer_as_xet(request)
            return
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
            request.answer(
                200, json.dumps({"id": repo, "sha": commit, "gated": repo in self.gated and "manual"}).encode()
            )
        elif route == "tree":
            request.answer(200, json.dumps([_entry(*file) for file in self.commits[commit].items()]).encode())
        elif repo in self.gated:
            request.answer(403, x_error_code="GatedRepo")
        elif len(content := self.commits[commit][name]) > self.xet_above:
            self._xet_file = name, content
            xet = {"x_xet_hash": "1" * 64, "x_xet_refresh_route": f"{self.url}/xet/token", "x_repo_commit": commit}
            request.answer(200 if request.command == "HEAD" else 400, **xet)
        else:
            self._send_file(request, name, self.tamper(name, self.commits[commit][name]))

    def _answer_as_xet(self, request):
        """Follows Xet's download protocol for the last large file, as one xorb of chunks that are not compressed."""
        (name, content), size = self._xet_file, 1 << 16
        chunks = [content[at : at + size] for at in range(0, len(content), size)]
        xorb = b"".join(2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in chunks)
        start = int(re.match(r"bytes=(\d+)", request.headers.get("range", "bytes=0"))[1])
        if request.path == "/xet/token":
            token = {"casUrl": f"{self.url}/xet", "accessToken": "xet", "exp": 1 << 32}
            request.answer(200, json.dumps(token).encode(), content_type="application/json")
        elif request.path == "/xet/xorb":
            request.answer(206, xorb[start:])
        elif not request.path.startswith("/xet/v1/reconstructions/"):
            request.answer(404)
        elif start >= len(content):
            request.answer(416)
        else:
            self.downloads.append((name, start))
            first, offset = divmod(start, size)
            span, url_range = {"start": first, "end": len(chunks)}, {"start": first * (size + 8), "end": len(xorb) - 1}
            plan = {
                "offset_into_first_range": offset,
                "terms": [{"hash": "2" * 64, "unpacked_length": len(content) - first * size, "range": span}],
                "fetch_info": {"2" * 64: [{"range": span, "url": f"{self.url}/xet/xorb", "url_range": url_range}]},
            }
            request.answer(200, json.dumps(plan).encode(), content_type="application/json")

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
