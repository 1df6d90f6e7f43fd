"""The agent with real owners and simulated engines, on a fake clock. The test speaks for the cluster."""

import json
import threading
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from cluster.common.errors import Conflict, Forbidden, Invalid
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.devices.node import find_devices
from cluster.host import agent as agent_module
from cluster.host.agent import HostAgent
from cluster.host.requests import require_harmless
from cluster.host.summary import describe
from cluster.host.withdrawal import Circumstances
from cluster.protocol.devices import DeviceTelemetry
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.host_offer import HostBooking, HostOffer
from cluster.protocol.hosts import HostCall, HostReport, HostTerms, TunnelNews
from cluster.protocol.hours import DAY_MINUTES, Hours
from cluster.runtime import local_device
from cluster.tunnel.messages import ARGUMENTS
from tests.support.builders import NOW, FakeClock, after, model, spec
from tests.support.tiny_models import CONFIGS
from tests.support.waiting import eventually

FIRST, SECOND, CPU = DEVICES = find_devices("home", 2)
ENGINE = spec(model(), FIRST)
BOOKING = HostBooking("bk", "m", (FIRST.id,), NOW, after(minutes=30))
UNTIL_ONE = Hours("UTC", ((DAY_MINUTES, DAY_MINUTES + 13 * 60),))
"""NOW is noon on a Tuesday."""


@asynccontextmanager
async def hosting(paths, clock, *bookings, now=NOW, **offer):
    agent = HostAgent(DEVICES, HostOffer(**offer), paths, CacheConfig(), clock)
    agent.follow(TunnelNews((), HostTerms("home"), now, bookings))
    try:
        yield agent
    finally:
        await agent.close()


async def call(agent, device, method, *arguments):
    await agent.call(HostCall("call", "home", device and device.id, method, arguments))


async def until_engines(agent, *states):
    async def has_them():
        return tuple(engine.state for one in (await agent.step()).devices for engine in one.engines) == states

    await eventually(has_them)


async def test_while_cut_off_it_ends_a_booking_by_its_own_clock_though_that_is_wrong(paths):
    (clock := FakeClock()).advance(hours=5)
    async with hosting(paths, clock, BOOKING) as agent:
        await call(agent, FIRST, "start", ENGINE)
        await call(agent, SECOND, "start", spec(model("spot"), SECOND))
        await until_engines(agent, "ready", "ready")
        agent.note_cut()
        clock.advance(minutes=29)  # The machine may have slept meanwhile.
        await until_engines(agent, "ready")
        assert [one.booked for one in (await agent.step()).devices] == [True, False, False]
        clock.advance(minutes=1)
        await until_engines(agent)
        assert [(one.booked, one.reading.used_bytes) for one in (await agent.step()).devices[:2]] == [(False, 0)] * 2

        agent.follow(TunnelNews((), HostTerms("home"), after(minutes=30)))
        await until_engines(agent)
        assert await agent.socket_for(ENGINE.id, 1, b"") is None


async def test_the_hours_hold_whatever_the_cluster_says(paths):
    clock, endless = FakeClock(), replace(BOOKING, end=after(days=9))
    async with hosting(paths, clock, endless, hours=UNTIL_ONE) as agent:
        await call(agent, FIRST, "start", ENGINE)
        await until_engines(agent, "ready")
        clock.advance(hours=1)
        agent.follow(TunnelNews((), HostTerms("home"), NOW, (endless,)))
        await until_engines(agent, "draining")
        assert await agent.socket_for(ENGINE.id, 1, b"") and not await agent.socket_for(ENGINE.id, 2, b"")
        await call(agent, FIRST, "drain", ENGINE.id, None)
        clock.advance(seconds=30)
        await until_engines(agent)
        with pytest.raises(Conflict, match="outside the hours"):
            await call(agent, FIRST, "start", ENGINE)


