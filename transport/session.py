"""A client's attachment to one epoch of the server.

There is one way to recover from anything uncertain: end the session. Once its last user has left,
its lock goes, and the server then drops all that the session held, just as if the client had died.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from kvshm.shm_layout import key
from kvshm.shm_layout.errors import Error
from kvshm.transport import messages
from kvshm.transport.address import Address
from kvshm.transport.channel import Channel
from kvshm.transport.messages import Answer, Body, Refusal, Reply, Welcome

A = TypeVar("A", bound=Answer)

TICK_S = 0.05
HELLO_TIMEOUT_S = 2.0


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
        self._idle_channels: list[Channel] = []
        self._users = 1  # the session itself, until it ends
        self._lock = threading.Lock()

    def __enter__(self) -> "Session":
        """Keep the session's leases and mappings valid, even if it ends meanwhile."""
        with self._lock:
            self.check()
            self._users += 1
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users:
                return
        while self._idle_channels:
            self._idle_channels.pop().close()
        self._key.close()
        self.on_close.close()

    def end(self, reason: Error) -> None:
        with self._lock:
            if self.ended:
                return
            self.ended = type(reason)(*reason.args)  # without the frames, which hold mappings
        self.__exit__()

    @property
    def in_use(self) -> bool:
        return self._users > (0 if self.ended else 1)

    def check(self) -> None:
        if self.ended:
            raise type(self.ended)(*self.ended.args)

    def server_is_alive(self) -> bool:
        return self._key.is_alive(key.SERVER)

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
            listen(0)
            if reply and isinstance(reply.body, Refusal):
                raise Error(reply.body.reason)  # not `Refused`: the two sides are out of step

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
            except Refused:
                raise
            except BaseException as error:
                self.end(error if isinstance(error, Error) else Error("a request was interrupted"))
                raise
            finally:
                self._idle_channels.append(channel)

    def unpack(self, reply: Reply, expected: type[A]) -> A:
        if reply.epoch != self.epoch:
            raise self._gone()
        return _expect(reply, expected)

    def await_release(self) -> bool:
        """Wait, without limit, until the server lets go of this client's memory (True) or dies."""
        with contextlib.closing(self.open_channel()) as channel:
            while self.server_is_alive():
                with contextlib.suppress(Error):  # a full queue, or a stranger on the port
                    channel.send(messages.Unregister())
                with contextlib.suppress(Error):
                    for _ in range(round(1 / TICK_S)):
                        if (reply := channel.receive(TICK_S)) and reply.epoch == self.epoch:
                            return True
                time.sleep(TICK_S)
        return False

    def silence(self, waited_s: float) -> Outage:
        return Outage(
            f"the server at {self.url} gave no answer for {waited_s:g} s; "
            "resume it if it is stopped, or restart it"
        )

    def _gone(self) -> Absent:
        return Absent(f"the server at {self.url} has exited; {_start_advice(self._address)}")

    def _greet(self) -> tuple[int, Welcome]:
        with contextlib.closing(Channel(self._address)) as channel:
            channel.send(messages.Hello())
            reply = channel.receive(HELLO_TIMEOUT_S)
        if reply is None:
            raise Outage(
                f"what listens at {self.url} does not answer as a kvshm server; if it is an "
                "LMCache server or another program, stop it and run `kvshm server` there, and "
                "if it is a stopped kvshm server, resume it"
            )
        return reply.epoch, _expect(reply, Welcome)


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
        with contextlib.suppress(OSError), socket.create_connection(candidate, HELLO_TIMEOUT_S):
            return candidate
    raise Absent(f"no server at {address.url}; {_start_advice(address)}")


def _start_advice(address: Address) -> str:
    return f"start one with `kvshm server --port {address.port} --l1-size-gb 4`"
