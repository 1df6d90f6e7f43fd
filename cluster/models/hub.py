"""The only code that talks to the Hugging Face hub."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, get_session, get_token, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    XetFileData,
    build_hf_headers,
    hf_raise_for_status,
    httpx,
    parse_ratelimit_headers,
)

from cluster.common.errors import SlotbookError
from cluster.models.listing import INDEX, FileListing, ModelFile, read_shards

logger = logging.getLogger(__name__)

_TIMEOUT_S = 30
_CHUNK_BYTES = 1 << 16
_USUAL_WAIT_S, _MOST_WAITED_S = 30, 660
"""The hub counts requests in windows of five minutes, so a limit that outlasts two of them is not about to end."""
_TICK_S = 1
T = TypeVar("T")


class HubUnreachable(SlotbookError):
    """The hub did not answer, or failed, so trying again may work."""


class HubBusy(HubUnreachable):
    """The hub asks for a pause of `wait_s`."""

    @property
    def wait_s(self) -> int:
        return int(self.args[0])

    def __str__(self) -> str:
        return (
            "The hub limits how often this address may ask (HTTP 429), for longer than Slotbook waits. Set HF_TOKEN, "
            "which raises the limit, or try again later."
        )


def list_repo(repo: str, revision: str) -> FileListing:
    """Resolves `revision` to a commit, and returns that commit's files with their hashes."""
    *_, listing = _patiently(lambda: _list_repo(repo, revision))
    assert listing is not None
    return listing


def _list_repo(repo: str, revision: str) -> Iterator[FileListing]:
    api = HfApi()
    with _explained(repo, revision):
        commit = api.model_info(repo, revision=revision, timeout=_TIMEOUT_S).sha or revision
        files = [
            ModelFile(entry.path, entry.size, sha256=entry.lfs.sha256)
            if entry.lfs
            else ModelFile(entry.path, entry.size, git_sha1=entry.blob_id)
            for entry in api.list_repo_tree(repo, revision=commit, recursive=True)
            if isinstance(entry, RepoFile) and ".." not in entry.path and not entry.path.startswith("/")
        ]
    index = next((file for file in files if file.name == INDEX), None)
    yield FileListing(commit, tuple(files), read_shards(_read(repo, commit, index, 0), repo) if index else ())


def withhold_token() -> None:
    """Keeps this process, and those that it starts, from sending the user's token."""
    constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True
    os.environ["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"


def is_public(repo: str) -> bool:
    """Says whether anyone may download the repository. It is asked for with no token, as a stranger would."""
    with _explained(repo, "main"):
        try:
            found = HfApi().model_info(repo, revision="main", timeout=_TIMEOUT_S, token=False)
        except errors.RepositoryNotFoundError:
            return False
    return not (found.gated or found.private)


def token_owner() -> str | None:
    """Returns the name of the account whose token is set, or None if none is."""
    if get_token() is None:
        return None
    try:
        return str(HfApi().whoami()["name"])
    except errors.HfHubHTTPError:
        raise SlotbookError("The hub does not accept the token. Set HF_TOKEN to a valid one, or unset it.") from None
    except (httpx.TransportError, errors.OfflineModeIsEnabled):
        raise HubUnreachable("A token is set, but the hub cannot be reached to check it.") from None


def read(repo: str, commit: str, file: ModelFile, *, start: int = 0) -> Iterator[bytes]:
    """Yields a file's bytes from `start` on. The hub library's own download can neither resume nor be cancelled.

    While it waits out a rate limit it yields empty chunks, so that the caller can still give up.
    """
    return (chunk or b"" for chunk in _patiently(lambda: _read(repo, commit, file, start)))


def _patiently(ask: Callable[[], Iterator[T]]) -> Iterator[T | None]:
    """Yields what the hub answers, and None now and then while the hub says to wait. It says so before any answer."""
    waited_s = 0
    while True:
        try:
            yield from ask()
            return
        except HubBusy as limit:
            if (waited_s := waited_s + limit.wait_s) > _MOST_WAITED_S:
                raise
            logger.warning("The hub limits how often this address may ask. Waiting %d s.", limit.wait_s)
            for _ in range(limit.wait_s):
                yield None
                time.sleep(_TICK_S)


def _read(repo: str, commit: str, file: ModelFile, start: int) -> Iterator[bytes]:
    url = hf_hub_url(repo, file.name, revision=commit)
    if file.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
        with _explained(repo, commit):
            xet = get_hf_file_metadata(url, timeout=_TIMEOUT_S).xet_file_data
        if xet:  # A mirror has no Xet, and no such limit either.
            yield from _read_through_xet(xet, file, start)
            return
    headers = build_hf_headers() | ({"Range": f"bytes={start}-"} if start else {})
    with (
        _explained(repo, commit),
        get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_S, follow_redirects=True) as answer,
    ):
        hf_raise_for_status(answer)
        # A mirror may ignore the range and send the whole file.
        unwanted = 0 if answer.status_code == httpx.codes.PARTIAL_CONTENT else start
        for chunk in answer.iter_bytes(_CHUNK_BYTES):
            yield chunk[unwanted:]
            unwanted = max(0, unwanted - len(chunk))


