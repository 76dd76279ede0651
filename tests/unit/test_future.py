"""kvshm's future must behave as the standard one does, with the standard library's helpers too."""

import asyncio
import sys
import threading
from concurrent import futures

import pytest

from kvshm import Error
from kvshm.transport.client.future import LockFreeFuture
from kvshm.transport.lane import Lane

WAIT_S = 20


def soon(action, *arguments):
    threading.Timer(0.02, action, arguments).start()


def test_it_has_the_states_of_a_standard_future():
    future = LockFreeFuture()
    assert isinstance(future, futures.Future) and "pending" in repr(future)
    for timeout in -1, 0, 1e-6:
        with pytest.raises(futures.TimeoutError):
            future.result(timeout)
    assert future.start() and future.running() and not future.cancel()
    future.refuse(Error("too late"))
    assert not future.done()
    soon(future.resolve, 7)
    assert (future.result(WAIT_S), future.exception(), future.running()) == (7, None, False)
    future.resolve(8)
    assert future.result() == 7 and "returned int" in repr(future)


def test_one_that_is_cancelled_or_refused_never_starts():
    cancelled, refused = LockFreeFuture(), LockFreeFuture()
    assert cancelled.cancel() and cancelled.cancel() and cancelled.cancelled()
    refused.refuse(Error("no"))
    assert not (cancelled.start() or refused.start() or refused.cancel())
    with pytest.raises(futures.CancelledError):
        cancelled.result()
    with pytest.raises(Error, match="no"):
        refused.result()


def test_wait_honours_its_conditions_beside_standard_futures():
    good, bad, cancelled, standard = every = [
        *(LockFreeFuture() for _ in range(3)),
        futures.Future(),
    ]
    assert futures.wait(every, 0).done == set()
    soon(good.resolve, 1)
    assert futures.wait(every, WAIT_S, futures.FIRST_COMPLETED).done == {good}
    soon(bad.resolve, Error("bad"))
    assert futures.wait(every, WAIT_S, futures.FIRST_EXCEPTION).done == {good, bad}
    soon(cancelled.cancel)
    soon(standard.set_result, 2)
    assert futures.wait(every, WAIT_S).done == set(every)


def test_as_completed_gives_each_once_and_in_order():
    every = [LockFreeFuture(), futures.Future(), LockFreeFuture()]
    completed = futures.as_completed(every, WAIT_S)
    for future, end in zip(every, ("resolve", "set_result", "resolve"), strict=True):
        soon(getattr(future, end), 0)
        assert next(completed) is future
    assert list(completed) == []


@pytest.mark.parametrize("helper", ["wait", "as_completed"])
def test_futures_that_end_at_any_moment_of_a_wait_are_each_counted_once(helper):
    """Another thread could end one between any two of the standard library's steps."""

    def end_first(*_):
        if next(steps) == moment:
            first.resolve(1)

    for moment in range(150):  # noqa: B007 (`end_first` reads it)
        first, second, steps = LockFreeFuture(), LockFreeFuture(), iter(range(10**6))
        sys.setprofile(end_first)
        try:
            if helper == "wait":
                done = list(futures.wait([first, second], 0).done)
            else:
                completed = futures.as_completed([first, second, ready := futures.Future()], WAIT_S)
                ready.set_result(0)
                done = [next(completed)]
        finally:
            sys.setprofile(None)
        assert second not in done
        first.resolve(1)
        second.resolve(2)
        if helper == "as_completed":
            assert sorted(each.result(0) for each in [*done, *completed]) == [0, 1, 2]


def test_asyncio_can_await_it_and_cancel_it():
    async def main():
        good, bad, unwanted = (LockFreeFuture() for _ in range(3))
        soon(good.resolve, 1)
        soon(bad.resolve, Error("bad"))
        asyncio.wrap_future(unwanted).cancel()
        assert await asyncio.wrap_future(good) == 1
        with pytest.raises(Error, match="bad"):
            await asyncio.wrap_future(bad)
        assert unwanted.cancelled()

    asyncio.run(main())


@pytest.mark.parametrize("raised", [RuntimeError, SystemExit, KeyboardInterrupt])
def test_callbacks_run_in_order_on_their_lane_whatever_one_raises(raised, caplog):
    def fail(_):
        raise raised

    lane, ran = Lane("callbacks"), []
    lane.flush(fail)
    for number in range(2):
        future = LockFreeFuture(lane)
        future.add_done_callback(fail)
        future.add_done_callback(
            lambda f: ran.append((f.result(), threading.current_thread().name))
        )
        future.resolve(number)
    lane.close()
    lane.join(WAIT_S)
    assert ran == [(0, "kvshm-callbacks"), (1, "kvshm-callbacks")]
    assert caplog.text.count("callback raised") == 2
