"""The only code that talks to the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import HfApi, constants, errors, get_session, get_token, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx  # type: ignore[attr-defined]

from cluster.common.errors import SlotbookError
from cluster.models.listing import FileListing, ModelFile

_TIMEOUT_S = 30
_CHUNK_BYTES = 1 << 16


class HubUnreachable(SlotbookError):
    """The hub did not answer, or failed, so trying again may work."""


def list_repo(repo: str, revision: str) -> FileListing:
    """Resolves `revision` to a commit, and returns that commit's files with their hashes."""
    api = HfApi()
    with _explained(repo, revision):
        commit = api.model_info(repo, revision=revision, timeout=_TIMEOUT_S).sha
        files = [
            ModelFile(entry.path, entry.size, sha256=entry.lfs.sha256)
            if entry.lfs
            else ModelFile(entry.path, entry.size, git_sha1=entry.blob_id)
            for entry in api.list_repo_tree(repo, revision=commit, recursive=True)
            if isinstance(entry, RepoFile) and ".." not in entry.path and not entry.path.startswith("/")
        ]
    return FileListing(commit, tuple(files))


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


def read(repo: str, commit: str, name: str, *, start: int = 0) -> Iterator[bytes]:
    """Yields a file's bytes from `start` on. The hub library's own download can neither resume nor be cancelled."""
    headers = build_hf_headers() | ({"Range": f"bytes={start}-"} if start else {})
    url = hf_hub_url(repo, name, revision=commit)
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
