"""The server's real `Cache` over an array, with a seed in place of sockets, threads and time."""

import collections
import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np

from kvshm.connector import engine, link, lookups, transfers
from kvshm.connector.attach import Attachment
from kvshm.connector.transfers import Transfer, Transfers
from kvshm.connector.vllm import scheduler, worker
from kvshm.server.cache import Cache
from kvshm.shm_layout.arena import EXTENT
from kvshm.shm_layout.errors import Error
from kvshm.transport import host_copy
from kvshm.transport import messages as m
from kvshm.transport.plan import Direction, Pieces, plan_transfer

POISON = -1


class Host:
    """One server, and every link and transfer thread of its clients."""

    def __init__(self, rng, chunk_tokens, l1_bytes=1 << 16):
        self.rng, self.chunk_tokens, self.l1_bytes = rng, chunk_tokens, l1_bytes
        self.now = 1000.0
        self.stalled_since = None
        self.copy_failure_rate = 0.0
        self.eviction_rate = 0.0  # between a lookup and its load
        self.lookup_delays_s = [0.0]
        self.links, self.lanes, self.sessions = [], [], []
        self.seen = collections.Counter()
        self.check_commit = lambda store, rank, chunks, payload: None
        self.start()

    @contextlib.contextmanager
    def installed(self):
        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self._sleep)
        with contextlib.ExitStack() as stack:
            for module in lookups, scheduler, transfers, worker:
                stack.enter_context(mock.patch.object(module, "time", clock))
            stack.enter_context(mock.patch.object(engine, "Transfers", SteppedTransfers))
            stack.enter_context(mock.patch.object(engine, "_link", self._link))
            yield self

    def start(self):
        self.cache, self.stalled_since = Cache(), None
        self.cache.index.arena.grow(self.l1_bytes)
        self.l1 = np.full(self.l1_bytes, POISON, np.int8)

    def kill(self):
        self.cache = self.stalled_since = None

    def stall(self):
        if self.answers:
            self.stalled_since = self.now

    def resume(self):
        self.stalled_since = None

    @property
    def answers(self):
        return self.cache is not None and self.stalled_since is None

    def pass_time(self, seconds):
        self.now += seconds
        for each in self.links:
            each.watch()
        for session in [s for s in self.sessions if s.ended and self.answers]:
            if not any(lane.session is session for lane in self.lanes):
                self.sessions.remove(session)
                for lease, _ in session.held.values():
                    session.cache.release(lease)

    def run_copies(self, chance=1.0):
        """Let each transfer thread take as many steps as it wins in a row."""
        for lane in self.lanes:
            while lane.waiting and self.rng.random() < chance and lane.advance():
                pass

    def _sleep(self, seconds):
        self.now += 5 * seconds

    def _link(self, endpoint, opener, rank, quiet):
        self.links.append(Link(self, rank))
        return self.links[-1]


class Link:
    def __init__(self, host, rank):
        self.host, self.rank = host, rank
        self.attachment, self.stalled = None, False
        self._attach()

    def watch(self):
        host = self.host
        if self.attachment and not self.attachment.session.ended:
            silent_s = host.now - (host.stalled_since or host.now)
            self.stalled = silent_s >= link.STALL_S
            is_dead = self.attachment.session.cache is not host.cache
            if silent_s >= link.SILENCE_S or (is_dead and host.rng.random() < 0.5):
                self.attachment.session.end(Error("the server is gone or silent"))
        elif host.rng.random() < 0.5:
            self._attach()

    def peek(self):
        attachment = self.attachment
        return None if not attachment or attachment.session.ended or self.stalled else attachment

    def mark_used(self):
        pass

    def close(self):
        self.host.links.remove(self)
        if self.attachment:
            self.attachment.session.end(Error("closed"))

    def _attach(self):
        if self.host.answers:
            self.attachment, self.stalled = Attachment(Session(self.host, self.rank)), False


