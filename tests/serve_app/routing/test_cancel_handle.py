"""An upstream request can be aborted before it is sent."""

import asyncio
from contextlib import asynccontextmanager
from unittest.mock import Mock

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


async def test_an_abort_that_comes_with_the_status_closes_the_answer_and_cancels_nothing():
    handle, answer = CancelHandle(), Mock(is_whole=False)

    @asynccontextmanager
    async def posting():
        handle.abort()
        yield answer

    async with handle.attach(posting()):
        await asyncio.sleep(0.001)
    answer.abort.assert_called_once()
