"""The one thread that serves the control socket. Other threads reach it through `post`."""

import collections
import functools
import hmac
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import zmq

from kvshm.server.listener import Listener
from kvshm.server.tasks import Respond, refusal
from kvshm.shm_layout import segment
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.key import Key
from kvshm.transport import wire
from kvshm.transport.address import Address
from kvshm.transport.messages import Answer, Body, Hello, Refusal, Reply, Request

log = logging.getLogger(__name__)

TICK_S = 0.1
_HELLO_BYTES = 16

T = TypeVar("T")
Post = Callable[[Callable[[], None]], None]
Handler = Callable[[int, Body, Respond], None]


def when_done(future: Future[T], post: Post, then: Callable[[Future[T]], None]) -> None:
    """Run `then` on the loop. Leaves no cycle behind, as the server makes no full collections."""

    def finish(done: Future[T]) -> None:
        try:
            then(done)
        finally:
            if error := done.exception():
                error.__traceback__ = error.__context__ = error.__cause__ = None

    future.add_done_callback(lambda done: post(functools.partial(finish, done)))


class Loop:
    def __init__(self, address: Address, gid: int | None = None) -> None:
        self.listener = Listener(address, gid)
        self.address, self._socket = self.listener.address, self.listener.socket
        self._posted: collections.deque[Callable[[], None]] = collections.deque()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._wake_lock = threading.Lock()

    def post(self, work: Callable[[], None]) -> None:
        with self._wake_lock:  # once closed, the descriptor's number may be another file's
            if not self._socket.closed:
                self._posted.append(work)
                os.eventfd_write(self._wake, 1)

    def run(self, key: Key, handle: Handler, tick: Callable[[], bool]) -> None:
        """Serve until `tick` returns False."""
        self.listener.depend_on(segment.DIRECTORY.glob(segment.name_of(key.epoch, "*")))
        poller = zmq.Poller()
        for source in self._socket, self._wake, self.listener.events_fd:
            poller.register(source, zmq.POLLIN)
        self._keep_reserve()
        next_tick = 0.0
        while True:
            for source, _ in poller.poll(round(TICK_S * 1000)):
                if source is self._socket:
                    self._serve(key, handle)
                elif source == self.listener.events_fd:
                    self._keep_reserve()
                else:
                    os.eventfd_read(self._wake)
                    for _ in range(len(self._posted)):  # what these post waits for the next turn
                        _run_posted(self._posted.popleft())
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + TICK_S / 2
                if not tick():
                    return

    def close(self) -> None:
        with self._wake_lock:
            self.listener.close()
            os.close(self._wake)

    def _keep_reserve(self) -> None:
        if self.listener.keep_reserve():
            self.post(self._keep_reserve)

    def _serve(self, key: Key, handle: Handler) -> None:
        peer, frame = self._socket.recv(), self._socket.recv(copy=False)
        data, request_id = frame.bytes, 0
        while frame.more:
            frame = self._socket.recv(copy=False)

        def respond(answer: Answer) -> None:
            if request_id or isinstance(answer, Refusal):
                reply = wire.encode_reply(Reply(request_id, key.epoch, answer))
                # A ROUTER never blocks: it drops what a departed or flooded peer cannot take.
                self._socket.send(peer, zmq.SNDMORE)
                self._socket.send(reply)

        try:
            request = wire.decode_request(data)
            request_id = request.id
            if isinstance(body := _admit(request, key), Hello):
                self.listener.check()
            handle(request.session, body, respond)
        except Exception as error:
            respond(refusal(error))


def _run_posted(work: Callable[[], None]) -> None:
    try:
        work()
    except Exception:  # one client's trouble is not everyone's
        log.exception("work on the loop failed unexpectedly")


def _admit(request: Request, key: Key) -> Body:
    if request.epoch == key.epoch and hmac.compare_digest(request.secret, key.secret):
        return wire.decode_body(request)
    if len(request.body) <= _HELLO_BYTES and isinstance(hello := wire.decode_body(request), Hello):
        return hello
    if request.epoch != key.epoch:
        raise Error("this request is for an earlier run of the server; connect again")
    raise Error("this request lacks the server's secret; run as a user who can read its segments")
