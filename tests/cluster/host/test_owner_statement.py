"""A real `slotbook join` dials over TLS, earns, and sees the statement that the operator sees."""

import json
from datetime import timedelta

from typer.testing import CliRunner

from cluster.cli.main import app
from cluster.control.hosts import tunnels
from cluster.control.hosts.earnings import service
from tests.support.builders import gpu, model
from tests.support.joined import Joined
from tests.support.local_http import free_port
from tests.support.standalone import Standalone
from tests.support.waiting import until


def test_the_owner_and_the_operator_see_one_statement_which_names_no_tenant(paths, tmp_path, monkeypatch):
    def cli(*arguments):
        result = CliRunner().invoke(app, arguments, env=server.env(), catch_exceptions=False)
        return result.stdout

    monkeypatch.setattr(tunnels, "_POLL_S", 0.5)
    monkeypatch.setattr(service, "_OWNER_HEARS_EVERY", timedelta(0))
    tls = {"host": "127.0.0.1", "port": free_port()}
    fast = ("--step-ms", "1", "--sequence-ms", "0")
    models = [model("m", gib=8, args=fast, min_replicas=0, context=8192, prices={"output_mtok": "1000000"})]
    with Standalone(paths, [gpu("small", gib=4)], models=models, tls=tls) as server, Joined(tmp_path / "host") as host:
        assignment, *_, url = cli("host", "add", "home", "--trusted", "--share-percent", "50").split()
        assert url == f"https://127.0.0.1:{tls['port']}"
        host.join(url, "--simulate", "1", token=assignment.partition("=")[2])
        host.until_said("has lately earned 0.00")
        tenant = server.tenant()
        until(lambda: tenant.chat("m").is_success)  # Its three tokens cost 3.00.

        assert "which is now owed 1.25" in cli("host", "payout", "home", "0.25", "--reference", "Transfer 1")
        host.until_said("has lately earned 1.50, and is owed 1.25")
        assert host.hosting("statement") == cli("host", "statement", "home")
        shown = host.hosting("statement", "--json")
        assert shown == json.loads(cli("host", "statement", "home", "--json"))
        assert tenant.name not in json.dumps(shown)

        assert "now owed 1.50" in cli("host", "reverse-payout", "home", shown["payouts"][0]["id"])
        assert cli("host", "earnings").split()[-3:] == ["1.50", "0.00", "1.50"]
        assert cli("host", "statement", "home", "--csv").count("Transfer 1") == 2
