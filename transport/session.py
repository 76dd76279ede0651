"""A client's attachment to one epoch of the server.

There is one way to recover from anything uncertain: end the session. Once its last user has left,
its lock goes, and the server then drops all that the session held, just as if the client had died.
"""

import contextlib
import errno
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from kvshm.shm_layout import key
from kvshm.shm_layout.errors import Error
from kvshm.transport import messages
from kvshm.transport.address import Address
from kvshm.transport.channel import Channel, no_socket
from kvshm.transport.messages import Answer, Body, Refusal, Reply, Welcome

log = logging.getLogger(__name__)

A = TypeVar("A", bound=Answer)

TICK_S = 0.05
HELLO_TIMEOUT_S = 2.0
INHERITED = "this client belongs to the process that forked this one; connect again"
_HELLOS = 10
_REPEAT_TICKS = 10


class Outage(Error):
    """The server is not answering."""


class Absent(Outage):
    """No server runs at the address, which takes no time to find out again."""


class Refused(Error):
    """The server answered no. It is done with the request, and the session goes on."""


class Session:
    def __init__(self, address: Address, timeout_s: float) -> None:
        self.url = address.url
        self.timeout_s = timeout_s
        self.ended: Error | None = None
        self.on_close = contextlib.ExitStack()
        self._address = _find_listener(address)
        self.epoch, self.welcome = self._greet()
        self._key = key.Key.open(self.epoch)
        self.id = self._key.hold()
        self._pid = os.getpid()
        self._idle_channels: list[Channel] = []
        self._users = 1  # the session itself, until it ends
        self._lock = threading.Lock()

    def __enter__(self) -> "Session":
        """Keep the session's leases and mappings valid, even if it ends meanwhile."""
        if os.getpid() != self._pid:
            raise Error(INHERITED)
        with self._lock:
            self.check()
            self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        if os.getpid() != self._pid:  # forked inside a view: the sockets are the parent's
            return
        with self._lock:
            self._users -= 1
            if self._users:
                return
        while self._idle_channels:
            self._idle_channels.pop().close()
        self._key.close()
        try:
            self.on_close.close()
        except Exception as error:
            log.warning("kvshm: closing the route failed: %s", error)

    def end(self, reason: Error) -> None:
        with self._lock:
            if self.ended:
                return
            self.ended = type(reason)(*reason.args)  # without the frames, which hold mappings
        self.__exit__()

    def leave(self, reason: Error, timeout_s: float) -> None:
        """End the session, and wait a while for the server to let go of this client's memory."""
        with contextlib.suppress(Error), self:
            self.end(reason)  # first, so that nobody takes a lease that the farewell would drop
            if self._users == 1:
                self._insist(messages.Unregister(), timeout_s)

    @property
    def in_use(self) -> bool:
        return self._users > (0 if self.ended else 1)

    def check(self) -> None:
        if self.ended:
            raise type(self.ended)(*self.ended.args)

    def server_is_alive(self) -> bool:
        with self._lock:  # the last user closes the key
            return self._users > 0 and self._key.is_alive(key.SERVER)

    def check_server(self) -> None:
        if not self.server_is_alive():
            self.end(self._gone())
        self.check()

    def open_channel(self) -> Channel:
        return Channel(self._address, self.epoch, self._key.secret, self.id)

    def call(
        self,
        body: Body,
        expected: type[A],
        timeout_s: float | None = None,
        meanwhile: Callable[[Callable[[], None]], None] | None = None,
    ) -> A:
        """One round trip. `meanwhile` runs after the send, and must report each idle tick."""
        timeout_s = timeout_s or self.timeout_s
        # Ticks, not the clock: time for which this process was stopped is not the server's fault.
        ticks_left = timeout_s / TICK_S
        reply: Reply | None = None

        def listen(wait_s: float) -> None:
            nonlocal reply, ticks_left
            while reply is None and (received := channel.receive(wait_s)):
                if received.id in (request_id, 0):
                    reply = received
            if reply is None:
                self.check_server()
                if (ticks_left := ticks_left - 1) <= 0:
                    raise self.silence(timeout_s)

        def idle() -> None:
            if reply:  # for a whole tick, so the server has done all that it is going to
                self.unpack(reply, expected)
                raise Error("the server ended a copy early; restart it")
            listen(0)

        with self:
            try:
                channel = self._idle_channels.pop()
            except IndexError:
                channel = self.open_channel()
            try:
                request_id = channel.send(body)
                if meanwhile:
                    meanwhile(idle)
                while reply is None:
                    listen(TICK_S)
                return self.unpack(reply, expected)
            except Refused as refusal:
                if not meanwhile and not isinstance(body, messages.Release):
                    raise
                # A ring may be left with slots that nobody took, or a lease with no owner.
                self.end(Error(*refusal.args))
                raise Error(*refusal.args) from None
            except BaseException as error:
                self.end(error if isinstance(error, Error) else Error("a request was interrupted"))
                raise
            finally:
                self._idle_channels.append(channel)

    def unpack(self, reply: Reply, expected: type[A]) -> A:
        if reply.epoch != self.epoch:
            raise self._gone()
        return _expect(reply, expected)

    def await_release(self, lease: int) -> bool:
        """Wait, without limit, until the server will copy no more for a lease (True) or dies."""
        # Not Unregister, which would also drop the leases of this client's open views.
        return self._insist(messages.Release(lease), math.inf)

    def silence(self, waited_s: float) -> Outage:
        return Outage(
            f"the server at {self.url} gave no answer for {waited_s:g} s; "
            "resume it if it is stopped, or restart it"
        )

    def _insist(self, body: Body, timeout_s: float) -> bool:
        """Repeat a request until it is granted (True), the server dies or the time is up."""
        channel, ticks = None, 0
        with contextlib.ExitStack() as stack:
            while self.server_is_alive() and ticks * TICK_S < timeout_s:
                try:
                    channel = channel or stack.enter_context(
                        contextlib.closing(self.open_channel())
                    )
                    if ticks % _REPEAT_TICKS == 0:
                        channel.send(body)
                    if reply := channel.receive(TICK_S):
                        self.unpack(reply, messages.Done)
                        return True
                except Exception:  # not yet, a full queue, or a stranger on the port
                    time.sleep(TICK_S)
                ticks += 1
        return False

    def _gone(self) -> Absent:
        return Absent(f"the server at {self.url} has exited; {_start_advice(self._address)}")

    def _greet(self) -> tuple[int, Welcome]:
        with contextlib.closing(Channel(self._address)) as channel:
            # Asked again and again: a server that exits takes a greeting with it.
            for _ in range(_HELLOS):
                channel.send(messages.Hello())
                if reply := channel.receive(HELLO_TIMEOUT_S / _HELLOS):
                    return reply.epoch, _expect(reply, Welcome)
        raise _mute(_find_listener(self._address))


