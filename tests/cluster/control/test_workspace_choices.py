"""The ledger keeps a booking's workspace until the booking ends, and has it started only while that is allowed."""

from cluster.booking.recurrence import Recurrence
from cluster.config.schema import Config
from cluster.control.bookings.workspaces import WORKSPACES
from cluster.control.registry import SCHEMA
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from cluster.protocol.callers import OPERATOR
from cluster.protocol.workspaces import WorkspaceChoice
from tests.support.locations import FIXTURES
from tests.support.workspaces import RECIPES
from tests.support.world import AS_OPERATOR, BERLIN

TRAIN = WorkspaceChoice("train", {"script": "a.py"})


async def test_each_booking_of_a_series_has_the_workspace_until_it_ends(world):
    w = await world(workspaces=[RECIPES["train"]])
    first, second = (await w.bare(at=5, workspace=TRAIN, repeat=Recurrence(BERLIN, set(), None, 2))).occurrences
    assert (await w.ledger.target_state()).workspaces == ()
    await w.run(minutes=6)
    await w.open(w.boot)
    (spec,) = (await w.ledger.target_state()).workspaces
    assert (spec.booking, spec.parameters) == (first.id, TRAIN.parameters)
    assert await w.ledger.workspace_end(first.id, spec.revision) == first.end

    await w.services.workspaces.restart(AS_OPERATOR, first.id)
    assert await w.ledger.workspace_end(first.id, spec.revision) is None
    await w.run(minutes=10)
    assert list(w.state[WORKSPACES]) == [second.id]


async def test_a_workspace_that_the_operator_has_taken_away_is_not_started(world):
    w = await world(workspaces=[RECIPES["train"]])
    booking = await w.bare(workspace=TRAIN)
    w.ledger.plane.config = Config(workspaces=[RECIPES["train"] | {"tenants": ["other"]}])
    await w.run(5)
    view = await w.services.workspaces.get(OPERATOR, booking.id)
    assert ((await w.view(booking)).state, (await w.ledger.target_state()).workspaces) == ("active", ())
    assert (view.state, view.error) == ("failed", "There is no workspace 'train'. acme may use none.")


def test_a_stored_choice_opens():
    state = Reader(Folder(FIXTURES / "ledger-format-1-workspaces"), Projection(SCHEMA)).state
    assert [chosen.workspace for chosen in state[WORKSPACES].values()] == [TRAIN]
