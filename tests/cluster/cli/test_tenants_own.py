"""A tenant manages its own keys and feed from the command line, and the operator's audit log shows that."""

import json

import httpx
from typer.testing import CliRunner

from cluster.cli.main import app
from tests.support.builders import gpu, model
from tests.support.standalone import OPERATOR_KEY, Standalone


def test_a_tenant_makes_a_key_and_a_feed_and_the_audit_log_shows_both(paths):
    def run(command, key=OPERATOR_KEY, status=0):
        done = CliRunner().invoke(app, command.split(), env=server.env(key))
        assert done.exit_code == status, (done.output, done.exception)
        return done

    with Standalone(paths, [gpu("gpu-a")], models=[model(min_replicas=0)]) as server:
        tenant = server.tenant()
        made = run("key create --name laptop", tenant.key).stdout.strip()
        first, second = json.loads(run("key list --json", made).stdout)["data"]
        assert (second["tenant"], second["name"], second["maker"]) == (tenant.name, "laptop", first["id"])
        assert run("key list").stdout.count(first["id"]) == 2
        assert "Name a tenant" in run("key create", status=2).stderr

        booking = tenant.ask_to_book("m").json()
        url = run("tenant feed", tenant.key).stdout.strip()
        assert booking["id"] in httpx.get(url, trust_env=False).text
        assert httpx.head(url, trust_env=False).headers["content-type"].startswith("text/calendar")
        assert "Name the tenant" in run("tenant feed", status=2).stderr
        run(f"tenant feed {tenant.name} --revoke")
        assert httpx.get(url, trust_env=False).status_code == 404

        tenant.cancel(booking)
        audit_log = json.loads(run("audit --json").stdout)["data"]
        assert {entry["by"] for entry in audit_log if "feed" in entry["action"]} >= {first["id"]}
        older = run(f"audit --limit 2 --before {audit_log[0]['id']}")
        assert [int(line.split()[0]) for line in older.stdout.splitlines()[1:]] == [e["id"] for e in audit_log[1:3]]
        assert older.stderr == f"For older ones, add --before {audit_log[2]['id']}\n"
        print(run("audit").stdout)
        assert run("audit", tenant.key, status=1).exception.code == "operator_key_required"

        leaver = json.loads(run("key create --role operator --json").stdout)
        reader = run("key create --role Reader --name dashboard", leaver["key"]).stdout.strip()
        assert "(reader: dashboard)" in run(f"key revoke {leaver['id']} --dry-run").stdout
        assert "Goes on working" in run(f"key revoke {leaver['id']} --keep-made").stderr
        run("audit", reader)
        assert "Ends with it" in run(f"key revoke {leaver['id']}").stderr
        assert run("audit", reader, status=1).exception.code == "invalid_api_key"
