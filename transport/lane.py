"""A thread that begins each job as soon as it can, and ends the jobs in order."""

import collections
import logging
import queue
import threading
import weakref
from collections.abc import Callable

from kvshm.shm_layout.errors import Error, bare
from kvshm.transport.copy.plan import Wait

log = logging.getLogger(__name__)

Job = Callable[[], Wait]  # begins the work
Then = Callable[[Error | None], object]  # told once, when the work has ended


class Lane:
    def __init__(self, name: str) -> None:
        self._jobs = queue.SimpleQueue[tuple[Job, Then] | None]()
        self.is_open = True
        weakref.finalize(self, self._jobs.put, None).atexit = False  # so no failure leaks a thread
        self.thread = start_thread(name, _run, self._jobs)

    def submit(self, job: Job, then: Then) -> None:
        self._jobs.put((job, then))

    def flush(self, then: Then) -> None:
        """Call `then` after all the jobs so far."""
        self.submit(lambda: lambda: None, then)

    def close(self) -> None:
        """Its thread ends after the jobs so far. Dropping a lane does the same."""
        self.is_open = False
        self._jobs.put(None)


def start_thread(name: str, target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name=f"kvshm-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise Error(f"no thread for kvshm ({error}); raise ulimit -u or the pids limit") from None
    return thread


def begin(job: Job) -> Wait | Error:
    try:
        return job()
    except Exception as error:
        return bare(error)


def end(begun: Wait | Error) -> Error | None:
    if isinstance(begun, Error):
        return begun
    try:
        return begun()
    except Exception as error:
        return bare(error)


def _run(jobs: queue.SimpleQueue[tuple[Job, Then] | None]) -> None:
    begun: collections.deque[tuple[Wait | Error, Then]] = collections.deque()
    is_open = True
    while is_open or begun:
        if begun and jobs.empty():
            _report(*begun.popleft())
        elif item := jobs.get():
            begun.append((begin(item[0]), item[1]))
            del item  # or an idle lane would keep what its last job refers to
        else:
            is_open = False


def _report(begun: Wait | Error, then: Then) -> None:
    try:
        then(end(begun))
    except Exception:
        log.exception("kvshm: the end of a job raised")