def ask_once(address: Address, body: Body, expected: type[A], timeout_s: float = 3.0) -> A:
    """For the requests that need the secret but no registration."""
    session = Session(address, timeout_s)
    try:
        return session.call(body, expected)
    finally:
        session.end(Error("the session is over"))


def _expect(reply: Reply, expected: type[A]) -> A:
    if isinstance(reply.body, expected):
        return reply.body
    if isinstance(reply.body, Refusal):
        raise Refused(reply.body.reason)
    raise Error(f"the server sent {type(reply.body).__name__} for {expected.__name__}; restart it")


def _find_listener(address: Address) -> Address:
    """ZMQ would wait in silence where a plain connection is refused at once."""
    for candidate in address.resolve():
        try:
            socket.create_connection(candidate, HELLO_TIMEOUT_S).close()
        except TimeoutError:  # a server that has been stopped for long has a full backlog
            raise _mute(candidate) from None
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise no_socket(error.strerror) from None
            continue
        return candidate
    raise Absent(f"no server at {address.url}; {_start_advice(address)}")


def _mute(address: Address) -> Outage:
    return Outage(
        f"what listens at {address.url} does not answer as a kvshm server; if it is an "
        "LMCache server or another program, stop it and run `kvshm server` there, and "
        "if it is a stopped kvshm server, resume it"
    )


def _start_advice(address: Address) -> str:
    return f"start one with `kvshm server --port {address.port} --l1-size-gb 4`"
