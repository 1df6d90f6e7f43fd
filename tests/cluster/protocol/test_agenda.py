import pickle
import random
from dataclasses import replace
from datetime import timedelta

import pytest

from cluster.booking.calendar import Calendar
from cluster.common.build import encode
from cluster.protocol.agenda import Agenda
from cluster.protocol.booking import NO_MODEL, BareTerms
from cluster.protocol.reconcile import TargetState
from cluster.protocol.state_changes import StateReceiver, StateSender
from tests.support.builders import after, booking, gpu, model

BARE = {"model": NO_MODEL, "bare": BareTerms(1, timedelta(0), timedelta(0))}


def answers(agenda):
    groups = list(agenda.by_place.items())
    return groups, agenda.by_replica, agenda.inactive, agenda.bare, agenda.first_end, agenda.places_to_wake


@pytest.mark.parametrize("seed", range(5))
def test_an_agenda_that_follows_others_is_the_same_as_one_from_scratch_at_the_driver_too(seed):
    chance, calendar, live = random.Random(seed), Calendar(), {}
    sender, receiver = StateSender("ledger"), StateReceiver(TargetState({}))
    for _ in range(300):
        name, state = f"bk-{chance.randrange(20)}", chance.choice(("active", "loading"))
        new = booking(model(chance.choice("mn")), gpu(chance.choice("abc")), state=state, at=chance.randrange(9))
        new = replace(new, id=name, wakes_engine=chance.random() < 0.2, **chance.choice(({}, {}, BARE)))
        old, live[name] = live.get(name), chance.choice((new, new, None))
        calendar.replace_claim(old, live[name])
        at = after(minutes=chance.randrange(10))
        agenda, due = calendar.agenda(at), tuple(calendar.due(at))
        assert (agenda, answers(agenda)) == (due, answers(Agenda(due)))
        assert receiver.take(pickle.loads(pickle.dumps(sender.changes(TargetState({}, agenda), receiver.position))))
        assert answers(receiver.state.agenda) == answers(agenda)


def test_an_agenda_reaches_another_build_as_a_plain_tuple():
    agenda = Agenda([booking(model(), gpu("a"))])
    arrived = pickle.loads(encode(agenda, for_any_build=True))
    assert (type(arrived), arrived) == (tuple, agenda)
