"""Stands in for the Hugging Face hub's S3 gateway and its CDN, as the hub's documentation describes them."""

import hashlib
import hmac
import re
import secrets
import threading
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.support.local_http import LocalHttp

CREDENTIALS = {"AWS_ACCESS_KEY_ID": "HFAKtest", "AWS_SECRET_ACCESS_KEY": "test-secret"}
_MODIFIED = "Tue, 01 Jan 2030 00:00:00 GMT"
_BAD_KEY = re.compile(r"^/|/$|//|\.\./|^\./|\.\.$|\\|\0")
_PAGE = 7


class _Cdn(LocalHttp):
    def __init__(self):
        self.contents, self.headers = {}, []
        super().__init__()

    def handle(self, request):
        self.headers.append(dict(request.headers))
        content = self.contents[request.path]
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers["range"] or "")):
            return request.answer(200, content)
        first, last = int(wanted[1]), min(int(wanted[2]), len(content) - 1)
        return request.answer(206, content[first : last + 1], content_range=f"bytes {first}-{last}/{len(content)}")


class HubBucket(LocalHttp):
    """Its one bucket is `Lab/logs`."""

    def __init__(self):
        self.files, self.cdn, self.requests, self.honours_conditions = {}, _Cdn(), 0, True
        self.is_public, self._lock = False, threading.Lock()
        super().__init__()

    def close(self):
        self.cdn.close()
        super().close()

    def handle(self, request):
        url, body = urlsplit(request.path), request.rfile.read(int(request.headers["content-length"] or 0))
        query, path = dict(parse_qsl(url.query, keep_blank_values=True)), unquote(url.path)
        with self._lock:
            self.requests += 1
            is_open = self.is_public and request.command in ("GET", "HEAD")
            if not (is_open or _is_signed(request, url.path, query)):
                return _refuse(request, 403, "SignatureDoesNotMatch")
            if "aws-chunked" in str(request.headers) or request.headers["x-amz-trailer"]:
                return _refuse(request, 501, "NotImplemented")
            if not f"{path}/".startswith("/Lab/logs/"):
                return _refuse(request, 404, "NoSuchBucket")
            if key := path.removeprefix("/Lab/logs")[1:]:
                return self._on_file(request, key, body)
            return self._delete_many(request, body) if "delete" in query else self._list(request, query)

    def _on_file(self, request, key, body):
        if _BAD_KEY.search(key):
            return _refuse(request, 400, "InvalidArgument")
        if request.command == "PUT":
            if self.honours_conditions and request.headers["if-none-match"] == "*" and key in self.files:
                return _refuse(request, 412, "PreconditionFailed")
            source = request.headers["x-amz-copy-source"]
            self.files[key] = self.files[unquote(source).lstrip("/").removeprefix("logs/")] if source else body
            return request.answer(200, etag=_tag(self.files[key]))
        if key not in self.files:
            return _refuse(request, 404, "NoSuchKey")
        if request.command == "DELETE":
            del self.files[key]
            return request.answer(204)
        if request.command == "HEAD":
            return request.answer(200, length=len(self.files[key]), etag=_tag(self.files[key]), last_modified=_MODIFIED)
        self.cdn.contents[path := f"/{secrets.token_hex(8)}"] = self.files[key]
        return request.answer(302, location=self.cdn.url + path)

    def _delete_many(self, request, body):
        keys = re.findall(r"<Key>(.*?)</Key>", body.decode())
        for key in keys:
            self.files.pop(key, None)
        deleted = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
        request.answer(200, f"<DeleteResult>{deleted}</DeleteResult>".encode())

    def _list(self, request, query):
        if query.get("list-type") != "2" or query.get("delimiter", "/") != "/":
            return _refuse(request, 501, "NotImplemented")
        prefix, after = query.get("prefix", ""), query.get("continuation-token") or query.get("start-after", "")
        names = {key for key in self.files if key.startswith(prefix)}
        if "delimiter" in query:
            names = {prefix + "".join(key.removeprefix(prefix).partition("/")[:2]) for key in names}
        page, parts = (later := sorted(name for name in names if name > after))[:_PAGE], []
        for name in page:
            if name.endswith("/"):
                parts.append(f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>")
            else:
                about = f"<Size>{len(self.files[name])}</Size><ETag>{_tag(self.files[name])}</ETag>"
                about += "<LastModified>2030-01-01T00:00:00Z</LastModified>"
                parts.append(f"<Contents><Key>{escape(name)}</Key>{about}</Contents>")
        more = f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>" if page != later else ""
        return request.answer(200, f"<ListBucketResult>{''.join(parts)}{more}</ListBucketResult>".encode())


def _tag(content):
    return f'"{hashlib.sha256(content).hexdigest()}"'


def _refuse(request, status, code):
    request.answer(status, b"" if request.command == "HEAD" else f"<Error><Code>{code}</Code></Error>".encode())


def _is_signed(request, path, query):
    """Checks AWS's signature, which must be of the gateway's one region and cover the namespace in the path."""
    form = r"AWS4-HMAC-SHA256 Credential=HFAKtest/(\d+/us-east-1/s3/aws4_request), SignedHeaders=(\S+), Signature=(\w+)"
    if not (found := re.fullmatch(form, request.headers["authorization"] or "")):
        return False
    scope, names, signature = found.groups()
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    parameters = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(query.items()))
    canonical = "\n".join([request.command, path, parameters, headers, names, request.headers["x-amz-content-sha256"]])
    text = (
        f"AWS4-HMAC-SHA256\n{request.headers['x-amz-date']}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
    )
    key = f"AWS4{CREDENTIALS['AWS_SECRET_ACCESS_KEY']}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature
