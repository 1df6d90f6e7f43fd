"""Changes and watches a running server's LoRA adapters."""

from tests.support.waiting import DOWNLOAD_PATIENCE_S, until


def set_adapters(server, model, **sources):
    """Adds or replaces adapters, and removes those whose source is None."""
    server.api.patch(f"/api/v1/models/{model}", json={"adapters": sources}).raise_for_status()


def adapter_in(state, server, model, name):
    def found():
        return next(adapter for adapter in server.model(model)["adapters"] if adapter["name"] == name)

    return until(lambda: (adapter := found())["state"] == state and adapter, DOWNLOAD_PATIENCE_S)


def complete(tenant, model, max_tokens=12, **fields):
    ask = {"model": model, "prompt": "the quick brown fox", "max_tokens": max_tokens, "temperature": 0} | fields
    answer = tenant.http.post("/v1/completions", json=ask)
    assert answer.is_success, answer.text
    assert answer.json()["model"] == model
    return answer.json()["choices"][0]["text"].replace(" ", "")  # Engines join a tiny model's tokens in different ways.
