"""The HTTP client through which the client commands call Slotbook's API."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any
from urllib.parse import quote

import httpx

from cluster.cli.local_server import LocalServer, local_servers
from cluster.cli.output import say
from cluster.common.errors import SlotbookError

_TRUST = (
    "If Slotbook made its certificate, set SSL_CERT_FILE to a file with what `slotbook certificate` prints for its "
    "operator, and use a name or address of the server, or one in its tls.names."
)


class ApiError(SlotbookError):
    """The server answered with one of the API's errors."""

    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error["message"])
        self.code: str | None = error.get("code")
        self.type: str | None = error.get("type")
        self.next_available: str | None = error.get("next_available")


class Client:
    """Calls the server that SLOTBOOK_URL names, or else the one that runs on this machine.

    The `path` of a method is the segments that follow `/api/v1/`. Arguments that are None are left out, except by
    `patch` and `send`, in which null clears a field.
    """

    def __init__(self, url: str | None = None, timeout_s: float = 45) -> None:
        url = (url or os.environ.get("SLOTBOOK_URL", "")).strip().rstrip("/").removesuffix("/v1")
        url = url if "://" in url or not url else f"http://{url}"
        local = _find_local_server(url)
        self.url = local.url if local else url
        key = os.environ.get("SLOTBOOK_KEY", "").strip() or (local and local.key)
        if not (key and key.isascii() and key.isprintable()):
            raise SlotbookError(f"Set SLOTBOOK_KEY to your key for {self.url}.")
        self._headers = {"authorization": f"Bearer {key}"}
        # A server on this machine is reached without any proxy that the environment names.
        self._http = httpx.Client(timeout=timeout_s, trust_env=local is None)

    def get(self, *path: str, **query: object) -> Any:
        return self._call_api("GET", path, params=_without_none(query))

    def post(self, *path: str, query: dict[str, object] | None = None, confirmation: Any = None, **body: Any) -> Any:
        """Sends `body` as JSON. `query` and the `confirmation` code of a preview go in the URL."""
        return self.send(*path, body=_without_none(body), **{"confirmation": confirmation, **(query or {})})

    def send(self, *path: str, body: dict[str, object], **query: object) -> Any:
        """Posts `body` with its nulls, which clear fields."""
        return self._call_api("POST", path, params=_without_none(query), json=body)

    def put(self, /, *path: str, **body: object) -> Any:
        return self._call_api("PUT", path, json=body)

    def patch(self, /, *path: str, **body: object) -> Any:
        return self._call_api("PATCH", path, json=body)

    def delete(self, *path: str, **query: object) -> Any:
        return self._call_api("DELETE", path, params=_without_none(query))

    def print_csv(self, *path: str, **query: object) -> None:
        """Prints a report as CSV. A pipe gets the exact bytes, and a terminal gets them without control characters."""
        text = self._call_api("GET", path, params=_without_none(query) | {"format": "csv"})
        if sys.stdout.isatty():
            say(text.replace("\r\n", "\n").removesuffix("\n"))
        else:
            sys.stdout.buffer.write(text.encode())

    def metrics(self) -> str:
        return str(self._request("GET", "metrics", text_type="text/plain"))

    def own_tenant(self) -> str | None:
        """Returns the tenant that the key belongs to, or None for an operator's or a reader's key."""
        if not (caller := self.get("sign-in")["caller"]):
            raise SlotbookError(f"{self.url} does not take this key. It may be revoked or expired; check SLOTBOOK_KEY.")
        return caller["tenant"] and str(caller["tenant"])

    def own_models(self) -> list[str]:
        return [model["id"] for model in self.offered_models()]

    def offered_models(self) -> list[Any]:
        """Returns the models that the key may use. Unlike `get("models")`, it works for a tenant."""
        return list(self._request("GET", "v1/models")["data"])

    def get_all(self, *path: str, **query: object) -> list[Any]:
        """Returns the items of every page of a list."""
        page = self.get(*path, **query)
        items: list[Any] = page["data"]
        while page["has_more"]:
            page = self.get(*path, **query, after=items[-1]["id"])
            items += page["data"]
        return items

    def openai(self, method: str, *path: str, **content: Any) -> Any:
        """Calls one of OpenAI's routes, whose `path` follows `/v1/`."""
        return self._request(method, f"v1/{_joined(path)}", **content)

    def download(self, file_id: str, target: IO[bytes]) -> None:
        """Writes a stored file's content as it arrives."""
        url = f"{self.url}/v1/{_joined(('files', file_id, 'content'))}"
        with self._reaching(), self._http.stream("GET", url, headers=self._headers) as response:
            if not response.is_success:
                response.read()
                self._content_of(response)
            target.writelines(response.iter_bytes())

    def _call_api(self, method: str, path: tuple[str, ...], **content: Any) -> Any:
        return self._request(method, f"api/v1/{_joined(path)}", **content)

    def _request(self, method: str, path: str, text_type: str = "text/csv", **content: Any) -> Any:
        """Returns the JSON of the response, or its text if its content type is `text_type`."""
        with self._reaching():
            response = self._http.request(method, f"{self.url}/{path}", headers=self._headers, **content)
        if response.is_success and response.headers.get("content-type", "").startswith(text_type):
            return response.text
        return self._content_of(response)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            cure = _TRUST if "CERTIFICATE_VERIFY_FAILED" in str(error) else "Check that it runs, and SLOTBOOK_URL."
            raise SlotbookError(f"Cannot reach Slotbook at {self.url}: {error}. {cure}") from None

    def _content_of(self, response: httpx.Response) -> Any:
        """Returns the JSON of a success, and raises the error of any other response."""
        try:
            body: Any = None if response.is_success and not response.content else response.json()
            if response.is_success:
                return body
            raise ApiError(body["error"])
        except (ValueError, LookupError, TypeError):
            raise SlotbookError(
                f"{self.url} answered HTTP {response.status_code}, but not as Slotbook does. It may be starting; "
                "otherwise check SLOTBOOK_URL."
            ) from None


def _joined(path: tuple[str, ...]) -> str:
    """Dots are escaped too, so that a name of ".." stays a name."""
    return "/".join(quote(part, safe="", errors="replace").replace(".", "%2E") for part in path)


def _without_none(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _find_local_server(url: str) -> LocalServer | None:
    """Returns the server on this machine that has this URL, if there is one.

    Without a URL there must be exactly one server. A read-only one counts only if there is no other.
    """
    servers = local_servers()
    if url:
        return next((s for s in servers if s.url == url.replace("//localhost:", "//127.0.0.1:")), None)
    servers = [server for server in servers if not server.read_only] or servers
    if not servers:
        raise SlotbookError(
            "No Slotbook is serving on this machine. Start one with `slotbook up`, or point at one with "
            "SLOTBOOK_URL and SLOTBOOK_KEY."
        )
    if len(servers) > 1:
        choices = ", ".join(f"{server.url} ({server.state})" for server in servers)
        raise SlotbookError(f"Several Slotbooks are serving here. Set SLOTBOOK_URL to one of: {choices}.")
    return servers[0]
