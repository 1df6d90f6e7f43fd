"""A probe that raises what nobody foresaw."""

from contextlib import closing

from serve_app.routing.upstreams import Upstreams
from tests.support.builders import gpu
from tests.support.fake_provider import FakeProvider
from tests.support.standalone import Standalone
from tests.support.waiting import until


def test_a_probe_that_raises_takes_only_its_own_provider_out_and_is_made_again(paths, monkeypatch):
    real, broken = Upstreams.probe, {"odd"}

    async def probe(self, replica):
        if replica.served_name in broken:
            raise UnicodeError("label empty or too long")
        return await real(self, replica)

    monkeypatch.setattr(Upstreams, "probe", probe)
    with closing(FakeProvider()) as provider:
        models = [{"name": name, "providers": [{"url": provider.url, "served_name": name}]} for name in ("odd", "m")]
        with Standalone(paths, [gpu("a")], models=models) as server:
            tenant = server.tenant()
            assert tenant.chat("m").status_code == 200
            until(lambda: "UnicodeError" in server.api.get("/api/v1/models").text)
            broken.clear()
            until(lambda: tenant.chat("odd").status_code == 200)
