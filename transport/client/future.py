"""A `concurrent.futures.Future` that shares no lock between its waiters and its resolver.

The standard one guards its state with a condition. If Ctrl-C left that held, or a signal handler
ran while it was, the session's thread would block on it, and every other transfer with it. This one
keeps the interface and builds it on a `Latch`. The second half of the file is what lets
`futures.wait` and `as_completed` work on it, since they reach into a future's private fields.
"""

import collections
import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from typing import Any, TypeVar

from kvshm.shm_layout.errors import Error, bare
from kvshm.transport.lane import Lane, start_thread
from kvshm.transport.latch import Bell, Latch, Listener

log = logging.getLogger(__name__)

T = TypeVar("T")

_STARTED, _CANCELLED = object(), object()


class LockFreeFuture(Future[T]):
    """Until its work has started, any thread may `cancel` or `refuse` it. The first claim wins.

    Callbacks run on `callback_lane`, so they may wait and may use the client. Without an open lane
    they run on the thread that ends the future.
    """

    def __init__(self, callback_lane: Lane | None = None) -> None:
        # The base's constructor makes only the lock and the fields that this class replaces.
        self.finished = Latch()
        self._first: dict[str, Any] = {}  # "claim" and "outcome": `setdefault` settles each race
        self._callback_lane = callback_lane
        self._callbacks: collections.deque[Callable[[Future[T]], object]] = collections.deque()
        self._frozen_states: dict[int, str] = {}  # by thread; see `_StandardFields`

    # For kvshm

    def start(self) -> bool:
        """Claim it for its work. Return False if it has been cancelled or refused."""
        return self._claim(_STARTED) is _STARTED

    def refuse(self, error: Error) -> None:
        """Fail it, unless its work has started. That is safe at any time and on any thread."""
        self._claim(bare(error))

    def resolve(self, outcome: T | Error) -> None:
        """Give it the outcome of its work, unless it has one already."""
        if self.start():
            self._settle(bare(outcome) if isinstance(outcome, Error) else outcome)

    def unwrap(self) -> T:
        """Like `result`, but it raises a copy of the error.

        The error itself would gain a traceback that leads back to this future. That cycle would
        keep the callers' frames, and any pool that they map, until the next garbage collection.
        """
        if error := self.exception():
            raise bare(error)
        return self.result()

    # The interface of a future

    def cancel(self) -> bool:
        return self._claim(_CANCELLED) is _CANCELLED

    def cancelled(self) -> bool:
        return self.done() and self._first["outcome"] is _CANCELLED

    def running(self) -> bool:
        return self._first.get("claim") is _STARTED and not self.done()

    def done(self) -> bool:
        return self.finished.is_set()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.finished.wait(timeout):
            raise TimeoutError
        if self.cancelled():
            raise CancelledError
        return self._exception

    def result(self, timeout: float | None = None) -> T:
        error = self.exception(timeout)
        if error is None:
            result: T = self._first["outcome"]
            return result
        try:
            raise error
        finally:
            del error, self  # the traceback holds this frame, which would close a cycle

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        if self.done():
            return self._call(fn, survives=Exception)  # the caller's thread must still hear Ctrl-C
        self._callbacks.append(fn)
        self.finished.listen(self._schedule_callbacks)

    def _claim(self, claim: object) -> object:
        winner = self._first.setdefault("claim", claim)
        if winner is not _STARTED:
            self._settle(winner)  # again, in case the winner was interrupted before it got here
        return winner

    def _settle(self, outcome: object) -> None:
        self._first.setdefault("outcome", outcome)
        self.finished.set()

    def _schedule_callbacks(self) -> None:
        lane = self._callback_lane
        if lane:
            lane.flush(lambda _: self._run_callbacks())
        if not (lane and lane.is_open):
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        """Each is taken off the queue first, so it runs once however often this is called."""
        while True:
            try:
                callback = self._callbacks.popleft()
            except IndexError:
                return
            self._call(callback, survives=BaseException)

    def _call(self, callback: Callable[[Future[T]], object], survives: type[BaseException]) -> None:
        try:
            callback(self)
        except survives:
            log.exception("kvshm: a future's callback raised")

    # The private fields that the standard library reads

    @property
    def _condition(self) -> "_StandardFields":  # type: ignore[override]
        return _StandardFields(self)

    @property
    def _waiters(self) -> "_StandardFields":  # type: ignore[override]
        return _StandardFields(self)

    @property
    def _state(self) -> str:  # type: ignore[override]
        return self._frozen_states.get(threading.get_ident()) or self._present_state()

    @property
    def _result(self) -> Any:  # type: ignore[override]
        return None if self._exception else self._first.get("outcome")

    @property
    def _exception(self) -> Error | None:  # type: ignore[override]
        outcome = self._first.get("outcome")
        return outcome if isinstance(outcome, Error) else None

    def _present_state(self) -> str:
        if self.done():
            return CANCELLED_AND_NOTIFIED if self.cancelled() else FINISHED
        return RUNNING if self.running() else PENDING


