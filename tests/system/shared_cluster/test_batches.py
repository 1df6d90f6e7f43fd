"""A batch runs on Ray, where the gateway reaches the ledger as an actor."""

from tests.support.batch_files import jsonl, request_line, results, submit


def test_a_batch_is_answered_and_billed_at_half_the_price(tenant):
    lines = [request_line(str(number), model="sim", max_tokens=number) for number in range(8)]
    batch, output, errors = results(tenant.openai, submit(tenant.openai, jsonl(lines)))
    assert (batch.status, len(output), errors["0"]["response"]["status_code"]) == ("completed", 7, 400)
    assert (
        batch.charged_nanos == tenant.usage()["charged_nanos"] == 500 * batch.usage.input_tokens + 1000 * sum(range(8))
    )
