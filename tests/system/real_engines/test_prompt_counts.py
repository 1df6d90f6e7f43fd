"""The gateway's count of a prompt agrees with a real engine's, whose cache hits reach the scheduler."""

import pytest

from tests.support.scheduled import record_scheduled
from tests.support.waiting import PATIENCE_S, until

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