async def test_a_pause_waits_for_the_bookings_that_have_begun_and_for_no_extension(paths):
    async with hosting(paths, clock := FakeClock(), BOOKING) as agent:
        agent.grant(frozenset({"pause"}))
        assert (agent.is_empty, (await agent.report()).offer.state) == (False, "paused")
        with pytest.raises(Conflict, match="paused"):
            await call(agent, SECOND, "start", spec(model(), SECOND))
        agent.follow(TunnelNews((), HostTerms("home"), NOW, (replace(BOOKING, end=after(days=9)),)))
        clock.advance(minutes=30)
        agent.grant(frozenset({"pause"}))
        assert agent.is_empty
        assert [one.state for one in (await agent.report()).devices] == ["lost", "ready", "ready"]
        with pytest.raises(Conflict, match="paused"):
            await call(agent, None, "fetch", model())
        agent.grant(frozenset())
        assert (agent.is_empty, (await agent.report()).devices[0].state) == (False, "ready")


def test_a_short_cut_stops_nothing_but_an_engine_whose_booking_has_ended():
    cut = Circumstances(HostOffer(), (BOOKING,), cut_at=after(minutes=29, seconds=50))
    assert cut.why_withdrawn(FIRST.id, after(minutes=29, seconds=59)) is None
    assert "booking has ended" in cut.why_withdrawn(FIRST.id, after(minutes=30))
    assert cut.why_withdrawn(SECOND.id, after(minutes=30, seconds=49)) is None


async def test_the_cluster_gets_only_what_is_on_offer(paths):
    local, unsafe = ModelConfig(name="m", source="/etc"), model(engine_env={"PYTHONPATH": "/tmp"})
    refused = [
        *((None, method, model) for method in ("inspect", "fetch", "pull") for model in (local, unsafe)),
        (FIRST, "start", spec(unsafe, FIRST)),
        (FIRST, "set_loras", ENGINE.id, model(adapters={"sql": "/etc"})),
        (FIRST, "start", spec(model(gpus=2), FIRST, SECOND)),
        (FIRST, "start", spec(model(), replace(FIRST, kind="cpu"))),
        (CPU, "start", ENGINE),
        (SECOND, "start", spec(model(), SECOND)),
        (SECOND, "clear_quarantine"),
        *((FIRST, method) for method in ("start_workspace", "allocate", "workspace_log", "receive", "close", "retain")),
        *((None, method) for method in ("report", "check", "fetch_lora", "verify", "receive", "stop")),
    ]
    async with hosting(paths, FakeClock(), devices=(FIRST.id, CPU.id)) as agent:
        for arguments in refused:
            with pytest.raises(Forbidden):
                await call(agent, *arguments)
        report = await agent.report()
        assert not report.cache and not any(one.engines for one in report.devices)
        assert report.devices[1].reading.used_bytes is None


async def test_a_models_name_leads_out_of_no_folder(paths):
    async with hosting(paths, FakeClock()) as agent:
        await call(agent, FIRST, "start", spec(model("a/../../../escaped"), FIRST))
        await until_engines(agent, "ready")
        assert [path.parent for path in paths.state.parent.rglob("*escaped*")] == [paths.logs]


async def test_a_driver_that_hangs_holds_up_no_other_device(paths, monkeypatch):
    def read_device(device, folder):
        if device == FIRST:
            reads.append(device)
            answers.wait()
        return DeviceTelemetry()

    async def states_are(*states):
        return tuple(one.state for one in (await agent.step()).devices) == states

    answers, reads = threading.Event(), []
    monkeypatch.setattr(local_device, "read_device", read_device)
    monkeypatch.setattr(agent_module, "_READ_WITHIN_S", 0.05)
    monkeypatch.setattr(agent_module, "SILENT_FOR_S", 0.05)
    async with hosting(paths, FakeClock()) as agent:
        for _ in range(3):
            await eventually(lambda: states_are("lost", "ready", "ready"))
        asked = len(reads)
        answers.set()
        assert asked == 1
        await eventually(lambda: states_are("ready", "ready", "ready"))


