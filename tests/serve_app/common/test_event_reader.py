"""A replica's events are read alike however its bytes are cut."""

import pytest

from cluster.common.errors import ReplicaFailed
from serve_app.common.streams import LONGEST_EVENT_BYTES, EventReader

STREAM = (
    b': data: {"comment": 1}\n\nevent: x\ndata:{"a": "data: [DONE]"}\n\ndata:\n\ndata: \r\n\r\n'
    b'data:  {"b": 2} \r\n\r\ndata: [DONE]\r\n\r\ndata: {"late": 3}\n\n'
)


def test_every_cut_gives_the_same_chunks():
    for size in range(1, len(STREAM) + 1):
        events = EventReader(None)
        chunks = [chunk for at in range(0, len(STREAM), size) for chunk in events.parse(STREAM[at : at + size])]
        assert (chunks, events.is_done) == ([{"a": "data: [DONE]"}, {"b": 2}], True)


def test_a_line_without_end_breaks_the_answer_off():
    events = EventReader(None)
    assert events.parse(b"\ndata: " + b"x" * (LONGEST_EVENT_BYTES - 6)) == []
    with pytest.raises(ReplicaFailed):
        events.parse(b"x")


def test_no_event_counts_as_the_last_once_another_line_has_begun():
    events = EventReader(None)
    events.parse(b'data: {"a":1}\n\ndata: {"b":2}\n\n')
    assert events.last_event == b'data: {"b":2}\n\n'
    events.parse(b'data: {"c":3}\n\n: ')
    assert not events.last_event
