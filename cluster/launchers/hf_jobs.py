"""The launcher's commands for Hugging Face Jobs.

They run in a process of their own, since the hub library's calls have no timeout and a thread could not be ended.
"""

import os
import sys
from collections.abc import Iterator
from http import HTTPStatus
from importlib.metadata import version

from huggingface_hub import HfApi, JobInfo, errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from cluster.config.rent import JobsConfig
from cluster.launchers.launcher import NOTHING_STARTED

_HOST_LABEL = "slotbook-host"
_RENTED = {"slotbook": "rented"}
_ENDED = ("COMPLETED", "CANCELED", "ERROR", "DELETED")
_SCRIPT = """set -e
[ -z "$SLOTBOOK_PACKAGE" ] || PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --quiet "$SLOTBOOK_PACKAGE"
unset SLOTBOOK_PACKAGE
PATH="$HOME/.local/bin:$PATH" exec slotbook join "$@"
"""
"""Debian's and Ubuntu's pip installs nothing without that variable, and one that is not root installs under HOME."""


def _start(api: HfApi, jobs: JobsConfig) -> None:
    told, package = os.environ, (jobs.package or "").replace("{version}", version("slotbook"))
    secrets = {name: told[name].strip() for name in (*jobs.secrets, "SLOTBOOK_JOIN_TOKEN")}
    if package:  # Its URL may hold a password.
        secrets["SLOTBOOK_PACKAGE"] = package
    api.run_job(
        image=jobs.image,
        command=[
            "sh",
            "-c",
            _SCRIPT,
            "sh",
            told["SLOTBOOK_JOIN_URL"],
            *told["SLOTBOOK_JOIN_FLAGS"].split(),
            *jobs.join_args,
        ],
        secrets=secrets,
        flavor=told["SLOTBOOK_FLAVOR"],
        timeout=int(told["SLOTBOOK_TIMEOUT_S"]),
        scheduling_timeout=int(told["SLOTBOOK_JOIN_WITHIN_S"]),
        attempts=1,
        name=told["SLOTBOOK_HOST"],
        labels=_RENTED | {_HOST_LABEL: told["SLOTBOOK_HOST"]},
        namespace=jobs.namespace,
    )


def _running(api: HfApi, jobs: JobsConfig) -> Iterator[tuple[str, JobInfo]]:
    for job in api.list_jobs(status=["SCHEDULING", "RUNNING"], labels=_RENTED, namespace=jobs.namespace):
        if job.status.stage not in _ENDED and (host := (job.labels or {}).get(_HOST_LABEL)):
            yield host, job


def main(verb: str) -> int:
    jobs = JobsConfig.model_validate_json(os.environ["SLOTBOOK_JOBS"])
    api = HfApi(endpoint=jobs.endpoint, token=os.environ[jobs.token_env].strip())
    try:
        if verb == "start":
            _start(api, jobs)
        else:
            for host, job in list(_running(api, jobs)):
                if verb == "list":
                    print(host)
                elif host == os.environ["SLOTBOOK_HOST"]:
                    api.cancel_job(job_id=job.id, namespace=jobs.namespace)
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        print(f"The hub answered {status}.", *(error.server_message or "").split(), file=sys.stderr)
        return NOTHING_STARTED if status < 500 and status != HTTPStatus.REQUEST_TIMEOUT else 1
    except (httpx.TransportError, errors.OfflineModeIsEnabled) as error:
        print(f"The hub did not answer. {error}", file=sys.stderr)
        return NOTHING_STARTED if isinstance(error, httpx.ConnectError | errors.OfflineModeIsEnabled) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
