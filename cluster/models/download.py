"""One hub file onto disk: resumed where it stopped, and under its name only once its hash matches."""

import time
from pathlib import Path

from cluster.common.errors import SlotbookError
from cluster.models import hub
from cluster.models.digests import DigestCache
from cluster.models.listing import ModelFile
from cluster.protocol.models import FetchProgress, OnProgress

_PAUSES_S = (0.5, 2, 5)


def partial_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.partial")


def download(
    repo: str, commit: str, file: ModelFile, path: Path, digests: DigestCache, on_progress: OnProgress
) -> None:
    partial = partial_of(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(2):  # what was resumed may have been damaged, so once more from the start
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
                )  # where it can be cancelled
                time.sleep(_PAUSES_S[failures])
