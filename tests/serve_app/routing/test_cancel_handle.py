"""An upstream request can be aborted before it is sent."""

from contextlib import asynccontextmanager

import pytest

from serve_app.common.replica_errors import CONNECTION_ERRORS
from serve_app.routing.upstreams import CancelHandle


async def test_a_request_that_was_preempted_on_its_way_never_reaches_the_replica():
    sent = []

    @asynccontextmanager
    async def posting():
        sent.append("prompt")
        yield

    (handle := CancelHandle()).abort()
    with pytest.raises(CONNECTION_ERRORS):
        async with handle.attach(posting()):
            pass
    assert sent == []
