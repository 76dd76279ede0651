"""A client's attachment to one run of the server: the I/O around a `Connection`.

The connection decides, and the session acts. It sends what the connection wants sent, hands its
copies to a lane for each direction, and feeds it the replies, the ends of copies and the time.

Two kinds of thread come here. The session's own, which are its driver and its lanes, take turns at
the connection under one lock. A caller's thread never takes that lock, because Ctrl-C or a signal
handler can stop it anywhere: it appends its request to the inbox, and wakes the driver.

Once the connection is down, the session lets go of its kernel lock. The server then drops all that
the session held, just as if the client had died.
"""

import collections
import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from kvshm.shm_layout.errors import Error, bare
from kvshm.shm_layout.pool import Pool
from kvshm.transport.client.channel import A, Channel, expect, greet, open_key, silence
from kvshm.transport.client.connection import SILENCE_S, Borrow, Connection, ConnectionState
from kvshm.transport.client.future import LockFreeFuture, run_aside
from kvshm.transport.client.runtime import REAL, Runtime
from kvshm.transport.client.transfer import Transfer
from kvshm.transport.copy.paged import PagedMemory
from kvshm.transport.copy.plan import Direction, Wait
from kvshm.transport.cuda.driver import Device
from kvshm.transport.lane import Lane
from kvshm.transport.latch import Latch
from kvshm.transport.protocol import messages as m
from kvshm.transport.protocol.address import Address
from kvshm.transport.protocol.leasing import granted_blocks
from kvshm.transport.routes.route import ClientResources, Direct, Route, RouteEnd

log = logging.getLogger(__name__)

INHERITED = "this client belongs to the process that forked this one; connect again"


