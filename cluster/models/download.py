"""Downloads one file from the hub, resuming where an earlier attempt stopped."""

import time
from pathlib import Path

from cluster.common.errors import SlotbookError
from cluster.models import hub
from cluster.models.digests import DigestCache
from cluster.models.listing import ModelFile
from cluster.protocol.models import FetchProgress, OnProgress

_PAUSES_S = (0.5, 2, 5)


def partial_of(path: Path) -> Path:
    """Returns the name that a file has until it is whole and checked."""
    return path.with_name(f"{path.name}.partial")


def download(
    repo: str, commit: str, file: ModelFile, path: Path, digests: DigestCache, on_progress: OnProgress
) -> None:
    """Downloads a file, which appears at `path` only once its hash matches."""
    partial = partial_of(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(2):  # The part that was resumed may have been damaged, so there is one more try from the start.
        _complete(repo, commit, file, partial, on_progress)
        if digests.matches(partial, file, on_progress):
            digests.publish(partial, path, file.sha256)
            return
        partial.unlink()
        digests.forget(partial)
    raise SlotbookError(
        f"{file.name} of {repo} arrived twice with a size or hash other than the hub lists. Check any "
        "proxy or mirror between here and the hub, then try again."
    )


def _complete(repo: str, commit: str, file: ModelFile, partial: Path, on_progress: OnProgress) -> None:
    """Appends the rest of the file. It gives up only after several failures in a row that brought no bytes."""
    failures = 0
    with partial.open("ab") as output:
        while (start := output.tell()) < file.size:
            try:
                for chunk in hub.read(repo, commit, file.name, start=start):
                    output.write(chunk)
                    on_progress(FetchProgress("downloading", file.name, output.tell(), file.size))
                    if output.tell() > file.size:
                        break
                return
            except hub.HubUnreachable:
                failures = 0 if output.tell() > start else failures + 1
                if failures == len(_PAUSES_S):
                    raise
                on_progress(
                    FetchProgress("downloading", file.name, output.tell(), file.size)
                )  # This call lets a cancellation end the retries.
                time.sleep(_PAUSES_S[failures])
