"""The server's log. A thread of its own writes it, so a reader that pauses stops nothing."""

import contextlib
import logging
import os
import queue
import select
import sys
import threading
from collections.abc import Iterator

from kvshm.transport.lane import start_thread

LEVELS = "debug", "info", "warning", "error"
MAX_LINES = 4096
_FLUSH_S = 1.0
_STDERR = 2  # not sys.stderr: Python's exit would wait for the lock of a write that is stuck


@contextlib.contextmanager
def to_stderr(level: str, line_format: str) -> Iterator[None]:
    # Where it was closed at the start, its number may since have gone to a segment.
    handler = _Lossy() if sys.stderr else logging.NullHandler()
    logging.basicConfig(level=level.upper(), format=line_format, handlers=[handler])
    logging.captureWarnings(True)
    try:
        yield
    finally:
        handler.flush()


class _Lossy(logging.Handler):
    """Drops what does not fit in its queue, and says how much once the reader has caught up."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = queue.SimpleQueue[str | threading.Event]()
        self._dropped = self._reported = 0  # each has one writer
        self._flushed = threading.Event()
        self._flushed.set()
        start_thread("log", self._run)

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= MAX_LINES:
            self._dropped += 1
            return
        try:
            self._lines.put(self.format(record))
        except Exception:
            self._lines.put(f"cannot format the log line {record.msg!r}")

    def flush(self) -> None:
        if self._flushed.is_set():  # else the last one gave up, and so would this
            self._flushed = threading.Event()
            self._lines.put(self._flushed)
            self._flushed.wait(_FLUSH_S)

    def _run(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, str):
                _write(line)
            dropped = self._dropped - self._reported
            if dropped and self._lines.empty():
                self._reported += dropped
                notice = f"dropped {dropped} log lines, since their reader did not keep up"
                record = logging.LogRecord(__name__, logging.WARNING, "", 0, notice, None, None)
                _write(self.format(record))
            if isinstance(line, threading.Event):
                line.set()


def _write(line: str) -> None:
    data = f"{line}\n".encode(errors="backslashreplace")
    while data:
        try:
            data = data[os.write(_STDERR, data) :]
        except BlockingIOError:  # another process that shares the pipe has made it non-blocking
            select.select([], [_STDERR], [])
        except OSError:  # the reader has gone, or its disk is full
            return