class Session:
    def __init__(self, host, rank):
        self.host, self.rank, self.cache, self.l1 = host, rank, host.cache, host.l1
        self.welcome = m.Welcome(host.chunk_tokens, m.RELEASE)
        self.ended, self.held = None, {}
        self._numbers = itertools.count(1)
        host.sessions.append(self)

    def end(self, reason):
        self.ended = self.ended or reason

    def open_channel(self):
        return Channel(self)

    def unpack(self, reply, expected):
        return reply.body

    def call(self, body):
        if self.cache is not self.host.cache:
            self.end(Error("the server has exited"))
        if self.ended:
            raise Error(*self.ended.args)
        try:
            return self._answer(body)
        except Error as error:
            raise AssertionError(f"the server refused a request: {error}") from error

    def copy(self, memory, direction, number, extents, block_ids):
        """Runs even after the session has ended, as a stalled server's DMA would."""
        l1 = Pieces.from_extents(extents, self.l1.ctypes.data, len(self.l1))
        fails = self.host.rng.random() < self.host.copy_failure_rate
        if not fails:
            host_copy.copy(plan_transfer(direction, memory.pieces(block_ids), l1))
        if fails or self.ended:
            self.host.seen[f"failed {direction} copies"] += 1
            raise Error("the copy failed")
        if direction is Direction.LOAD:
            self.call(m.Release(number, used=True))

    def _answer(self, body):
        if isinstance(body, m.Store):
            lease, unfit = self.cache.reserve(body, self.rank)
            number = self._hold(lease, body)
            return m.Reserved(number, lease.chunks, lease.extents, unfit, lease.headless)
        if isinstance(body, m.Retrieve):
            if self.cache.index.entries and self.host.rng.random() < self.host.eviction_rate:
                self.cache.index.drop(self.host.rng.choice([*self.cache.index.entries.values()]))
            chunks, lease = self.cache.find(body, self.rank)
            self.host.seen["evictions before a load"] += chunks * m.KEY_BYTES < len(body.keys)
            return m.Found(self._hold(lease, body), chunks, lease.extents)
        lease, request = self.held.pop(body.lease, (None, None))
        if isinstance(body, m.Commit):
            parts = [self.l1[at : at + size] for at, size in EXTENT.iter_unpack(lease.extents)]
            payload = b"".join(part.tobytes() for part in parts)
            self.host.check_commit(request, self.rank, lease.chunks, payload)
            self.host.seen["commits"] += 1
            return m.Done(self.cache.commit(lease))
        if lease:
            self.cache.release(lease)
        return m.Done()

    def _hold(self, lease, request):
        if not lease.entries:
            return 0
        self.held[number := next(self._numbers)] = lease, request
        return number


class Channel:
    """A lookup is answered as of when it was sent, so a late answer may be out of date."""

    def __init__(self, session):
        self._session, self._host = session, session.host
        self._replies = collections.deque()
        self._ids = itertools.count(1)

    def send(self, lookup):
        if isinstance(lookup, m.Announce):
            self._replies.append((0, m.Reply(number := next(self._ids), 0, m.Done())))
            return number
        chunks = self._session.cache.lookup(lookup.namespace, lookup.keys)
        due = self._host.now + self._host.rng.choice(self._host.lookup_delays_s)
        self._replies.append((due, m.Reply(number := next(self._ids), 0, m.Done(chunks))))
        self._host.seen["repeated lookups"] += lookup.repeated
        return number

    def receive(self, timeout_s):
        if self._replies and self._host.answers and self._replies[0][0] <= self._host.now:
            return self._replies.popleft()[1]
        return None

    def close(self):
        pass


class _Paused(BaseException):
    pass


class Lane:
    """A transfer thread, and the link, session and route that the transfer's own code sees.

    Python cannot suspend a function, so each step runs the transfer again from its start: what
    has happened is played back, one new request or copy takes place, and the next one pauses it.
    """

    def __init__(self, link, memory, direction):
        self.link, self.memory, self.direction = link, memory, direction
        self.waiting = collections.deque()
        self.session = None
        self.stuck = False  # in its next copy
        self._outcomes = []

    def advance(self):
        """False if it is blocked."""
        transfer = self.waiting[0]
        self._position, self._may_act = 0, True
        if transfer.running() or transfer.set_running_or_notify_cancel():
            try:
                transfer.set_result(transfer._work(transfer))
            except _Paused as pause:
                if not isinstance(pause.__context__, _Paused | Error | None):
                    raise pause.__context__ from None  # a failed check, met by a clean-up handler
                return not self._may_act
            except Error as error:
                transfer.set_exception(error)
        self.waiting.popleft()
        self.session, self._outcomes = None, []
        return True

    def get(self):
        if not self.session:
            if not self.link.attachment or self.link.attachment.session.ended:
                raise Error("not connected")
            self.session = self.link.attachment.session
        return Attachment(self, "mapped", self)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def call(self, body, expected):
        blocked = self.link.host.stalled_since and not self.session.ended
        return self._once(blocked, self.session.call, body)

    def copy(self, *arguments):
        blocked = self.stuck or self.link.host.stalled_since
        return self._once(blocked, self.session.copy, self.memory, *arguments)

    def _once(self, blocked, action, *arguments):
        if self._position == len(self._outcomes):
            if blocked or not self._may_act:
                self._position = -1  # so that handlers on the way out do nothing either
                raise _Paused
            self._may_act = False
            try:
                self._outcomes.append(action(*arguments))
            except Error as error:
                self._outcomes.append(error)
        if self._position < 0:
            raise _Paused
        outcome = self._outcomes[self._position]
        self._position += 1
        if isinstance(outcome, Error):
            raise outcome
        return outcome


class SteppedTransfers(Transfers):
    """The real stores and loads, on lanes in place of threads."""

    def __init__(self, link, tensors, timeout_s):
        self._own_link, self._timeout_s = link, timeout_s
        self._lanes = {d: Lane(link, tensors.memory, d) for d in Direction}
        link.host.lanes += self._lanes.values()

    @property
    def healthy(self):
        return self._own_link.peek() is not None

    def _submit(self, direction, work):
        def on_lane(transfer):
            self._link = self._lanes[direction]
            return work(transfer)

        self._lanes[direction].waiting.append(transfer := Transfer(on_lane))
        return transfer

    def close(self):
        self._own_link.close()
