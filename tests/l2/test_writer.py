"""Deleting from an L2 that fails now and then."""

import itertools

import pytest

from kvshm.server.cache.keys import Prefixes
from kvshm.server.l2 import writer
from kvshm.server.l2.health import Health

OBJECTS = 600


class Flaky:
    """A back end whose requests fail where `fails` says so of their number."""

    def __init__(self, fails):
        self.objects = {f"00/{number}" for number in range(OBJECTS)}
        self._fails, self._numbers = fails, itertools.count()

    def names(self):
        for number, name in enumerate(sorted(self.objects)):
            if not number % 100:  # a page of the listing
                self._request()
            yield name

    def remove_if_ours(self, name):
        self._request()
        self.objects.remove(name)
        return True

    def _request(self):
        if self._fails(next(self._numbers)):
            raise OSError("slow down")


@pytest.fixture
def delete_all(monkeypatch):
    monkeypatch.setattr(writer, "_DELETE_PAUSE_S", 0)
    return lambda backend: writer.Writer(backend, Health(), None, None).delete(Prefixes([""]))


@pytest.mark.parametrize(
    "fails",
    [lambda n: n < 2, lambda n: n == 50, lambda n: n % 40 == 39],
    ids=["the first listings", "one delete", "every fortieth request"],
)
def test_a_clear_outlasts_passing_failures_and_counts_each_object_once(delete_all, fails):
    backend = Flaky(fails)
    assert (delete_all(backend).result(60), backend.objects) == (OBJECTS, set())


def test_a_clear_gives_up_on_a_lasting_failure(delete_all):
    assert "slow down" in str(delete_all(Flaky(lambda n: n > 50)).exception(60))
