"""The benchmark of affinity, on a few drawn conversations with short answers."""

import json
from dataclasses import replace

import pytest

from loadtest.affinity import LAYOUTS, Cluster, Load, replay
from loadtest.traces.workloads import in_order, long_conversations


@pytest.mark.parametrize("load", [Load(20, 20), Load(76, 0.1)], ids=["light", "overloaded"])
def test_four_replicas_have_nine_tenths_of_the_hits_of_one_cache(load):
    conversations = enumerate(long_conversations().conversations[: load.clients + 20], 1)
    scripts = [[(number, replace(turn, answer_tokens=8)) for turn in turns] for number, turns in conversations]
    ideal, *others = (replay(scripts, Cluster("70b-4xh100", *layout, 1), load, 1) for layout in LAYOUTS.values())
    assert 0.5 < ideal.hit_rate < 0.85  # A conversation's first turn is never cached.
    assert [(one.hit_rate / ideal.hit_rate >= 0.9, one.failed) for one in others] == [(True, 0)] * 2


def test_a_trace_in_order_keeps_its_conversations_and_loses_what_does_not_fit(tmp_path):
    blocks = [[0, 1, 2], [0, 3, 4], list(range(100, 200)), [0, 1, 5, 6]]
    rows = ({"input_length": 512 * len(ids), "output_length": 5, "hash_ids": ids} for ids in blocks)
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert [(number, len(turn.blocks)) for number, turn in in_order(path)] == [(1, 3), (2, 3), (1, 4)]
