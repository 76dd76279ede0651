"""The first signal asks the server to stop. A second one ends it, wherever it is stuck."""

import logging
import os
import signal
import time
from collections.abc import Callable

from kvshm.transport.lane import start_thread

log = logging.getLogger(__name__)

_GRACE_S = 1.0  # a wrapper may pass on a signal that the whole process group got too


class Signals:
    """Watches for signals on a thread of its own, which works even while the loop is stuck."""

    def __init__(self) -> None:
        self.received = False
        self.last_rites: Callable[[], None] = lambda: None  # must not wait for anything
        self._numbers: set[int] = {signal.SIGINT, signal.SIGTERM}
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as by nohup
            self._numbers.add(signal.SIGHUP)
        # A handler runs only when the main thread does, but this pipe is written at once.
        self._pipe, writer = os.pipe2(os.O_CLOEXEC)
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        start_thread("signals", self._watch)
        for number in self._numbers:
            signal.signal(number, lambda number, frame: None)

    def _watch(self) -> None:
        self._wait()
        self.received = True
        self._wait()
        time.sleep(_GRACE_S)
        try:
            log.error("a second signal: leaving without waiting for the work under way")
            self.last_rites()
            logging.shutdown()
        finally:
            os._exit(1)  # the lock must go with the process, whose DMA may be running

    def _wait(self) -> None:
        while os.read(self._pipe, 1)[0] not in self._numbers:
            pass
