"""An alias stands for its model wherever a client names one."""

import pytest

from cluster.config.schema import Config
from tests.support.builders import gpu, model
from tests.support.server import HI
from tests.support.standalone import Standalone

MODELS = [model(aliases="gpt-4o, openai/old", min_replicas=1), model("other")]


def test_an_alias_works_in_requests_lists_and_bookings(paths):
    with Standalone(paths, [gpu("gpu-0")], models=MODELS) as server:
        tenant = server.tenant()
        for path, body in {
            "chat/completions": {"messages": HI, "max_tokens": 2},
            "completions": {"prompt": "Hi", "max_tokens": 2},
            "messages": {"messages": HI, "max_tokens": 2},
            "responses": {"input": "Hi", "max_output_tokens": 16},
        }.items():
            assert tenant.http.post(f"/v1/{path}", json=body | {"model": "gpt-4o"}).json()["model"] == "gpt-4o"
        assert tenant.http.post("/v1/messages/count_tokens", json={"model": "gpt-4o", "messages": HI}).is_success
        usage = tenant.http.get("/api/v1/usage", params={"group_by": "model", "model": "openai/old"}).json()
        assert [(group["group"], group["requests"]) for group in usage["groups"]] == [({"model": "m"}, 4)]

        made = tenant.http.post(f"/api/v1/tenants/{tenant.name}/keys", json={"models": ["gpt-4o"]}).json()
        limited = server.http(made["key"])
        assert made["models"] == ["gpt-4o"]
        assert [one["id"] for one in limited.get("/v1/models").json()["data"]] == ["m", "gpt-4o", "openai/old"]
        assert limited.get("/v1/models/openai/old").json()["id"] == "openai/old"
        assert limited.get("/api/v1/availability", params={"model": "gpt-4o", "duration": "1h"}).json()["model"] == "m"
        assert limited.post("/api/v1/bookings", json={"model": "openai/old", "duration": "1h"}).json()["model"] == "m"
        assert limited.get("/v1/models/other").status_code == 403

        clash = server.api.post("/api/v1/models", json={"name": "gpt-4o", "engine": "simulated"})
        assert (clash.status_code, clash.json()["error"]["code"]) == (409, "name_conflict")


@pytest.mark.parametrize("aliases", [["m"], ["other"], ["gpt-4o"], ["twice", "twice"]])
def test_a_name_that_is_taken_is_refused(aliases):
    with pytest.raises(ValueError, match=f"'{aliases[0]}' cannot name the model other, as it already names"):
        Config(models=[MODELS[0], model("other", aliases=aliases)])
