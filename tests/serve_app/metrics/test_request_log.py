"""The request log stays within its bounds, and nobody's flood pushes out another's records."""

import asyncio
from dataclasses import replace

import orjson
import pytest

from cluster.common.units import MIB
from cluster.config.schema import GatewayConfig
from serve_app.common.request_record import RequestRecord
from serve_app.metrics.request_log import RequestLog, RequestQuery
from tests.support.builders import FakeClock, after


class Log(RequestLog):
    def __init__(self, folder):
        self.clock, self.file = FakeClock(), folder / "requests.sqlite"
        super().__init__(self.file, self.clock, lambda ended: None)
        self.config = GatewayConfig(request_log_size=2 * MIB)

    async def add(self, count, tenant, key, input_tokens=1, **fields):
        record = RequestRecord("", self.clock(), "/v1/completions", 0, tenant, key, input_tokens=input_tokens, **fields)
        for number in range(count):
            self.clock.advance(milliseconds=1)
            self.recent.append(replace(record, id=f"{key}-{number}", at=self.clock(), _has_ended=True))
            if len(self.recent) == 50:
                await self.write()

    async def ids(self, **query):
        return [record["id"] for record in orjson.loads(await self.search(RequestQuery(limit=10**6, **query)))]


async def test_a_flood_of_refusals_takes_little_room_and_only_its_own(tmp_path):
    log = Log(tmp_path)
    await log.add(300, "acme", "flood")
    await log.add(3, "acme", "quiet", input_tokens=0)
    await log.add(3000, "acme", "flood", input_tokens=0, outcome="refused")
    await log.add(3000, None, None, input_tokens=0, outcome="refused")
    assert len(await log.ids(key="flood", outcome="running")) == 300
    assert len(await log.ids(key="quiet")) == 3
    refused = await log.ids(outcome="refused")
    assert refused[0] == "None-2999" and "flood-2999" in refused and len(refused) < 200


async def test_a_batch_pushes_out_none_of_its_keys_other_records(tmp_path):
    log = Log(tmp_path)
    await log.add(1500, "acme", "same", user="chat")
    await log.add(3000, "acme", "same", user="evals", tier="batch")
    assert len(await log.ids(user="chat")) == 1500
    assert 0 < len(await log.ids(user="evals")) < 350  # Between trims it has 15% of room for about 2,200.


@pytest.mark.parametrize("tags", [(), ("x" * 80,) * 30])
async def test_the_file_stays_within_its_size_which_tenants_and_then_keys_share(tmp_path, tags):
    log = Log(tmp_path)
    await log.add(5, "small", "small")
    await log.add(5, "many", "quiet")
    await log.add(2000, "one", "one", tags=tags)
    for number in range(10):
        await log.add(400, "many", f"key{number}", tags=tags)
    assert (len(await log.ids(key="small")), len(await log.ids(key="quiet"))) == (5, 5)
    one, many = await log.ids(tenant="one"), await log.ids(tenant="many")
    assert one == [f"one-{1999 - number}" for number in range(len(one))]
    assert len(one) == pytest.approx(len(many), rel=0.15)
    assert MIB < log.file.stat().st_size < 2 * MIB


async def test_old_records_are_hidden_at_once_and_deleted_by_the_next_gateway(tmp_path):
    log = Log(tmp_path)
    await log.add(1, "acme", "old")
    log.clock.advance(days=4)
    await log.add(1, "acme", "new")
    assert await log.ids() == ["new-0", "old-0"]
    log.clock.advance(days=4)
    assert await log.ids() == ["new-0"]
    await RequestLog(log.file, lambda: after(days=99), print).write()  # It does not know the retention yet.
    successor = Log(tmp_path)
    successor.clock.now = log.clock.now
    assert await successor.ids() == ["new-0"]
    assert await Log(tmp_path).ids() == ["new-0"]  # Its clock is at the start, so it would hide nothing.


async def test_two_gateways_of_a_node_share_its_file(tmp_path):
    retired, successor = Log(tmp_path), Log(tmp_path)
    await asyncio.gather(retired.add(200, "acme", "a"), successor.add(200, "acme", "b"))
    assert len(await successor.ids()) == 400


@pytest.mark.parametrize("fault", ["damaged", "unwritable"])
async def test_records_are_kept_in_memory_if_the_file_fails(tmp_path, caplog, fault):
    log = Log(tmp_path)
    log.file.write_bytes(b"x" * 5000) if fault == "damaged" else log.file.mkdir()
    await log.add(2, "acme", "key")
    assert await log.ids() == ["key-1", "key-0"]
    assert "kept in memory" in caplog.text and not log.file.is_file()
