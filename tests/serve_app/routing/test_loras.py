"""LoRA adapters through a real gateway, on simulated engines."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

import psutil
import pytest

from cluster.config.schema import Config
from cluster.control.models.changes import needs_new_engines
from cluster.control.plane.loras import route_loras, served_loras
from cluster.protocol.booking import Seat
from cluster.protocol.engines import LoraStatus
from cluster.protocol.snapshot import PublishedBooking, Replica, Route
from cluster.reconcile.plan import plan
from serve_app.scheduler.queues import BookingIndex
from serve_app.scheduler.request import ScheduledRequest
from tests.support.builders import NOW, actual_state, booking, engine, gpu, model, target_state
from tests.support.loras import complete, set_adapters
from tests.support.server import Tenant
from tests.support.standalone import Standalone
from tests.support.waiting import until

A, B = map(gpu, "ab")
BASE = {
    "name": "m",
    "engine": "simulated",
    "engine_args": "--step-ms 2 --enable-sleep-mode",
    "prices": {"output_mtok": 1},
}
WITH_SQL = model(adapters={"sql": "acme/sql"}, max_replicas=2)
SEAT = PublishedBooking("bk", "acme", True, seat=Seat(10))


def tenant_named(server, name):
    server.api.post("/api/v1/tenants", json={"name": name}).raise_for_status()
    return Tenant(server, name, server.api.post(f"/api/v1/tenants/{name}/keys", json={}).json()["key"])


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def listed(tenant):
    return [found["id"] for found in tenant.http.get("/v1/models").json()["data"]]


def test_an_adapter_has_its_own_answers_prices_and_tenants_and_a_booking_of_its_base_covers_it(paths):
    private = {"source": "acme/sql", "tenants": "acme", "prices": {"output_mtok": 1000}}
    with Standalone(paths, [A], models=[BASE | {"adapters": {"sql": private, "open": "acme/open"}}]) as server:
        acme, other = tenant_named(server, "acme"), server.tenant()
        assert len({complete(acme, name, 10) for name in ("m", "sql", "open")}) == 3
        assert (listed(acme), listed(other)) == (["m", "sql", "open"], ["m", "open"])
        assert acme.http.get("/v1/models/sql").json()["prices"]["output_mtok"] == "1000"

        def as_unknown(ask):
            hidden, unknown = (ask(name) for name in ("sql", "zzz"))
            assert (hidden.status_code, hidden.text.replace("sql", "zzz")) == (404, unknown.text)

        as_unknown(other.chat)
        as_unknown(other.ask_to_book)
        as_unknown(lambda name: other.http.get(f"/v1/models/{name}"))
        assert "Book a whole GPU for m" in acme.ask_to_book("sql").text
        assert acme.http.post("/v1/load_lora_adapter", json={"lora_name": "x", "lora_path": "/"}).status_code == 404

        def charged():
            rows = acme.http.get("/api/v1/usage?group_by=model").json()["groups"]
            return {row["group"]["model"]: row["charged_nanos"] for row in rows}

        until(lambda: charged() == {"m": 10_000, "open": 10_000, "sql": 10_000_000})
        acme.book("m")
        set_adapters(server, "m", late="acme/late")
        assert [acme.chat(name).headers["x-slotbook-tier"] for name in ("sql", "late")] == ["gpu", "gpu"]


def test_only_the_first_adapter_takes_a_new_engine_and_all_outlast_a_crash_and_a_sleep(paths):
    config = BASE | {"min_replicas": 0}
    with Standalone(paths, [A], models=[config]) as server, ThreadPoolExecutor(1) as background:
        tenant = server.tenant()
        stream, (first,) = tenant.stream("m", 1000, stream_options={"include_usage": True}), server.engines("m")
        set_adapters(server, "m", one="acme/one")
        waiting = background.submit(complete, tenant, "one")
        assert list(stream)[-1].usage.completion_tokens == 1000
        text, (second,) = waiting.result(), server.engines("m")
        assert second["pid"] != first["pid"]

        set_adapters(server, "m", two="acme/two")
        assert complete(tenant, "two") != complete(tenant, "one")
        set_adapters(server, "m", two="acme/one")
        assert complete(tenant, "two") == complete(tenant, "one")
        assert server.engines("m")[0]["pid"] == second["pid"]

        chunks = tenant.stream("one", 600)
        begun = text_of(islice(chunks, 2))
        psutil.Process(second["pid"]).kill()
        assert begun + text_of(chunks) == text_of(tenant.stream("one", 600)) != text_of(tenant.stream("m", 600))

        server.api.patch("/api/v1/models/m", json={"idle_timeout": "1s", "adapters": {"two": None}}).raise_for_status()
        (sleeper,) = until(lambda: server.engines("m", "sleeping"))
        assert complete(tenant, "one") == text
        assert (server.engines("m", None)[0]["pid"], tenant.chat("two").status_code) == (sleeper["pid"], 404)


def with_lora(device, state, **changes):
    ((key, lora),) = WITH_SQL.loras.items()
    return engine(WITH_SQL, device, loras={key: LoraStatus(lora, state, "0" if state == "ready" else None)}, **changes)


def test_engines_are_replaced_for_an_adapter_one_at_a_time_and_never_under_a_booking():
    def steps(engines, **keys):
        decided = plan(target_state(WITH_SQL, **keys), actual_state([A, B], engines, [WITH_SQL]), NOW)
        return list(map(str, decided.steps))

    assert steps([engine(WITH_SQL, A)]) == ["setloras m@a"]
    assert steps([with_lora(A, "needs_restart"), with_lora(B, "needs_restart")]) == ["drain m@a"]
    assert steps([replace(with_lora(A, "loading"), state="loading"), with_lora(B, "needs_restart")]) == []
    assert "drain m@a" not in steps([with_lora(A, "needs_restart")], bookings=[booking(WITH_SQL, A)])


@pytest.mark.parametrize(
    ("state", "kind", "said"),
    [("ready", "vllm", None), ("ready", "llamacpp", "has seats"), ("needs_restart", "vllm", "no booking")],
)
def test_an_adapter_beside_seats(state, kind, said):
    status = with_lora(A, state)
    status = replace(status, spec=replace(status.spec, engine=kind))
    (lora,) = route_loras(WITH_SQL, [Replica("m@a", 4, kind, "m", bookings=(SEAT,))], {"m@a": status}).values()
    assert (said in lora.problem if said else lora.problem is None, bool(served_loras(status, [SEAT]))) == (
        True,
        not said,
    )


def test_a_first_adapter_has_the_models_fit_checked_again():
    assert (needs_new_engines(model(), WITH_SQL), needs_new_engines(WITH_SQL, model())) == (True, False)


def test_a_seat_does_not_cover_an_adapter():
    index = BookingIndex(Route("m", 100, 4, bookings=(SEAT,)))
    queues = [index.booked_queue(ScheduledRequest("acme", 1, 0, lora=lora)) for lora in (None, "sql@1")]
    assert queues == [(SEAT,), ()]


@pytest.mark.parametrize(
    ("models", "said"),
    [
        ([BASE | {"adapters": {"m": "a/b"}}], "already names m"),
        ([BASE | {"task": "embed", "adapters": {"x": "a/b"}}], "only if it generates"),
        ([{"name": "m", "providers": [{"url": "http://127.0.0.1:9"}], "adapters": {"x": "a/b"}}], "own engines"),
    ],
)
def test_an_adapter_that_could_not_be_served_is_refused(models, said):
    with pytest.raises(ValueError, match=said):
        Config(models=models)