def run_aside(name: str, work: Callable[[], T]) -> T:
    """Do `work` on a thread of its own and wait for it, so that no interrupt lands inside it."""
    future = LockFreeFuture[T]()

    def run() -> None:
        try:
            future.resolve(work())
        except BaseException as error:
            future.resolve(bare(error))

    start_thread(name, run)
    return future.unwrap()


class _StandardFields:
    """Plays a future's condition and its list of waiters for `futures.wait` and `as_completed`.

    They acquire the condition, read the state more than once, append a waiter and release it. They
    need the state to hold still meanwhile. So acquiring blocks nobody: it freezes the state that
    this one thread sees, and a future that has ended since then tells the new waiter at once.
    """

    def __init__(self, future: LockFreeFuture[Any]) -> None:
        self._future = future

    def acquire(self) -> None:
        self._future._frozen_states[threading.get_ident()] = self._future._present_state()

    def release(self, *_: object) -> None:
        self._future._frozen_states.pop(threading.get_ident(), None)

    __enter__, __exit__ = acquire, release

    def append(self, waiter: Any) -> None:
        if self._future._state in (PENDING, RUNNING):
            if not isinstance(waiter.event, _WaiterEvent):
                waiter.event = _WaiterEvent(waiter)
            waiter.event.watch(self._future)

    def remove(self, waiter: Any) -> None:
        if isinstance(waiter.event, _WaiterEvent):
            waiter.event.unwatch(self._future)


class _WaiterEvent:
    """Replaces the `threading.Event` on which `futures.wait` and `as_completed` sleep.

    Telling their waiter that a future has ended takes the waiter's locks. So kvshm's threads only
    queue the news here, and the sleeping thread wakes and tells the waiter itself.
    """

    def __init__(self, waiter: Any) -> None:
        self._waiter = weakref.proxy(waiter)
        self._is_set = False
        self._bell = Bell()
        self._watched: dict[LockFreeFuture[Any], Listener] = {}
        self._ended: collections.deque[LockFreeFuture[Any]] = collections.deque()

    def watch(self, future: LockFreeFuture[Any]) -> None:
        self._watched[future] = functools.partial(self._note_end, future)
        future.finished.listen(self._watched[future])

    def unwatch(self, future: LockFreeFuture[Any]) -> None:
        if listener := self._watched.pop(future, None):
            future.finished.forget(listener)

    def set(self) -> None:
        self._is_set = True
        self._bell.ring()

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        self._tell_waiter()
        while not self._is_set:
            if not self._bell.wait(None if deadline is None else deadline - time.monotonic()):
                break
            self._tell_waiter()
        return self._is_set

    def _note_end(self, future: LockFreeFuture[Any]) -> None:
        self._ended.append(future)
        self._bell.ring()

    def _tell_waiter(self) -> None:
        while self._ended:
            future = self._ended.popleft()
            if not self._watched.pop(future, None):
                continue  # a latch may call its listener twice
            if future.cancelled():
                self._waiter.add_cancelled(future)
            elif future.exception():
                self._waiter.add_exception(future)
            else:
                self._waiter.add_result(future)
