from types import SimpleNamespace

import pytest

from kvshm.server.status.time_saved import TimeSaved
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol.messages import Spared


@pytest.mark.parametrize(
    ("spared", "saved_s", "l2_saved_s"),
    [
        (Spared(10, 0, 0), 9, 0),
        (Spared(11, 0.5, 2), 8, 3),
        (Spared(11, 0.1, 2), 8, 0),
        (Spared(0.5, 1, 0), 0, 0),
    ],
)
def test_a_load_saves_its_prefill_less_its_copy_and_its_wait(spared, saved_s, l2_saved_s):
    feature = TimeSaved(SimpleNamespace(active=lambda _: SimpleNamespace(engine="a")), has_l2=True)
    load, store = (SimpleNamespace(direction=it) for it in (Direction.LOAD, Direction.STORE))
    for engine, rank, lease in ("a", 0, load), ("a", 1, load), ("a", 0, store), ("b", 0, load):
        feature.transferred(SimpleNamespace(engine=engine, rank=rank), lease, 256, 1.0)
    for told in spared, Spared(100, 0, 0):  # the copy is taken off only once
        list(feature.handlers()[Spared](1, told))
    expected = {"saved_seconds_total": saved_s + 100, "l2_saved_seconds_total": l2_saved_s}
    assert feature.status() == expected
