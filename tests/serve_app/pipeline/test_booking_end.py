"""A booking that ends under a running request."""

import asyncio

from tests.support.chats import ENDLESS, book, simulated
from tests.support.waiting import eventually


async def test_the_tokens_after_it_are_paid_for_though_the_request_ends_before_their_money_is_granted(nodes):
    async with nodes(simulated()) as n:
        path = await book(n, key := await n.key("acme", credit="10"), kind="gpu")
        gateway, asked, answering = n.gateways["head"], asyncio.Event(), asyncio.Event()

        async def report_late(report):
            if report.wanted:
                asked.set()
                await answering.wait()
            return await n.ledger.report(report)

        def generated():
            return sum(lease.request.progress.tokens for lease in gateway.router._leases)

        stream = await n.chat("head", key, max_tokens=ENDLESS, stream=True)
        await eventually(generated)
        gateway.ledger.report = report_late
        await n.call("head", "DELETE", path, key)
        await asked.wait()
        at_the_end = generated()
        await eventually(lambda: generated() >= at_the_end + 10)
        await stream.aclose()
        await eventually(lambda: not gateway.router._leases)
        answering.set()
        await eventually(lambda: not gateway.runs_in_flight)
        spent = (await n.call("head", "GET", f"{path}/statement", key)).json()["overrun_nanos"]
        tokens = (await n.usage("acme"))["output_tokens"]
        assert (10 <= spent // 2000 < tokens, spent % 2000) == (True, 0)
