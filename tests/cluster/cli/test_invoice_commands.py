"""The operator closes a month from the command line, and only a tenant's admins see its invoice."""

import csv
import shlex
from decimal import Decimal

from typer.testing import CliRunner

from cluster.cli.main import app
from tests.support import past_month
from tests.support.builders import gpu
from tests.support.standalone import OPERATOR_KEY, Standalone


def test_a_month_is_read_adjusted_closed_and_exported(paths):
    def run(command, key=OPERATOR_KEY, status=0):
        done = CliRunner().invoke(app, ["invoice", *shlex.split(command)], env=server.env(key))
        assert done.exit_code == status, (done.output, done.exception)
        return str(done.exception) if status == 1 else done.output

    month = past_month.write(paths)
    with Standalone(paths, [gpu("a")], invoices=past_month.INVOICES) as server:
        key = server.api.post("/api/v1/tenants/paid/keys", json={}).json()["key"]
        assert run(f"show --month {month}", key).startswith(f"Draft invoice of paid for {month}")
        assert month in run(f"adjust acme --refund 3 --reason '@SUM(A1), \"twice\"' --month {month}")
        for command, said in {
            "adjust acme --reason why": "either `charge` or `refund`",
            "adjust acme --charge 1 --refund 1 --reason why": "either `charge` or `refund`",
            "adjust acme --charge=-1 --reason why": "is not an amount",
            "adjust acme --charge 1 --reason ' '": "reason",
            "adjust paid --charge 99 --reason why": "has only 97.992 left",
            "close January": "'January' is not a month",
            "close 2999-01": "none for 2999-01",
        }.items():
            assert said in run(command, status=1)
        assert "2 invoices for 1.321 in all" in run(f"close {month} --dry-run")
        assert f"Closed {month}." in run(f"close {month}")
        assert "never changes" in run(f"close {month}", status=1)

        rows = list(csv.DictReader(run(f"list --month {month} --csv").splitlines()))
        assert [sum(Decimal(row[name]) for row in rows) for name in ("amount", "rounded")] == [
            Decimal("1.321"),
            Decimal("1.32"),
        ]
        (refund,) = (row for row in rows if row["kind"] == "adjustment")
        assert (refund["text"], refund["cost_centre"], refund["amount"], refund["status"]) == (
            '\'@SUM(A1), "twice"',
            f"'{past_month.COST_CENTRE}",
            "-3.000000000",
            "closed",
        )
        shown = run(f"show --month {month}", key)
        assert ("Rounding" in shown, "100.00 was added and 97.992 was left" in shown) == (True, True)
        assert ("paid" in (listed := run(f"list --month {month}", key)), "acme" in listed) == (True, False)
        assert "belongs to paid" in run("show acme", key, status=1)
        assert "may not" in run("adjust paid --refund 1 --reason mine", key, status=1)
        for role, status in (("admin", 200), ("member", 403)):
            server.api.post("/api/v1/tenants/paid/members", json={"member": role, "role": role}).raise_for_status()
            own = server.http(server.api.post("/api/v1/tenants/paid/keys", json={"member": role}).json()["key"])
            for path in (f"invoices?month={month}&format=csv", f"tenants/paid/invoices/{month}"):
                assert own.get(f"/api/v1/{path}").status_code == status
        ended = server.api.get("/api/v1/months").json()["data"][-2]["month"]
        assert run("list").splitlines()[1].split()[:2] == [ended, "acme"]
