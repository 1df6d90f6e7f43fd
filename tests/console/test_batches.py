"""A tenant sends a batch from the console and fetches its results, and the operator cancels one."""

import json

from playwright.sync_api import expect

from tests.support.batch_files import jsonl, request_line, submit
from tests.support.waiting import until

NAME = "<img src=x>.jsonl"


def choose(console, *lines):
    file = {"name": NAME, "mimeType": "text/plain", "buffer": jsonl(lines)}
    console.dialog.get_by_label("Requests").set_input_files(file)
    console.press("Send")


def test_a_tenant_mends_a_bad_line_and_fetches_the_results(console, tenant):
    good = request_line("a", model="chat", max_tokens=2)
    console.sign_in(tenant.key, "batches").press("New batch")
    choose(console, good, good)
    expect(console.dialog).to_contain_text("Line 2: Line 1 has the same custom_id")
    choose(console, good)
    until(lambda: tenant.openai.batches.list().data[0].status == "completed")
    console.page.reload()
    with console.page.expect_download() as begun:
        console.row("1 of 1").get_by_role("link", name="Results").click()
    assert json.loads(begun.value.path().read_text())["custom_id"] == "a"

    console.press("Delete", console.row(NAME))
    console.submit("Delete the file")
    expect(console.row(NAME)).to_have_count(0)


def test_the_operator_cancels_a_tenants_batch(operator, tenant):
    submit(tenant.openai, jsonl(request_line(str(number), model="chat", max_tokens=3000) for number in range(500)))
    console = operator("batches")
    console.press("Cancel", row := console.row(tenant.name).first)
    console.submit("Cancel the batch")
    expect(row).to_contain_text("cancelled")
    expect(row.get_by_role("link")).to_have_count(0)
