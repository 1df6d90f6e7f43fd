"""A stand-in for the hub's Jobs API, which answers as huggingface-hub's source expects. It can really run its jobs."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

from tests.support.local_http import LocalHttp
from tests.support.renting import RENT

TOKEN = "hf_dummy"


class FakeJobs(LocalHttp):
    """With a `home`, each job's command runs there, with only the job's own environment."""

    def __init__(self, home=None):
        self.home, self.jobs, self.processes = home, {}, {}
        self.faults = []
        """Each of the next posts gets one: a status, or "lost", which carries it out and sends no reply."""
        super().__init__()

    def add(self, spec, namespace="me"):
        name, owner = f"job{len(self.jobs)}", {"id": "1", "name": namespace, "type": "user"}
        self.jobs[name] = job = spec | {"id": name, "owner": owner, "status": {"stage": "RUNNING"}}
        return job

    def running(self):
        for name, process in list(self.processes.items()):
            if process.poll() is not None and self.jobs[name]["status"]["stage"] == "RUNNING":
                self.jobs[name]["status"] = {"stage": "ERROR" if process.returncode else "COMPLETED"}
        return [job for job in list(self.jobs.values()) if job["status"]["stage"] == "RUNNING"]

    def handle(self, request):
        url, body = urlsplit(request.path), request.rfile.read(int(request.headers.get("content-length", 0)))
        fault = self.faults.pop(0) if self.faults and request.command == "POST" else None
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            fault = 401
        if isinstance(fault, int):
            request.answer(fault, b'{"error": "Not now."}', content_type="application/json")
            return
        headers = {}
        match request.command, url.path.removeprefix("/api/jobs/").split("/"):
            case "POST", [namespace]:
                answer = self._run(self.add(json.loads(body), namespace))
            case "POST", [_, name, "cancel"]:
                answer = self._cancel(name)
            case "GET", [namespace]:
                answer, headers = self._page(namespace, parse_qs(url.query))
        if fault != "lost":
            request.answer(200, json.dumps(answer).encode(), content_type="application/json", **headers)

    def close(self):
        super().close()
        for name in self.processes:
            self._cancel(name)

    def _page(self, namespace, query):
        """Pages have two jobs, so that a client must follow their links."""
        self.running()
        labels, first = dict(label.split("=") for label in query.get("label", [])), int(query.pop("at", [0])[0])
        found = [
            job | {"secrets": None}
            for job in list(self.jobs.values())
            if job["owner"]["name"] == namespace and labels.items() <= job.get("labels", {}).items()
            if job["status"]["stage"] in query.get("stage", [job["status"]["stage"]])
        ]
        link = f'<{self.url}/api/jobs/{namespace}?{urlencode(query | {"at": first + 2}, doseq=True)}>; rel="next"'
        return found[first : first + 2], {"link": link} if found[first + 2 :] else {}

    def _run(self, job):
        if self.home:
            (home := self.home / job["id"]).mkdir(parents=True)
            image = {"HOME": str(home), "PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HF_HUB_OFFLINE": "1"}
            image["PYTHONPATH"] = str(Path(__file__).parents[2])
            with (home / "log").open("w") as log:
                environment = image | job["environment"] | job["secrets"]
                self.processes[job["id"]] = subprocess.Popen(job["command"], env=environment, stdout=log, stderr=log)
        return job | {"secrets": None}

    def _cancel(self, name):
        self.jobs[name]["status"] = {"stage": "CANCELED"}
        if process := self.processes.get(name):
            process.terminate()
            process.wait()
        return {}


def renting(url, hub, **keys):
    """Returns the sections of a configuration that rents one simulated GPU from the stand-in."""
    jobs = {"image": "slotbook", "endpoint": hub.url, "join_args": ["--simulate", "1"]}
    rent = RENT | {"max_machines": 1, "queued_for": "1s", "commands": None, "huggingface": jobs}
    return {"gateway": {"public_url": url}, "rent": rent | keys}
