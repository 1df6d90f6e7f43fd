"""Runs a real S3 server on loopback, which is conda-forge's SeaweedFS."""

import json
import subprocess
from contextlib import contextmanager, suppress

import httpx

from cluster.engines import conda
from tests.support import conda_programs
from tests.support.local_http import free_port
from tests.support.waiting import until

PACKAGE = conda.Package("seaweedfs", "4.18", "h")
BUCKET = "ledgers"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret"}


@contextmanager
def seaweed(folder):
    """Runs the server with its data in `folder`, and yields its endpoint."""
    weed = conda_programs.installed(PACKAGE, "weed")
    identity = {"name": "test", "credentials": [{"accessKey": "test-key", "secretKey": "test-secret"}]}
    (folder / "s3.json").write_text(
        json.dumps({"identities": [identity | {"actions": ["Admin", "Read", "Write", "List"]}]})
    )
    ports = {
        f"{part}.port{grpc}": free_port() for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")
    }
    flags = {
        **{"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "s3.port.iceberg": 0, **ports},
        **{"dir": folder, "s3.config": folder / "s3.json", "master.peers": "none", "master.volumeSizeLimitMB": 64},
        **{"filer.localSocket": folder / "f.sock", "s3.localSocket": folder / "s.sock", "volume.max": 50},
    }
    command = [weed, f"-logdir={folder}", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    with (
        (folder / "weed.log").open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as server,
    ):

        def answers(port, path, **request):
            assert server.poll() is None, (folder / "weed.log").read_text()
            with suppress(httpx.TransportError):
                url = f"http://127.0.0.1:{ports[port]}{path}"
                return httpx.request(url=url, trust_env=False, verify=False, **request).is_success

        try:
            until(lambda: answers("master.port", "/dir/assign", method="GET"))  # its volume server has joined
            until(lambda: answers("filer.port", f"/buckets/{BUCKET}/.made", method="POST", files={"file": b"x"}))
            until(lambda: answers("s3.port", "/status", method="GET"))
            yield f"http://127.0.0.1:{ports['s3.port']}"
        finally:
            server.kill()
