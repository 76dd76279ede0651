"""A client's attachment to one epoch of the server: the I/O that drives a `Connection`.

Its own thread reads the replies and keeps the time. Other threads feed the connection under its
lock and send for themselves, which saves a hand-over. Once the connection is down the session's
kernel lock goes, and the server drops all that the session held, just as if the client had died.
"""

import contextlib
import functools
import logging
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING

from kvshm.shm_layout.errors import Error, bare
from kvshm.shm_layout.key import SERVER, Key
from kvshm.transport import lane
from kvshm.transport.client.channel import A, Channel, expect, greet, silence
from kvshm.transport.client.connection import SILENCE_S, Connection, State, Transfer
from kvshm.transport.copy.plan import Direction, Wait
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.leasing import granted_blocks
from kvshm.transport.protocol.messages import Body, Done, Lookup, Reply

if TYPE_CHECKING:
    from kvshm.transport.routes.route import Route, RouteEnd

log = logging.getLogger(__name__)

TICK_S = 0.1
INHERITED = "this client belongs to the process that forked this one; connect again"


class Session:
    def __init__(self, address: Address, timeout_s: float) -> None:
        self._listener, self.epoch, self.welcome = greet(address)
        self.connection = Connection(address, self.epoch, self.welcome, timeout_s)
        self.route: Route | None = None
        self.route_end: RouteEnd | None = None
        self.over = threading.Event()  # it has ended, though it may still drain
        self._left = threading.Event()
        self._lanes: dict[Direction, lane.Lane] = {}
        self._spare_channels: list[Channel] = []
        self._pid = os.getpid()
        self._lock = threading.RLock()
        with self._lock, contextlib.ExitStack() as stack:
            self._key = stack.enter_context(contextlib.closing(Key.open(self.epoch)))
            self.id = self._key.hold()
            self._channel = stack.enter_context(contextlib.closing(self.open_channel()))
            self._wake = os.eventfd(0, os.EFD_CLOEXEC)
            stack.callback(os.close, self._wake)
            self.on_close = stack.enter_context(contextlib.ExitStack())
            lane.start_thread("session", self._run)
            self._resources = stack.pop_all()

    @property
    def ended(self) -> Error | None:
        return self.connection.ended

    def take_route(self, route: "Route", end: "RouteEnd | None") -> None:
        if end:
            self._lanes = {direction: lane.Lane(direction) for direction in Direction}
        self.route, self.route_end, self.connection.copier = route, end, route.copier

    def ask(self, body: Body, expected: type[A], timeout_s: float | None = None) -> Future[A]:
        future, timeout_s = Future[A](), timeout_s or self.connection.timeout_s
        self._request(self.connection.ask, body, expected, timeout_s, future)
        return future

    def call(self, body: Body, expected: type[A], timeout_s: float | None = None) -> A:
        return self.ask(body, expected, timeout_s).result()

    def look_up(self, lookup: Lookup) -> int:
        """On a socket that the calling thread reads itself, which saves a hand-over."""
        try:
            channel = self._spare_channels.pop()
        except IndexError:
            channel = self.open_channel()
        try:
            request_id, self.connection.used = channel.send(lookup), True
            for _ in range(round((SILENCE_S + self.welcome.l2_deadline_s) / TICK_S)):
                if (reply := channel.receive(TICK_S)) and reply.id == request_id:
                    return self.unpack(reply, Done).chunks
                self.check()
            raise silence(self.connection.address, SILENCE_S)
        finally:
            channel.close() if self.ended else self._spare_channels.append(channel)

    def submit(self, transfer: Transfer) -> None:
        self._request(self.connection.submit, transfer)

    def release(self, lease: int) -> None:
        self._request(self.connection.release, lease)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Keep the session's leases and mappings valid, even if it ends meanwhile."""
        view = threading.Event()  # any object will do: it counts for as long as it lives
        self._request(self.connection.views.add, view)
        try:
            yield
        finally:
            if os.getpid() == self._pid:
                with self._lock:
                    self.connection.views.discard(view)
                    self._rouse_if(self.ended)

    def end(self, reason: BaseException, patience_s: float = 0) -> None:
        with self._lock:
            self.connection.end(bare(reason), patience_s)
            self._rouse_if(True)

    def leave(self, reason: Error) -> None:
        """End it, and wait a while: the caller may be about to free memory that the server maps."""
        self.end(reason, SILENCE_S if self.connection.state is State.UP else 0)
        self._left.wait(2 * SILENCE_S)

    def check(self) -> None:
        if self.ended:
            raise bare(self.ended)

    def look_for_server(self) -> None:
        """Sooner than the next tick would."""
        with self._lock:
            if not self.ended and not self._key.is_alive(SERVER):
                self.connection.on_death()
                self._rouse_if(True)

    def open_channel(self) -> Channel:
        """A socket of the caller's own, in this session's name."""
        return Channel(self._listener, self.epoch, self._key.secret, self.id)

    def unpack(self, reply: Reply, expected: type[A]) -> A:
        if reply.epoch != self.epoch:
            raise self.connection.gone()
        return expect(reply.body, expected)

    def _request(self, event: Callable[..., None], *arguments: object) -> None:
        """For the user's threads, which Ctrl-C can stop anywhere, so they do no more than send."""
        if os.getpid() != self._pid:
            raise Error(INHERITED)
        with self._lock:
            self.check()
            try:
                event(*arguments)
                self._rouse_if(self._send() and self._channel.has_reply())
            except Exception as error:
                self.end(error)  # the request may be out, so its future tells when it is over
            except BaseException:
                self.end(Error("a call was interrupted"))
                raise

    def _rouse_if(self, reason: object) -> None:
        if reason and self.connection.state is not State.DOWN:
            os.eventfd_write(self._wake, 1)

    def _run(self) -> None:
        poller, next_tick = select.poll(), time.monotonic() + TICK_S
        poller.register(self._channel, select.POLLIN)
        poller.register(self._wake, select.POLLIN)
        while self.connection.state is not State.DOWN:
            if (self._wake, select.POLLIN) in poller.poll(
                max(0, next_tick - time.monotonic()) * 1e3
            ):
                os.eventfd_read(self._wake)
            if is_tick := (now := time.monotonic()) >= next_tick:
                next_tick = now + TICK_S
            self._turn(TICK_S * is_tick)  # time for which this process was stopped does not count
        self._close()

    def _turn(self, elapsed_s: float) -> None:
        connection = self.connection
        with self._lock:
            self._pump()
            if elapsed_s:
                if not self._key.is_alive(SERVER):
                    connection.on_death()
                connection.on_tick(elapsed_s)
                self._pump()
            if connection.ended:
                self.over.set()
                connection.drain()
                if connection.state is State.DRAINING and not connection.awaits_farewell:
                    self._left.set()
                self._rouse_if(self._pump())

    def _pump(self) -> bool:
        """Send, copy and read until nothing is left. Returns whether there was a reply."""
        connection, heard = self.connection, False
        try:
            while True:
                while connection.to_copy:
                    self._copy(connection.to_copy.popleft())
                self._send()
                if not (replies := self._channel.receive_together()):
                    break
                heard = True
                for reply in replies:
                    connection.on_reply(reply)
        except Exception as error:
            connection.end(connection.ended or bare(error))
        return heard

    def _send(self) -> bool:
        if requests := self.connection.to_send:
            self.connection.to_send = []
            self._channel.send_together(requests)
        return bool(requests)

    def _copy(self, transfer: Transfer) -> None:
        assert self.route_end
        job = functools.partial(_begin, self.route_end, transfer)
        is_alone = len(self.connection.in_flight[transfer.direction]) == 1
        if is_alone and transfer.size_bytes <= self.route_end.instant_bytes:
            self.connection.on_copied(transfer, lane.end(lane.begin(job)))
        else:
            self._lanes[transfer.direction].submit(job, functools.partial(self._copied, transfer))

    def _copied(self, transfer: Transfer, error: Error | None) -> None:
        with self._lock:
            self.connection.on_copied(transfer, error)
            if not self.connection.may_gather(transfer.direction):
                self._pump()
                self._rouse_if(self.ended)

    def _close(self) -> None:
        self._lanes, self.route_end = {}, None
        with contextlib.suppress(IndexError):
            while True:
                self._spare_channels.pop().close()
        try:
            self._resources.close()
        except Exception as error:
            log.warning("kvshm: closing the route failed: %s", str(error))
        self._left.set()


def _begin(end: "RouteEnd", transfer: Transfer) -> Wait:
    grant = transfer.grant
    block_ids = granted_blocks(transfer.request, grant, transfer.block_ids)
    return end.begin(transfer.direction, grant.lease, grant.extents, block_ids)


def ask_once(address: Address, body: Body, expected: type[A], timeout_s: float = 3.0) -> A:
    """For the requests that need the secret but no registration."""
    listener, epoch, _ = greet(address)
    with (
        contextlib.closing(Key.open(epoch)) as key,
        contextlib.closing(Channel(listener, epoch, key.secret)) as channel,
    ):
        channel.send(body)
        if reply := channel.receive(timeout_s):
            return expect(reply.body, expected)
    raise silence(address, timeout_s)