def _read_through_xet(xet: XetFileData, file: ModelFile, start: int) -> Iterator[bytes]:
    if constants.HF_HUB_DISABLE_XET:
        raise SlotbookError(
            f"{file.name} is so large that the hub sends it only through Xet. Unset HF_HUB_DISABLE_XET."
        )
    import hf_xet  # type: ignore[import-untyped]  # It starts threads, and is seldom needed.

    try:
        group = hf_xet.XetSession().new_download_stream_group(
            token_refresh_url=xet.refresh_route, token_refresh_headers=build_hf_headers()
        )
        try:
            yield from group.download_stream(hf_xet.XetFileInfo(xet.file_hash, file.size), start=start)
        finally:
            group.abort()
    except Exception as error:  # Its errors share no base class, and their text can quote a signed URL.
        raise HubUnreachable(
            f"The download of {file.name} through Xet failed ({type(error).__name__}). Check that this machine can "
            "reach the hub's Xet servers, and try again."
        ) from None


@contextmanager
def _explained(repo: str, revision: str) -> Iterator[None]:
    """Turns the hub's errors into ones that tell the operator what to do."""
    try:
        yield
    except errors.GatedRepoError:
        raise SlotbookError(
            f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then set HF_TOKEN to a "
            "token of that account."
        ) from None
    except errors.RevisionNotFoundError:
        raise SlotbookError(f"{repo} has no revision {revision}. Correct or remove the revision key.") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == httpx.codes.TOO_MANY_REQUESTS:
            limit, after = (
                parse_ratelimit_headers(error.response.headers),
                error.response.headers.get("retry-after", ""),
            )
            stated_s = int(after) if after.isdecimal() else limit.reset_in_seconds if limit else _USUAL_WAIT_S
            raise HubBusy(stated_s + 1) from None
        if status in (401, 403, 404):
            raise SlotbookError(
                f"{repo} was not found on the hub, or access to it was refused (HTTP {status}). Check the "
                "spelling of the source; for a private or gated model, set HF_TOKEN to a token with access."
            ) from None
        raise HubUnreachable(f"The hub answered HTTP {status} for {repo}. Try again later.") from None
    except errors.HFValidationError as error:
        raise SlotbookError(f"{repo} cannot name a hub repository: {error}") from None
    except (httpx.TransportError, errors.OfflineModeIsEnabled) as error:
        # This names only the kind of error, since its text can quote the request's headers and so the token.
        raise HubUnreachable(
            f"Cannot reach {constants.ENDPOINT} to fetch {repo} ({type(error).__name__}). The first start "
            "needs the network: connect and try again, or point the source at a local copy."
        ) from None
