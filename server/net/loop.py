"""The one thread that serves the control socket. Other threads reach it through `post`."""

import collections
import contextlib
import functools
import gc
import hmac
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import zmq

from kvshm.server.deputy import Deputy
from kvshm.server.net.control_socket import ControlSocket
from kvshm.server.tasks import Respond, refusal
from kvshm.shm_layout import segment
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.key import KeySegment
from kvshm.transport.client.channel import has_frame
from kvshm.transport.protocol import wire
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.messages import Answer, Body, Hello, Refusal, Reply, Request

log = logging.getLogger(__name__)

TICK_S = 0.1
_HELLO_BYTES = 16
_SNDMORE = int(zmq.SNDMORE)  # enums are slow
_YOUNG_COLLECTIONS = 4  # between two of the middle generation
# Of frames that wait for the loop. Any more wait in the socket, where clients take turns.
_BACKLOG, _SHORT_BACKLOG = 16_384, 16
_BACKLOG_BYTES = 64 << 20

Handler = Callable[[int, Body, Respond], None]
Glance = Callable[[int, Body], Answer | None]  # changes nothing, so any thread may call it


class _Frame(NamedTuple):
    peer: bytes
    data: bytes
    answered: set[int]  # by the deputy


class _Replies:
    """Those to one frame. They gather until its last request is served, and then go at once."""

    def __init__(
        self, frame: _Frame, epoch: int, send: Callable[[bytes, list[Reply]], None]
    ) -> None:
        self.is_gathering = True
        self._peer, self._answered, self._epoch, self._send = (
            frame.peer,
            frame.answered,
            epoch,
            send,
        )
        self._gathered: list[Reply] = []

    def add(self, request_id: int, answer: Answer) -> None:
        if request_id not in self._answered and (request_id or isinstance(answer, Refusal)):
            self._gathered.append(Reply(request_id, self._epoch, answer))
        if not self.is_gathering:
            self.flush()

    def flush(self) -> None:
        if replies := self._gathered:
            self._gathered = []
            self._send(self._peer, replies)


class Loop:
    def __init__(self, address: Address, gid: int | None = None) -> None:
        self.control = ControlSocket(address, gid)
        self.address, self._socket = self.control.address, self.control.socket
        self._socket_lock = threading.RLock()  # shared with the deputy
        self._frames: collections.deque[_Frame] = collections.deque()
        self._posted: collections.deque[Callable[[], None]] = collections.deque()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._wake_lock = threading.Lock()

    def post(self, work: Callable[[], None]) -> None:
        with self._wake_lock:  # once closed, the descriptor's number may be another file's
            if not self._socket.closed:
                self._posted.append(work)
                os.eventfd_write(self._wake, 1)

    def run(
        self, key: KeySegment, handle: Handler, glance: Glance, tick: Callable[[], bool]
    ) -> None:
        """Serve until `tick` returns False."""
        self.control.depend_on(segment.DIRECTORY.glob(segment.name_of(key.epoch, "*")))
        deputy = Deputy(self._socket_lock, lambda: self._stand_in(key, glance))
        poller = zmq.Poller()
        for source in self._socket, self._wake, self.control.events_fd:
            poller.register(source, zmq.POLLIN)
        self._keep_reserve()
        next_tick = 0.0
        while True:
            for source, _ in poller.poll(0 if self._frames else round(TICK_S * 1000)):
                if source == self._wake:
                    os.eventfd_read(self._wake)
                elif source is not self._socket:
                    self._keep_reserve()
                elif not self._frames:
                    self._frames.append(self._receive())
            with deputy:  # what comes meanwhile, or is posted, waits for the next turn
                for _ in range(len(self._frames)):
                    self._serve(key, handle, glance, self._frames.popleft())
                for _ in range(len(self._posted)):
                    _run_posted(self._posted.popleft())
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + TICK_S / 2
                _collect_young()
                if not tick():
                    return

    def close(self) -> None:
        with self._wake_lock:
            self.control.close()
            os.close(self._wake)

    def _keep_reserve(self) -> None:
        if self.control.keep_reserve():
            self.post(self._keep_reserve)

    def _receive(self) -> _Frame:
        peer, part = self._socket.recv(), self._socket.recv(copy=False)
        data = part.bytes
        while part.more:
            part = self._socket.recv(copy=False)
        return _Frame(peer, data, set())

    def _send(self, peer: bytes, replies: list[Reply]) -> None:
        data = wire.encode_replies(replies)
        # A ROUTER never blocks: it drops what a departed or flooded peer cannot take.
        with self._socket_lock:
            self._socket.send(peer, _SNDMORE)
            self._socket.send(data)

    def _serve(self, key: KeySegment, handle: Handler, glance: Glance, frame: _Frame) -> None:
        replies = _Replies(frame, key.epoch, self._send)
        try:
            requests = wire.decode_requests(frame.data)
        except Exception as error:
            requests = []
            replies.add(0, refusal(error))
        for request in requests:
            replies.is_gathering = request is not requests[-1]
            try:
                if isinstance(body := _admit(request, key), Hello):
                    self.control.check()
                handle(request.session, body, functools.partial(replies.add, request.id))
            except Exception as error:
                replies.add(request.id, refusal(error))
            if replies.is_gathering:  # a lookup should not wait for the rest of the frame
                with self._socket_lock:
                    self._look_ahead(key, glance, _SHORT_BACKLOG)
        replies.flush()

    def _stand_in(self, key: KeySegment, glance: Glance) -> None:
        _collect_young()
        self._look_ahead(key, glance, _BACKLOG)

    def _look_ahead(self, key: KeySegment, glance: Glance, most_frames: int) -> None:
        """The loop serves each request later all the same, so that it is counted, and in order."""
        if not self._may_take(most_frames):
            return
        room_bytes = _BACKLOG_BYTES - sum(len(frame.data) for frame in self._frames.copy())
        while room_bytes > 0 and self._may_take(most_frames):
            frame = self._receive()
            with contextlib.suppress(Exception):  # the loop will refuse it
                for request in wire.decode_requests(frame.data):
                    if request.id and (answer := glance(request.session, _admit(request, key))):
                        self._send(frame.peer, [Reply(request.id, key.epoch, answer)])
                        frame.answered.add(request.id)
            self._frames.append(frame)
            room_bytes -= len(frame.data)

    def _may_take(self, most_frames: int) -> bool:
        return len(self._frames) < most_frames and has_frame(self._socket)


def _collect_young() -> None:
    """Python waits for more objects made than freed. In a full pool that lets millions pile up."""
    gc.collect(int(gc.get_count()[1] >= _YOUNG_COLLECTIONS))


def _run_posted(work: Callable[[], None]) -> None:
    try:
        work()
    except Exception:  # one client's trouble is not everyone's
        log.exception("work on the loop failed unexpectedly")


def _admit(request: Request, key: KeySegment) -> Body:
    if request.epoch == key.epoch and hmac.compare_digest(request.secret, key.secret):
        return wire.decode_body(request)
    if len(request.body) <= _HELLO_BYTES and isinstance(hello := wire.decode_body(request), Hello):
        return hello
    if request.epoch != key.epoch:
        raise Error("this request is for an earlier run of the server; connect again")
    raise Error("this request lacks the server's secret; run as a user who can read its segments")
