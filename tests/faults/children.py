"""Processes to stop and kill. They fork from one that has done the imports, so they start fast."""

import contextlib
import multiprocessing
import os
import re
import signal
import sys
import threading
import traceback
from pathlib import Path

from kvshm import _cli
from kvshm.shm_layout import key, segment
from kvshm.transport.client.channel import greet
from kvshm.transport.client.session import ask_once
from kvshm.transport.protocol import messages
from kvshm.transport.protocol.address import Address
from tests.cuda import stand_in
from tests.faults import traps
from tests.support.servers import free_port, wait_until

WAIT_S = 60

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        __name__,
        "tests.faults.engine",
        "kvshm.connector.library",
        "kvshm.server.process.main",
        "cuda.bindings.driver",
    ]
)


class Child:
    """Runs the functions that it is sent, one at a time."""

    def __init__(self, main=None, *arguments):
        self._pipe, theirs = _context.Pipe()
        arguments = (theirs, dict(os.environ), main or _obey, *arguments)
        self._process = _context.Process(target=_start, args=arguments, daemon=True)
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def begin(self, function, *arguments):
        self._pipe.send((function, arguments))

    def finished(self, within_s=0):
        return self._pipe.poll(within_s)

    def result(self, within_s=WAIT_S):
        assert self.finished(within_s), f"the child still runs after {within_s} s"
        failure, value = self._pipe.recv()
        assert not failure, failure
        return value

    def run(self, function, *arguments):
        self.begin(function, *arguments)
        return self.result()

    def is_alive(self):
        return self._process.is_alive()

    def is_stopped(self):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread just ended
            stats = [path.read_text() for path in Path(f"/proc/{self.pid}/task").glob("*/stat")]
            return bool(stats) and all(stat.rpartition(") ")[2][0] == "T" for stat in stats)

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)
        wait_until(self.is_stopped)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        if self.is_alive():
            self._process.kill()
        self._process.join(WAIT_S)

    def terminate(self):
        self._process.terminate()
        self._process.join(WAIT_S)
        return self._process.exitcode

    def close(self):
        self.kill()
        self._pipe.close()


class Server(Child):
    """`kvshm server` with 32 MiB, in which traps can be set."""

    size_flags = "--l1-size-gb", 1 / 32

    def __init__(self, log_path, kept_name=None):
        self._log_path, self.kept_name = log_path, kept_name
        self._epochs, self.port = [], free_port()
        self.start()

    def launch(self, *flags, prepare=None):
        """Return whether it came to listen. `prepare` is the first thing that it runs."""
        if self._epochs:
            super().close()
        self._log_path.write_text("")
        flags = ["--port", self.port, "--http-port", 0, *self.size_flags, *flags]
        flags += ["--keep-l1", self.kept_name] if self.kept_name else []
        super().__init__(_serve, self._log_path, [*map(str, flags)], prepare)
        wait_until(lambda: "listening on" in self.log or not self.is_alive(), WAIT_S)
        return self.is_alive()

    def start(self, *flags, prepare=None):
        """Also starts it again, on the same port."""
        assert self.launch(*flags, prepare=prepare), self.log
        self.address = Address("127.0.0.1", self.port)
        self.url = self.address.url
        _, self.epoch, _ = greet(self.address)
        self._epochs.append(self.epoch)

    @property
    def log(self):
        return self._log_path.read_text()

    def status(self):
        return ask_once(self.address, messages.Status(), messages.Report, WAIT_S).status

    def shm_names(self):
        """What this server's runs, and no other's, have in /dev/shm."""
        patterns = ["*" + segment.name_of(epoch, "*") for epoch in self._epochs]
        return sorted(path.name for pattern in patterns for path in segment.DIRECTORY.glob(pattern))

    def close(self):
        super().close()
        for epoch in self._epochs:
            key.unlink_epoch(epoch)


def mapped_segments(pid):
    """Rings and pools, with or without a name."""
    maps = Path(f"/proc/{pid}/maps").read_text()
    return sorted(set(re.findall(r"/dev/shm/(kvshm-(?!kept)\S+)", maps)))


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def threads(pid):
    return len(os.listdir(f"/proc/{pid}/task"))


def _start(pipe, environment, main, *arguments):
    os.environ.clear()
    os.environ.update(environment)
    stand_in.adopt(stand_in.handover())
    main(pipe, *arguments)


def _obey(pipe):
    while True:
        try:
            function, arguments = pipe.recv()
        except (EOFError, ConnectionError):
            os.kill(os.getpid(), signal.SIGTERM)  # the test has gone
            return
        try:
            pipe.send((None, function(*arguments)))
        except Exception:
            pipe.send((traceback.format_exc(), None))


def _serve(pipe, log_path, flags, prepare):
    with open(log_path, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    traps.watch_server()
    if prepare:
        prepare()
    threading.Thread(target=_obey, args=(pipe,), daemon=True).start()
    sys.argv = ["kvshm", "server", *flags]
    _cli.main()
