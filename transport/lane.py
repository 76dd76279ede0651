"""Lanes, and the one way in which kvshm starts a thread.

A lane is a thread with a queue of errands. An errand has two halves: calling it begins the work,
and gives a `Wait` that returns when the work has ended. The lane begins every queued errand before
it waits for the oldest, so a copier already has its next plan while one runs. Errands end in order.
"""

import _thread
import collections
import logging
import queue
import threading
import weakref
from collections.abc import Callable

from kvshm.shm_layout.errors import Error, bare
from kvshm.transport.copy.plan import Wait
from kvshm.transport.latch import Latch

log = logging.getLogger(__name__)

Errand = Callable[[], Wait]  # begins the work
Then = Callable[[Error | None], object]  # is called once, with the work's error if it had one


class Lane:
    """Any thread may submit to it, and none blocks in doing so."""

    def __init__(self, name: str) -> None:
        self._errands = queue.SimpleQueue[tuple[Errand, Then] | None]()  # None closes the lane
        self._stopped = Latch()
        self.is_open = True
        weakref.finalize(
            self, self._errands.put, None
        ).atexit = False  # so no failure leaks a thread
        self._thread = start_thread(name, _run, self._errands, self._stopped)

    def submit(self, errand: Errand, then: Then) -> None:
        self._errands.put((errand, then))

    def flush(self, then: Then) -> None:
        """Call `then` on the lane, after all the errands so far."""
        self.submit(_begin_nothing, then)

    def close(self) -> None:
        """Let the thread end after the errands so far. Dropping a lane does the same."""
        self.is_open = False
        self._errands.put(None)

    def join(self, timeout_s: float) -> None:
        """Wait for a closed lane's last errand, unless the caller is one of its errands."""
        if threading.get_ident() != self._thread.ident:
            self._stopped.wait(timeout_s)


def start_thread(name: str, target: Callable[..., None], *arguments: object) -> threading.Thread:
    """Start a daemon thread, or raise an `Error` that names the limit to raise.

    `Thread.start` shares a lock with the new thread, which would never run if Ctrl-C left that lock
    held. So it is called from a short-lived bare thread, where no signal handler runs.
    """
    thread = threading.Thread(target=target, args=arguments, name=f"kvshm-{name}", daemon=True)
    failures: list[str] = []
    tried = Latch()

    def start() -> None:
        try:
            thread.start()
        except Exception as error:
            failures.append(str(error))
        tried.set()

    try:
        _thread.start_new_thread(start, ())
    except RuntimeError as error:
        failures.append(str(error))
    else:
        tried.wait()
    if failures:
        raise Error(f"no thread for kvshm ({failures[0]}); raise ulimit -u or the pids limit")
    return thread


def begin(errand: Errand) -> Wait | Error:
    """Run an errand's first half. A failure is returned, so that `end` reports it in its turn."""
    try:
        return errand()
    except Exception as error:
        return bare(error)


def end(begun: Wait | Error) -> Error | None:
    """Wait for what `begin` has begun, and return the error of either half."""
    if isinstance(begun, Error):
        return begun
    try:
        return begun()
    except Exception as error:
        return bare(error)


def _begin_nothing() -> Wait:
    return lambda: None


def _run(errands: queue.SimpleQueue[tuple[Errand, Then] | None], stopped: Latch) -> None:
    begun: collections.deque[tuple[Wait | Error, Then]] = collections.deque()
    is_open = True
    while is_open or begun:
        if begun and errands.empty():
            _report(*begun.popleft())
        elif item := errands.get():
            begun.append((begin(item[0]), item[1]))
            del item  # or an idle lane would keep what its last errand refers to
        else:
            is_open = False
    stopped.set()


def _report(begun: Wait | Error, then: Then) -> None:
    try:
        then(end(begun))
    except BaseException:  # even SystemExit must not cost the later errands their thread
        log.exception("kvshm: the end of an errand raised")