class Session:
    """It starts out unregistered, and can only `ask`. `take_route` makes it ready for transfers.

    `timeout_s` is the longest that it waits for one answer or for one transfer.
    """

    def __init__(self, address: Address, timeout_s: float, runtime: Runtime = REAL) -> None:
        self.route: Route | None = None
        self.route_end: RouteEnd | None = None  # None where only the server copies
        self.over = Latch()  # it has ended, though it may still drain
        self._left = Latch()  # `leave` has nothing more to wait for
        self._timeout_s, self._runtime = timeout_s, runtime
        self._inbox: collections.deque[Callable[[], object]] = collections.deque()
        self._lanes: dict[Direction, Lane] = {}
        self._pool: Pool | None = None  # its mapping of L1, once a view has needed one
        self._pid = os.getpid()
        self._lock = threading.Lock()
        with self._lock, contextlib.ExitStack() as stack:
            self._contact = stack.enter_context(contextlib.closing(runtime.contact(address)))
            self.epoch, self.id = self._contact.epoch, self._contact.session
            self.welcome = self._contact.welcome
            self._connection = Connection(
                address, self.epoch, self.welcome, timeout_s, runtime.slack_s
            )
            self._channel = stack.enter_context(contextlib.closing(self.open_channel()))
            self._route_resources = stack.enter_context(contextlib.ExitStack())
            self._driver = runtime.session_driver(self._channel)
            self._driver.start(self)
            self._resources = stack.pop_all()

    # Setting it up, on the link's thread

    def take_route(
        self,
        route: Route,
        register: m.Register,
        memory: PagedMemory,
        device: Device | None,
        timeout_s: float | None = None,
    ) -> None:
        """Register on a route and run its test copy. `timeout_s` is for each answer meanwhile."""
        resources = ClientResources(
            self.epoch,
            self.id,
            ask=lambda body: self.ask(body, m.Done, timeout_s),
            call=lambda body: self.call(body, m.Done, timeout_s),
            check=self.check,
            end=self.end,
            over=self.over,
            on_close=self._route_resources,
        )
        borrow = Borrow()  # or a session that ended meanwhile would close the half-open route
        with self._lock:
            self.check()
            self._connection.begin_borrow(borrow)
        try:
            end = route.open_client(resources, register, memory, device)
            lanes = {d: self._runtime.open_lane(d) for d in Direction} if end else {}
            with self._lock:
                self.route, self.route_end, self._lanes = route, end, lanes
                self._connection.use_route(route.copying_side)
        finally:
            self._post(self._connection.end_borrow, borrow)

    def start_heartbeats(self, interval_s: float) -> None:
        """Call once it has registered, since the server refuses the heartbeats of a stranger."""
        self._post(self._connection.start_heartbeats, interval_s)

    # For any thread. None of these takes the lock.

    @property
    def ended(self) -> Error | None:
        """Why it has ended, if it has."""
        return self._connection.ended

    @property
    def is_up(self) -> bool:
        """Whether it goes on and the server is answering."""
        return self._connection.state is ConnectionState.UP

    def check(self) -> None:
        if self.ended:
            raise bare(self.ended)

    def find_end(self) -> Error | None:
        """Like `ended`, but it also finds a server that has died since the last tick."""
        if not self.ended and not self._contact.is_server_alive():
            self._post(self._look_for_death)
            return self.ended or self._connection.server_gone()
        return self.ended

    def submit(self, transfer: Transfer) -> None:
        """Queue a transfer. Whatever happens, the transfer resolves, and this does not raise."""
        self._inbox.append(functools.partial(self._connection.submit, transfer))
        # Behind a backlog it could not start yet, and the end of each copy empties the inbox.
        if not self._connection.has_backlog(transfer.direction):
            self._driver.wake()
        self._refuse_if_ended(transfer)

    def ask(
        self,
        body: m.Body,
        expected: type[A],
        timeout_s: float | None = None,
        borrow: Borrow | None = None,
    ) -> LockFreeFuture[A]:
        """Send a request. If it gets no answer in time, the session ends.

        If the answer is a lease on a prefix, that lease ends with `borrow`.
        """
        if os.getpid() != self._pid:
            raise Error(INHERITED)
        future = LockFreeFuture[A]()
        timeout_s = timeout_s or self._timeout_s
        self._post(self._connection.ask, body, expected, timeout_s, future, borrow)
        self._refuse_if_ended(future)
        return future

    def call(
        self,
        body: m.Body,
        expected: type[A],
        timeout_s: float | None = None,
        borrow: Borrow | None = None,
    ) -> A:
        """Ask, and wait for the answer."""
        future = self.ask(body, expected, timeout_s, borrow)
        self._runtime.wait(future.finished, None)
        return future.unwrap()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Borrow]:
        """Keep the session's leases and mappings valid inside the block, even if it ends."""
        borrow = Borrow()
        try:
            self._post(self._connection.begin_borrow, borrow)
            yield borrow
        finally:
            if os.getpid() == self._pid:
                self._post(self._connection.end_borrow, borrow)

    def map_l1(self) -> Pool:
        """Return a mapping of L1, which is the route's own if that has one."""
        end, pool = self.route_end, self._pool
        if isinstance(end, Direct):
            return end.pool
        if not pool:
            pool = self._pool = run_aside("map", functools.partial(Pool.open, self.epoch))
        return pool

    def end(self, reason: BaseException) -> None:
        """End it in the background. Its transfers fail with `reason`."""
        self._post(self._connection.end, bare(reason))

    def leave(self, reason: Error) -> None:
        """End it, and wait a while: the caller may be about to free memory that the server maps."""
        self._post(self._connection.leave, reason)
        self._runtime.wait(self._left, 2 * SILENCE_S)

    def open_channel(self) -> Channel:
        """Open a socket that speaks in this session's name, for a caller that reads it itself."""
        return self._contact.open_channel()

    def unpack(self, reply: m.Reply, expected: type[A]) -> A:
        """Return the answer in a reply that came on such a socket, or raise what went wrong."""
        if reply.epoch != self.epoch:
            raise self._connection.server_gone()
        return expect(reply.body, expected)

    def note_use(self) -> None:
        """Say that such a socket is in use, so that heartbeats find a stalled server quickly."""
        self._connection.note_use()

    def _post(self, event: Callable[..., object], *arguments: object) -> None:
        """If an interrupt prevents the wake-up, the next tick finds the event."""
        self._inbox.append(functools.partial(event, *arguments))
        self._driver.wake()

    def _refuse_if_ended(self, future: LockFreeFuture[Any]) -> None:
        """Call after posting. The driver empties the inbox once more when the session has ended,
        so either it sees the request or this sees the end.
        """
        if self.ended:
            future.refuse(self.ended)

    # For the driver

    def turn(self, elapsed_s: float | None) -> bool:
        """Do all that can be done now, with a tick if a time is given. Return whether to go on."""
        connection = self._connection
        with self._lock:
            self._pump()
            if elapsed_s is not None:
                self._tick(elapsed_s)
                self._pump()
            if connection.ended:
                self._drain()
            if connection.state is not ConnectionState.DOWN:
                return True
        self._close()
        return False

    def fail(self, error: BaseException) -> None:
        """End it after a fault of kvshm's own, so that the link opens another."""
        with self._lock:
            self._end_after(error)
        self.over.set()

    # Under the lock

    def _pump(self) -> bool:
        """Take requests, copy, send and read until nothing is left. Return whether a reply came."""
        connection, heard = self._connection, False
        try:
            while True:
                self._empty_inbox()
                while connection.to_copy:
                    self._start_copy(connection.to_copy.popleft())
                if requests := connection.take_requests():
                    self._channel.send_together(requests)
                replies = self._channel.receive_together()
                if not replies:
                    break
                heard = True
                for reply in replies:
                    connection.on_reply(reply)
        except Exception as error:
            self._end_after(error)
        return heard

    def _empty_inbox(self) -> None:
        while self._inbox:
            self._inbox.popleft()()

    def _tick(self, elapsed_s: float) -> None:
        try:
            self._look_for_death()
            self._connection.on_tick(elapsed_s)
        except Exception as error:
            self._end_after(error)

    def _look_for_death(self) -> None:
        if not self._contact.is_server_alive():
            self._connection.on_death()

    def _end_after(self, error: BaseException) -> None:
        if not self.ended:  # `bare` logs the fault, and one that repeats is worth one entry
            self._connection.end(bare(error))

    def _drain(self) -> None:
        connection = self._connection
        self.over.set()
        self._empty_inbox()
        connection.drain()
        if connection.state is ConnectionState.DRAINING and not connection.awaits_farewell:
            self._left.set()  # what remains may take any time, such as a view that is still open
        if self._pump():
            self._driver.wake()

    def _start_copy(self, transfer: Transfer) -> None:
        assert self.route_end
        job = functools.partial(_begin_copy, self.route_end, transfer)
        self._lanes[transfer.direction].submit(job, functools.partial(self._copied, transfer))

    # Without the lock

    def _copied(self, transfer: Transfer, error: Error | None) -> None:
        """The lane sends the commit or the release itself, which spares the driver a wake-up."""
        with self._lock:
            self._empty_inbox()  # first, since a copy that failed may have ended the session
            self._connection.on_copied(transfer, error)
            if not self._connection.may_gather(transfer.direction):
                self._pump()
                if self.ended:
                    self._driver.wake()

    def _close(self) -> None:
        self._lanes = {}  # a lane's thread ends when the lane is dropped
        self.route_end = self._pool = None
        try:
            self._resources.close()
        except Exception as error:
            log.warning("kvshm: closing the route failed: %s", str(error))
        self._left.set()


def _begin_copy(end: RouteEnd, transfer: Transfer) -> Wait:
    grant = transfer.grant
    block_ids = granted_blocks(transfer.request, grant, transfer.block_ids)
    return end.begin(transfer.direction, grant.lease, grant.extents, block_ids)


def ask_once(address: Address, body: m.Body, expected: type[A], timeout_s: float = 3.0) -> A:
    """Send one request that needs the server's secret but no session, and return its answer."""
    listener, epoch, _ = greet(address)
    with (
        contextlib.closing(open_key(listener, epoch)) as key,
        contextlib.closing(Channel(listener, epoch, key.secret)) as channel,
    ):
        channel.send(body)
        if reply := channel.receive(timeout_s):
            return expect(reply.body, expected)
    raise silence(address, timeout_s)
