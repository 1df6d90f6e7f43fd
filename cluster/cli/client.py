"""The HTTP API, for the client commands."""

import os
import sys
from typing import Any
from urllib.parse import quote

import httpx

from cluster.cli.local_server import LocalServer, local_servers
from cluster.cli.output import say
from cluster.common.errors import SlotbookError


class Refused(SlotbookError):
    def __init__(self, error: dict[str, Any]) -> None:
        super().__init__(error["message"])
        self.code: str | None = error.get("code")
        self.next_available: str | None = error.get("next_available")


class Client:
    def __init__(self, url: str | None = None, timeout_s: float = 45) -> None:
        url = (url or os.environ.get("SLOTBOOK_URL", "")).strip().rstrip("/").removesuffix("/v1")
        url = url if "://" in url or not url else f"http://{url}"
        local = _local_server(url)
        self.url = local.url if local else url
        key = os.environ.get("SLOTBOOK_KEY", "").strip() or (local and local.key)
        if not (key and key.isascii() and key.isprintable()):
            raise SlotbookError(f"Set SLOTBOOK_KEY to your key for {self.url}.")
        self._headers = {"authorization": f"Bearer {key}"}
        self._http = httpx.Client(timeout=timeout_s, trust_env=local is None)  # no proxy to this machine

    def get(self, *path: str, **query: object) -> Any:
        return self._send("GET", path, params=_given(query))

    def post(self, *path: str, query: dict[str, object] | None = None, **body: object) -> Any:
        return self._send("POST", path, params=query, json=_given(body))

    def patch(self, *path: str, **body: object) -> Any:
        return self._send("PATCH", path, json=body)

    def delete(self, *path: str, **query: object) -> Any:
        return self._send("DELETE", path, params=_given(query))

    def print_csv(self, *path: str, **query: object) -> None:
        text = self._send("GET", path, params=_given(query) | {"format": "csv"})
        if sys.stdout.isatty():
            say(text.replace("\r\n", "\n").removesuffix("\n"))
        else:
            sys.stdout.buffer.write(text.encode())

    def metrics(self) -> str:
        return str(self._request("GET", "metrics", text_type="text/plain"))

    def own_tenant(self) -> str | None:
        """None unless the key is a tenant's."""
        if not (caller := self.get("sign-in")["caller"]):
            raise SlotbookError(f"{self.url} does not take this key. It may be revoked or expired; check SLOTBOOK_KEY.")
        return caller["tenant"] and str(caller["tenant"])

    def own_models(self) -> list[str]:
        """Those that a tenant's key may use."""
        return [model["id"] for model in self._request("GET", "v1/models")["data"]]

    def get_all(self, *path: str, **query: object) -> list[Any]:
        page = self.get(*path, **query)
        items: list[Any] = page["data"]
        while page["has_more"]:
            page = self.get(*path, **query, after=items[-1]["id"])
            items += page["data"]
        return items

    def _send(self, method: str, path: tuple[str, ...], **content: Any) -> Any:
        # Dots too, so that a name of ".." stays a name.
        parts = (quote(part, safe="", errors="replace").replace(".", "%2E") for part in path)
        return self._request(method, f"api/v1/{'/'.join(parts)}", **content)

    def _request(self, method: str, path: str, text_type: str = "text/csv", **content: Any) -> Any:
        try:
            answer = self._http.request(method, f"{self.url}/{path}", headers=self._headers, **content)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise SlotbookError(
                f"Cannot reach Slotbook at {self.url}: {error}. Check that it runs, and SLOTBOOK_URL."
            ) from None
        if answer.is_success and answer.headers.get("content-type", "").startswith(text_type):
            return answer.text
        try:
            body: Any = None if answer.is_success and not answer.content else answer.json()
            if answer.is_success:
                return body
            raise Refused(body["error"])
        except (ValueError, LookupError, TypeError):
            raise SlotbookError(
                f"{self.url} answered HTTP {answer.status_code}, but not as Slotbook does. It may be starting; "
                "otherwise check SLOTBOOK_URL."
            ) from None


def _given(fields: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _local_server(url: str) -> LocalServer | None:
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
