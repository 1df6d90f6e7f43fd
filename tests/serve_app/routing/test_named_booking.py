"""x-slotbook-booking, when a tenant's bookings of one model are on different nodes."""

from tests.support.chats import QUICK, book, chat, client, simulated
from tests.support.nodes import NODES


async def test_a_request_runs_under_the_booking_that_it_names_through_any_gateway(nodes):
    async with nodes(simulated(min_replicas=2), gateway=QUICK) as n:
        key = await n.key("acme")
        for path in [await book(n, key), await book(n, key)]:
            booking = (await n.call("head", "GET", path, key)).json()
            for node in NODES:
                named = client(n, key, node, default_headers={"x-slotbook-booking": booking["id"]})
                headers = (await chat(named.with_raw_response, max_tokens=2)).headers
                assert (headers["x-slotbook-tier"], headers["x-slotbook-replica"]) == (
                    "gpu",
                    f"m@{booking['devices'][0]}",
                )
