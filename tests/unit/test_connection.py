"""The client's side of the protocol, with answers and time given by hand."""

import numpy as np
import pytest

from kvshm import Error
from kvshm.transport.client.connection import (
    DEADLINE_S,
    SILENCE_S,
    SLOWEST_BYTES_PER_S,
    SLOWEST_CHUNKS_PER_S,
    STALL_S,
    Connection,
    ConnectionState,
)
from kvshm.transport.client.transfer import Transfer
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.leasing import DMA_GRACE_S, WINDOW, CopyingSide

EPOCH, MIB = 7, 1 << 20
NAMESPACE = m.Namespace(b"", 16, (m.Group(1, 0, (MIB,)),))
RESERVED, FOUND = m.Reserved(5, [[0]], b"", 0), m.Found(6, 1, b"")


class Rig(Connection):
    def __init__(self, copier=CopyingSide.CLIENT, pool_bytes=1 << 40):
        super().__init__(Address("host", 1), EPOCH, m.Welcome(16, "", 0, pool_bytes), 300)
        self.use_route(copier)

    def store(self, chunks=1):
        request = m.Store(NAMESPACE, bytes(16 * chunks), [list(range(chunks))], 16 * chunks)
        self.submit(transfer := Transfer(request, [np.arange(chunks)]))
        return transfer

    def load(self, chunks=1):
        request = m.Retrieve(NAMESPACE, bytes(16 * chunks), [0])
        self.submit(transfer := Transfer(request, [np.arange(chunks)]))
        return transfer

    def sent(self):
        """The kinds of what has gone out since the last call. `answer` takes them by position."""
        self._last = self.take_requests()
        return [type(body) for body, _ in self._last]

    def answer(self, position, body):
        self.on_reply(m.Reply(self._last[position][1], EPOCH, body))

    def copy(self):
        self.on_copied(self.to_copy.popleft(), None)

    def pass_time(self, seconds):
        self.on_tick(seconds)
        if self.ended:
            self.drain()


def test_a_window_of_transfers_is_asked_for_at_once_and_the_rest_can_be_cancelled():
    rig = Rig()
    loads = [rig.load() for _ in range(WINDOW + 2)]
    assert rig.sent() == [m.Retrieve] * WINDOW
    assert [load.cancel() for load in loads[-3:-1]] == [False, True]
    rig.answer(0, m.Found(0, 0, b""))
    assert rig.sent() == [m.Retrieve] and loads[-1].running()


def test_the_window_leases_little_of_a_small_pool_ahead():
    rig = Rig(pool_bytes=16 * MIB)
    for chunks in 3, 1:
        rig.store(chunks)
    for _ in range(3):
        rig.load()
    assert rig.sent() == [m.Store, m.Retrieve, m.Retrieve]
    rig.answer(0, RESERVED)
    rig.copy()
    assert rig.sent() == [m.Commit, m.Store]


def test_a_load_does_not_wait_for_its_release_and_a_commit_holds_up_no_copy():
    rig = Rig()
    load, first, second = rig.load(), rig.store(), rig.store()
    rig.sent()
    for position, grant in enumerate((FOUND, RESERVED, RESERVED)):
        rig.answer(position, grant)
        rig.copy()
    assert rig.sent() == [m.Release, m.Commit, m.Commit]
    assert (load.result(0), first.done()) == (16, False)
    rig.answer(1, m.Done(1))
    assert (first.result(0), second.done()) == (16, False)