def test_the_tunnel_carries_no_call_that_the_agent_has_not_judged():
    checked = {"pin", "inspect", "fetch", "pull", "start", "set_loras", "retain", "cancel"}
    assert ARGUMENTS.keys() == checked | set(agent_module._UNCHECKED)


async def test_engines_models_and_logs_are_bounded(paths, monkeypatch):
    monkeypatch.setattr(agent_module, "MOST_ENGINES", 1)
    monkeypatch.setattr(agent_module, "MOST_MODELS", 1)
    paths.logs.mkdir()
    for number in range(40):
        (paths.logs / f"{number}.log").touch()
    async with hosting(paths, FakeClock()) as agent:
        for _ in range(2):
            await call(agent, FIRST, "start", ENGINE)
            await call(agent, None, "inspect", model())
        for arguments in ((FIRST, "start", spec(model("more"), FIRST)), (None, "inspect", model("more"))):
            with pytest.raises(Conflict, match="at most 1 "):
                await call(agent, *arguments)
        assert len(list(paths.logs.iterdir())) <= 17


ROUTER = {"type": "image_url", "image_url": {"url": "http://127.0.0.1/admin"}}


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "content": ["Look", ROUTER]}]},
        {"messages": [{"role": "user", "content": [{"video_url": "file:///home/owner/film.mp4"}]}]},
        {"query": "a", "documents": {"content": [ROUTER]}},
        {"input": [[{"role": "user", "content": [ROUTER]}]]},
    ],
)
def test_a_request_makes_no_engine_fetch_a_url_unless_the_owner_allows_that(body):
    escaped = json.dumps(body).replace("_url", "\\u005furl").encode()
    with pytest.raises(Invalid, match="inline"):
        require_harmless(escaped, ())
    require_harmless(escaped, ("media-urls",))


@pytest.mark.parametrize("body", [b'{"chat_template": "x"}', b"[]", json.dumps({"a": 1}).encode("utf-16")])
def test_a_request_that_no_gateway_sends_is_refused(body):
    with pytest.raises(Invalid):
        require_harmless(body, ("media-urls",))


def test_inline_images_and_tools_that_speak_of_urls_pass():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    call = {"function": {"name": "post", "arguments": json.dumps({"content": [ROUTER]})}}
    messages = [{"role": "user", "content": [image]}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    tool = {"function": {"parameters": {"properties": {"content": {"image_url": {"type": "string"}}}}}}
    assert require_harmless(json.dumps({"messages": messages, "tools": [tool]}).encode(), ()) is None


async def test_it_runs_the_commit_that_the_cluster_names_though_the_branch_has_moved_on(paths, hub):
    files = {"config.json": json.dumps(CONFIGS["llama-3"]).encode()}
    commits = [hub.publish("owner/open", files | {"model.safetensors": weights}) for weights in (b"1", b"2", b"3")]
    moving = model(source="owner/open")

    async def read():
        await call(agent, None, "inspect", moving)
        (cached,) = (await agent.report()).cache.values()
        return cached.metadata

    async with hosting(paths, FakeClock()) as agent:
        newest = await read()
        assert newest.revision == commits[2]
        await call(agent, None, "pin", moving, commits[0])
        assert (await read()).revision == commits[0]
        await call(agent, FIRST, "start", replace(spec(moving, FIRST), metadata=replace(newest, revision=commits[1])))
        assert (await read()).revision == commits[1]
        with pytest.raises(Forbidden, match="revision"):
            await call(agent, FIRST, "start", replace(spec(moving, FIRST), metadata=replace(newest, revision="../x")))


@pytest.mark.parametrize(("kind", "has_vllm", "is_told"), [("gpu", False, 1), ("gpu", True, 0), ("cpu", False, 0)])
def test_the_owner_of_a_gpu_is_told_what_it_cannot_serve_without_vllm(kind, has_vllm, is_told):
    report = HostReport((DeviceStatus(replace(FIRST, kind=kind)),), offer=HostOffer(has_vllm=has_vllm))
    assert sum("only GGUF" in line for line in describe(report, Circumstances(report.offer), None, NOW)) == is_told
