"""The loop: the one thread that owns the control socket and, through the service, the index.

Each turn of the loop serves at most one frame from the socket, and then runs the work that has been
handed to `post`. Other threads reach the service only in that way. So does long work, which posts
its own next step and thereby lets a frame in between. Frames that are not served yet wait in ZMQ,
which takes them from the clients in turn.

Nothing answers in the loop's place. If it is busy or stuck, clients hear silence, and they treat
their lookups as misses.
"""

import collections
import functools
import gc
import hmac
import logging
import os
import threading
import time
from collections.abc import Callable

import zmq

from kvshm.server.net.control_socket import ControlSocket
from kvshm.server.tasks import Respond, refusal
from kvshm.shm_layout import segment
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.key import KeySegment
from kvshm.transport.protocol import wire
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.messages import Answer, Body, Hello, Refusal, Reply, Request

log = logging.getLogger(__name__)

TICK_S = 0.1
_HELLO_BYTES = 16
_YOUNG_COLLECTIONS = 4  # between two of the middle generation

Handle = Callable[[int, Body, Respond], None]  # takes a session's number and its request


class Loop:
    """Binds the control socket when it is made, and serves it from `run`."""

    def __init__(self, address: Address, gid: int | None = None) -> None:
        self.on_other_protocol: Callable[[str], None] = lambda reason: None
        self.control = ControlSocket(address, gid)
        self.address = self.control.address
        self._posted: collections.deque[Callable[[], None]] = collections.deque()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._wake_lock = threading.Lock()

    def post(self, work: Callable[[], None]) -> None:
        """Have the loop's thread run `work` soon. Any thread may call this."""
        with self._wake_lock:  # once closed, the descriptor's number may be another file's
            if not self.control.socket.closed:
                self._posted.append(work)
                os.eventfd_write(self._wake, 1)

    def run(self, key: KeySegment, handle: Handle, tick: Callable[[], bool]) -> None:
        """Serve requests, and call `tick` every `TICK_S` or so, until it returns False."""
        self.control.depend_on(segment.DIRECTORY.glob(segment.name_of(key.epoch, "*")))
        poller = zmq.Poller()
        poller.register(self.control.socket, zmq.POLLIN)
        poller.register(self._wake, zmq.POLLIN)
        next_tick = 0.0
        while True:
            for source, _ in poller.poll(round(TICK_S * 1000)):
                if source is self.control.socket:
                    self._serve_frame(key, handle)
                else:
                    os.eventfd_read(self._wake)
            self._run_posted()
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + TICK_S / 2
                _collect_young()
                self.control.keep_descriptors_free()
                if not tick():
                    return

    def close(self) -> None:
        with self._wake_lock:
            self.control.close()
            os.close(self._wake)

    def _serve_frame(self, key: KeySegment, handle: Handle) -> None:
        peer, frame = self.control.receive()
        replies = _Replies(key.epoch, functools.partial(self.control.send, peer))
        try:
            requests = wire.decode_requests(frame)
        except Exception as error:
            if isinstance(error, wire.OtherProtocol):
                self.on_other_protocol(str(error))
            requests = []
            replies.add(0, refusal(error))
        for request in requests:
            replies.is_gathering = request is not requests[-1]
            try:
                body = _authorized_body(request, key)
                if isinstance(body, Hello):
                    self.control.check()
                handle(request.session, body, functools.partial(replies.add, request.id))
            except Exception as error:
                replies.add(request.id, refusal(error))
        replies.flush()

    def _run_posted(self) -> None:
        for _ in range(len(self._posted)):  # what is posted meanwhile waits for the next turn
            try:
                self._posted.popleft()()
            except Exception:  # one client's trouble is not everyone's
                log.exception("work on the loop failed unexpectedly")


class _Replies:
    """The replies to one frame's requests.

    Those that are ready by the time that its last request is served go back in one frame. Each
    later one is sent when it is ready.
    """

    def __init__(self, epoch: int, send: Callable[[bytes], None]) -> None:
        self.is_gathering = True
        self._epoch, self._send = epoch, send
        self._gathered: list[Reply] = []

    def add(self, request_id: int, answer: Answer) -> None:
        if request_id or isinstance(answer, Refusal):  # the id 0 asks only to hear of a refusal
            self._gathered.append(Reply(request_id, self._epoch, answer))
        if not self.is_gathering:
            self.flush()

    def flush(self) -> None:
        replies, self._gathered = self._gathered, []
        if replies:
            self._send(wire.encode_replies(replies))


def _authorized_body(request: Request, key: KeySegment) -> Body:
    """Decode a request's body if it has the epoch and the secret. Only `Hello` needs neither."""
    if request.epoch == key.epoch and hmac.compare_digest(request.secret, key.secret):
        return wire.decode_body(request)
    if len(request.body) <= _HELLO_BYTES:
        body = wire.decode_body(request)
        if isinstance(body, Hello):
            return body
    if request.epoch != key.epoch:
        raise Error("this request is for an earlier run of the server; connect again")
    raise Error("this request lacks the server's secret; run as a user who can read its segments")


def _collect_young() -> None:
    """Run Python's collector on the young objects, so that it never has many to look at.

    By itself it runs only when more objects were made than freed. In a full pool each new entry
    replaces an old one, so millions would pile up for one long pause.
    """
    is_middle_due = gc.get_count()[1] >= _YOUNG_COLLECTIONS
    gc.collect(1 if is_middle_due else 0)