@pytest.mark.parametrize(
    ("transfers", "chunks", "pool_mib", "copies_to_a_frame"),
    [
        (1, 1, 1 << 20, 1),
        (6, 1, 1 << 20, 3),
        (64, 1, 1 << 20, WINDOW // 2),
        (64, 1, 32, 2),
        (64, 256, 1 << 20, 1),
    ],
)
def test_commits_gather_only_behind_a_few_small_copies(
    transfers, chunks, pool_mib, copies_to_a_frame
):
    rig = Rig(pool_bytes=pool_mib * MIB)
    for _ in range(transfers):
        rig.store(chunks)
    for position, _ in enumerate(rig.sent()):
        rig.answer(position, RESERVED)
    rig.copy()
    while rig.may_gather(Direction.STORE):
        rig.copy()
    assert rig.sent().count(m.Commit) == copies_to_a_frame


def test_a_commit_does_not_wait_for_a_transfer_that_has_no_grant():
    rig = Rig()
    rig.store(), rig.store(), rig.sent()
    rig.answer(0, RESERVED)
    rig.copy()
    assert not rig.may_gather(Direction.STORE)


def test_where_the_server_copies_a_load_is_one_request_and_a_store_two():
    rig = Rig(CopyingSide.SERVER)
    load, _ = rig.load(), rig.store()
    assert rig.sent() == [m.Copy, m.Copy]
    rig.answer(0, m.Found(0, 1, b""))
    rig.answer(1, RESERVED)
    assert (load.result(0), rig.sent()) == (16, [m.Commit])


def test_a_store_of_nothing_new_ends_after_the_store_that_is_writing_it():
    rig = Rig()
    _, repeat = rig.store(), rig.store()
    rig.sent()
    rig.answer(0, RESERVED)
    rig.answer(1, m.Reserved(0, [[]], b"", 0))
    rig.copy()
    assert rig.sent() == [m.Commit] and not repeat.done()
    rig.answer(0, m.Done(1))
    assert repeat.result(0) == 0


def test_a_store_given_up_during_its_copy_is_released():
    rig = Rig()
    store = rig.store()
    rig.sent()
    rig.answer(0, RESERVED)
    store.abandon()
    rig.pass_time(0.1)
    assert not store.done()
    rig.copy()
    assert rig.sent() == [m.Release]


@pytest.mark.parametrize("copier", [CopyingSide.CLIENT, CopyingSide.BOTH])
def test_a_load_given_up_before_its_grant_ends_within_a_second(copier):
    rig = Rig(copier)
    load = rig.load()
    rig.sent()
    load.abandon()
    for _ in range(9):
        rig.pass_time(0.1)
    assert isinstance(load.exception(0), Error)
    rig.answer(0, FOUND)
    assert not rig.to_copy and rig.sent()[-1] is m.Release


@pytest.mark.parametrize("chunks", [1, 1000])
def test_a_transfer_is_overdue_by_its_size(chunks):
    rig = Rig()
    load = rig.load(chunks)
    rig.pass_time(0)
    rig.pass_time(
        DEADLINE_S + chunks * (MIB / SLOWEST_BYTES_PER_S + 1 / SLOWEST_CHUNKS_PER_S) - 0.01
    )
    assert rig.state is ConnectionState.UP
    rig.pass_time(0.02)
    assert "overdue" in str(load.exception(0)) and rig.state is ConnectionState.DOWN


@pytest.mark.parametrize("ending", ["farewell", "death"])
def test_blocks_that_the_server_may_write_are_kept_until_it_cannot(ending):
    rig = Rig(CopyingSide.SERVER)
    load, store = rig.load(), rig.store()
    rig.sent()
    rig.end(Error("a fault"))
    rig.pass_time(1000)
    assert rig.sent() == [m.Unregister] and store.done()
    rig.answer(0, m.Refusal("not yet"))
    if ending == "death":
        rig.on_death()
    rig.pass_time(DMA_GRACE_S - 0.25)
    assert not load.done() and rig.state is ConnectionState.DRAINING
    if ending == "farewell":
        rig.answer(0, m.Done())
    rig.pass_time(0.25)
    assert load.done() and rig.state is ConnectionState.DOWN


def test_silence_stalls_it_so_that_nothing_more_is_put_at_risk_and_then_ends_it():
    rig = Rig(CopyingSide.SERVER)
    rig.start_heartbeats(0)
    rig.pass_time(0)
    rig.pass_time(STALL_S)
    rig.load()
    assert (rig.state, rig.sent()) == (ConnectionState.STALLED, [m.Heartbeat] * 2)
    rig.answer(0, m.Done())
    assert (rig.state, rig.sent()) == (ConnectionState.UP, [m.Copy])
    rig.pass_time(0)
    rig.pass_time(SILENCE_S)
    assert "gave no answer for 3 s" in str(rig.ended)


@pytest.mark.parametrize("reason", [m.NO_SESSION, "the pool is busy"])
def test_a_refused_transfer_ends_it_only_if_the_server_has_dismissed_the_session(reason):
    rig = Rig()
    load = rig.load()
    rig.sent()
    rig.answer(0, m.Refusal(reason))
    assert str(load.exception(0)) == reason
    assert rig.state is (ConnectionState.DRAINING if reason == m.NO_SESSION else ConnectionState.UP)
