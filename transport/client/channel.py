"""The client's end of the control channel: finding the server, and sockets to it.

`greet` finds a server and learns which run of it this is. A `Contact` then proves that this process
may use that run, and opens `Channel`s, which carry the requests and the replies.
"""

import contextlib
import functools
import itertools
import os
import shlex
from typing import TypeVar

import zmq

from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.key import SERVER, KeySegment
from kvshm.transport.protocol import wire
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.messages import Answer, Body, Hello, Refusal, Reply, Welcome

A = TypeVar("A", bound=Answer)

HELLO_TIMEOUT_S = 2.0
_HELLOS = 10
_SPARE_DESCRIPTORS = 12  # for a session, and ZMQ's own threads
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)  # enums are slow


class Outage(Error):
    """The server is not answering."""


class Absent(Outage):
    """No server runs at the address, which takes no time to find out again."""


class Refused(Error):
    """The server answered no. It is done with the request, and the session goes on."""


class Channel:
    """A ZMQ socket to the server, for one thread at a time. Sending never blocks.

    A caller that matches replies itself uses `send` and `receive`. A session chooses its own
    request ids, and uses the two methods that put several messages in one frame.
    """

    def __init__(self, address: Address, epoch: int = 0, secret: bytes = b"", session: int = 0):
        self._credentials = epoch, secret, session
        self._ids = itertools.count(1)
        self._timeout_s = 0.0
        _check_descriptors()
        self._socket: zmq.Socket[bytes] = _context(os.getpid()).socket(zmq.DEALER)
        self._socket.linger = 0
        self._socket.ipv6 = address.is_ipv6
        self._socket.connect(address.url)

    def fileno(self) -> int:
        """This becomes readable only for replies that come after the socket's last use."""
        return self._socket.fileno()

    def send(self, body: Body) -> int:
        """Send one request, and return the id that its reply will have."""
        request_id = next(self._ids)
        self.send_together([(body, request_id)])
        return request_id

    def receive(self, timeout_s: float = 0) -> Reply | None:
        """Return the next reply to `send`, or None if none comes in time."""
        if not timeout_s:
            return next(iter(self.receive_together()), None)
        if timeout_s != self._timeout_s:
            self._socket.rcvtimeo, self._timeout_s = round(timeout_s * 1000), timeout_s
        try:
            return wire.decode_replies(self._socket.recv())[0]
        except zmq.Again:
            return None

    def send_together(self, requests: list[tuple[Body, int]]) -> None:
        """A frame costs far more than a request in it: it wakes two threads on each side."""
        try:
            for frame in wire.encode_requests(requests, *self._credentials):
                self._socket.send(frame, _NOBLOCK)
        except zmq.Again:
            raise Error("the server is not reading its requests; check that it runs") from None

    def receive_together(self) -> list[Reply]:
        """Return the replies of the next frame, if one has come. This never waits."""
        return wire.decode_replies(self._socket.recv(_NOBLOCK)) if has_frame(self._socket) else []

    def close(self) -> None:
        self._socket.close()


class Contact:
    """A session's standing with one run of the server.

    It reads the server's secret from the key segment, and takes a kernel lock there. The server
    counts the session as alive for as long as that lock is held, which is until `close`.
    """

    def __init__(self, address: Address) -> None:
        self._listener, self.epoch, self.welcome = greet(address)
        self._key, self._is_open = open_key(self._listener, self.epoch), True
        try:
            self.session = self._key.lock_session()
        except BaseException:
            self._key.close()
            raise

    def open_channel(self) -> Channel:
        return Channel(self._listener, self.epoch, self._key.secret, self.session)

    def is_server_alive(self) -> bool:
        """Any thread may ask. The answer means nothing once `close` has begun."""
        try:
            return self._key.is_alive(SERVER)
        except (OSError, ValueError):
            if self._is_open:
                raise
            return False

    def close(self) -> None:
        self._is_open = False
        self._key.close()


def has_frame(socket: "zmq.Socket[bytes]") -> bool:
    return bool(int(socket.get(_EVENTS)) & _POLLIN)


def greet(address: Address) -> tuple[Address, int, Welcome]:
    """Find the server, and return its numeric address, its epoch and its greeting."""
    listener = _find_listener(address)
    with contextlib.closing(Channel(listener)) as channel:
        # It is sent again and again, since a server that exits takes the request with it.
        for _ in range(_HELLOS):
            channel.send(Hello())
            if reply := channel.receive(HELLO_TIMEOUT_S / _HELLOS):
                return listener, reply.epoch, expect(reply.body, Welcome)
    raise _mute(_find_listener(listener))


def open_key(listener: Address, epoch: int) -> KeySegment:
    """Open the key segment of a server that has just been greeted."""
    try:
        return KeySegment.open(epoch)
    except Error:
        # A server that exits takes its segments with it. Greeting it again then raises.
        if greet(listener)[1] != epoch:
            raise Absent(f"the server at {listener.url} has just restarted; try again") from None
        raise


def expect(answer: Answer, expected: type[A]) -> A:
    """Return the answer if it is of the expected kind, and raise otherwise."""
    if isinstance(answer, expected):
        return answer
    if isinstance(answer, Refusal):
        raise Refused(answer.reason)
    raise Error(f"the server sent {type(answer).__name__} for {expected.__name__}; restart it")


def silence(address: Address, waited_s: float) -> Outage:
    return Outage(
        f"the server at {address.url} gave no answer for {waited_s:g} s; "
        "resume it if it is stopped, or restart it"
    )


def absence(what: str, address: Address) -> Absent:
    where = f"--host {shlex.quote(address.url)}" if address.path else f"--port {address.port}"
    return Absent(f"{what}; start one with `kvshm server {where} --l1-size-gb 4`")


def _find_listener(address: Address) -> Address:
    """Knock with a plain socket, which is refused at once where ZMQ would wait in silence."""
    _check_descriptors()
    for candidate in address.resolve():
        try:
            candidate.knock(HELLO_TIMEOUT_S)
        except TimeoutError:  # a server that has been stopped for long has a full backlog
            raise _mute(candidate) from None
        except OSError as error:
            if candidate.path and isinstance(error, PermissionError):
                raise Error(
                    f"this user may not open the server's socket {candidate.path}; run both as "
                    "one user, or start the server with --shm-group and a group of yours"
                ) from None
            continue
        return candidate
    raise absence(f"no server at {address.url}", address)


def _mute(address: Address) -> Outage:
    return Outage(
        f"what listens at {address.url} does not answer as a kvshm server; if it is an "
        "LMCache server or another program, stop it and run `kvshm server` there, and "
        "if it is a stopped kvshm server, resume it"
    )


def _check_descriptors() -> None:
    """Raise if descriptors are short. ZMQ would abort the process or fall silent instead."""
    with contextlib.ExitStack() as stack:
        try:
            for _ in range(_SPARE_DESCRIPTORS):
                stack.callback(os.close, os.eventfd(0))
        except OSError as error:
            raise Error(
                f"cannot open a socket ({error.strerror}); close some clients, or raise ulimit -n"
            ) from None


@functools.cache
def _context(pid: int) -> "zmq.Context[zmq.Socket[bytes]]":
    """Each process has its own, since a forked child cannot use its parent's."""
    context = zmq.Context()
    context.max_sockets = context.get(zmq.SOCKET_LIMIT)  # the default would cap the clients
    return context
