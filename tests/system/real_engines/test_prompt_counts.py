"""The gateway's count of a prompt agrees with a real engine's, whose cache hits reach the scheduler."""

import pytest

from tests.support.scheduled import record_scheduled
from tests.support.waiting import PATIENCE_S, until
from tests.system.real_engines.conftest import needs_vllm

TEXT = "Some prose, then code: def f(x):\n    return {'速度': x + 1234}\n" * 18


def test_a_prompt_is_counted_with_the_models_tokenizer_and_its_next_turn_is_a_cache_hit(tenant, monkeypatch):
    def ask(*contents):
        messages = [{"role": ("user", "assistant")[n % 2], "content": one} for n, one in enumerate(contents)]
        answer = tenant.chat("llamacpp", 1, messages=messages).raise_for_status()
        return answer.json()["usage"]["prompt_tokens"], scheduled[-1]

    monkeypatch.setattr("serve_app.gateway.tokenizer_pool._COUNT_WITHIN_S", PATIENCE_S)
    scheduled, turns = record_scheduled(monkeypatch), (TEXT, "Yes.", "Go on.")
    until(lambda: ask(*turns)[1].input_error < 0.01)
    true, request = ask(
        TEXT, "Yes.", "每个团队预订时间。" * 5
    )  # No estimate that was learned from TEXT could know these.
    assert request.input_tokens == pytest.approx(true, abs=3)
    assert true > until(lambda: request.cached_tokens) > true / 2


@pytest.mark.parametrize("model", ["llamacpp", pytest.param("vllm", marks=needs_vllm)])
def test_a_tenant_is_shown_and_billed_its_own_hits_and_no_others(server, tenant, model):
    def cached(asker):
        answer = asker.chat(model, 1, messages=[{"role": "user", "content": TEXT}]).raise_for_status()
        return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    first, hits = cached(tenant), []
    until(lambda: hits.append(cached(tenant)) or hits[-1] > 200)  # A check of the engine may take the slot between.
    assert (first, cached(server.tenant())) == (0, 0)
    until(lambda: tenant.usage()["cached_input_tokens"] == sum(hits))
