"""The product's own control plane, with a seed in place of its sockets, threads and time.

Real here: the server's `Service`, sessions and cache, and the client's `Transfers`, `Link`,
`Session` and `Connection`. Each message and each copy is one step, which the seed may put off.
"""

import collections
import contextlib
import functools
import itertools
import os
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

from kvshm.connector import attach, engine, link, transfers
from kvshm.server import tasks
from kvshm.shm_layout import errors
from kvshm.shm_layout.errors import Error
from kvshm.transport import lane
from kvshm.transport.client import connection, session
from kvshm.transport.client.channel import Absent, Outage
from kvshm.transport.client.runtime import Runtime
from kvshm.transport.copy import host_copy
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol import messages as m
from kvshm.transport.routes import ROUTES
from kvshm.transport.routes.route import Direct
from tests.simulation.server import Server


class Host:
    """One server, and every link and thread of its clients."""

    def __init__(self, rng, chunk_tokens, l1_bytes=1 << 16):
        self.rng, self.chunk_tokens, self.l1_bytes = rng, chunk_tokens, l1_bytes
        self.now = 1000.0
        self.stalled_since = None
        self.copy_failure_rate = 0.0
        self.eviction_rate = 0.0  # between a lookup and its load
        self.lookup_delays_s = [0.0]
        self.server_copies = rng.random() >= 0.3  # as on cuda_ipc, for engines that allow it
        self.deadline_s = 1000.0  # of a transfer, before its size counts
        self.links, self.lanes, self.sessions, self.threads = [], [], [], []
        self.seen = collections.Counter()
        self.check_commit = lambda store, rank, chunks, payload: None
        self._numbers, self._faults = itertools.count(1), []
        self.routes = {**ROUTES, "cuda_ipc": ROUTES["cuda_ipc"]._replace(open_server=self._open)}
        self.eviction_policy = "LRU"
        self.runtime = Runtime(lambda: self.now, self._sleep)
        self.start()

    @contextlib.contextmanager
    def installed(self):
        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self._sleep)
        log = SimpleNamespace(error=lambda *a, **options: self._faults.append((a, options)))
        patches = [
            *((module, "time", clock) for module in _clock_readers()),
            *((module, "log", log) for module in (errors, tasks)),
            (transfers, "Lane", lambda name: Thread(self)),
            (engine, "Transfers", Transfers),
            (engine, "Link", functools.partial(Link, self)),
            (attach, "attach", self._attach),
            (attach, "attach_for_lookups", self._attach),
            (attach, "routes_for", functools.partial(self._routes_for, attach.routes_for)),
            (connection, "DEADLINE_S", self.deadline_s),
        ]
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
            yield self

    def start(self):
        self.server, self.stalled_since = Server(self, next(self._numbers)), None
        self.cache, self.l1 = self.server.service.cache, self.server.l1

    def open_server_lane(self, name):
        return Thread(self, self.server)

    def kill(self):
        self.server = self.cache = self.stalled_since = None

    def stall(self):
        if self.answers:
            self.stalled_since = self.now

    def resume(self):
        self.stalled_since = None

    @property
    def answers(self):
        return self.cache is not None and self.stalled_since is None

    def pass_time(self, seconds):
        for each in self.sessions:
            each.check_server()
        self.now += seconds
        for each in self.sessions.copy():
            each.turn(seconds)
        if self.answers:
            self.server.service.tick()
        for each in self.links:
            each.watch()
        self.run_chores()

    def run_copies(self, chance=1.0):
        """Let each socket and thread take as many steps as it wins in a row, and again."""
        moved = True
        while moved:
            moved = False
            for actor in [*self.sessions, *self.threads]:
                while actor.has_work and self.rng.random() < chance and actor.advance():
                    moved = True
        self.run_chores()

    def run_chores(self):
        """All that threads do but copies."""
        while any(thread.has_work and thread.advance(copies=False) for thread in self.threads):
            pass
        assert not self._faults, f"the product raised: {self._faults}"

    def _sleep(self, seconds):
        self.now += 5 * seconds

    def _routes_for(self, real, transport, tensors):
        real(transport, tensors)  # which refuses what is impossible
        return [ROUTES["cuda_ipc"]] * self.server_copies + [ROUTES["mapped"]]

    def _attach(self, address, timeout_s, register, tensors=None, routes=(None,)):
        if not self.answers:
            raise (Outage if self.cache else Absent)("the server is silent or gone")
        new = Session(self, next(self._numbers), address, timeout_s, tensors)
        new.register(register, routes[0])
        return new

    def _open(self, register, resources):
        (client,) = (each for each in self.sessions if each.id == resources.session)
        return End(client), None


class Transfers(transfers.Transfers):
    def close(self):
        self._link.close()


class Link(link.Link):
    def __init__(self, host, attach, heartbeat_interval_s, is_worker):
        super().__init__(attach, heartbeat_interval_s)
        self.host = host
        self.lanes = {direction: Lane(self, direction) for direction in Direction if is_worker}
        host.links.append(self)
        host.lanes += self.lanes.values()

    def connect_in_background(self, wait_s):
        if isinstance(outcome := self._attempt(), Session):
            outcome.link = self
        self._answer(None, outcome)

    def watch(self):
        is_down = isinstance(self._latest, Error) or self._latest.ended
        if is_down and (self._waiters or self.host.rng.random() < 0.5):
            self.connect_in_background(0)

    def close(self):
        self.host.links.remove(self)
        super().close()


class Lane:
    """A test's handle on one worker's copies in one direction, whichever side runs them."""

    def __init__(self, link, direction):
        self.link, self.direction = link, direction
        self.stuck = False

    @property
    def session(self):
        """That of a transfer under way, if there is one."""
        own = (each for each in self.link.host.sessions if each.link is self.link)
        return next((each for each in own if each.connection.in_flight[self.direction]), None)


class Session(session.Session):
    """It is its own socket too."""

    def __init__(self, host, number, address, timeout_s, tensors):
        self.host, self.server, self.link, self.tensors = host, host.server, None, tensors
        self.id, self.epoch, self._key, self._channel = number, host.server.epoch, host.server, self
        self.welcome = m.Welcome(host.chunk_tokens, m.RELEASE, 0.0, 8 * host.l1_bytes)
        self.connection = connection.Connection(address, self.epoch, self.welcome, timeout_s)
        self.over, self._left, self._lock = threading.Event(), threading.Event(), threading.RLock()
        self._pid = os.getpid()
        self._requests, self._replies, self._arrived = (collections.deque() for _ in range(3))
        host.sessions.append(self)

    def register(self, register, route):
        if route:
            sizes = self.tensors.memory.block_bytes
            register = m.Register(register.label, register.engine, route.name, register.rank, sizes)
            self.route, self.route_end, self.connection.copier = route, End(self), route.copier
            self._lanes = {d: Thread(self.host) for d in Direction if not route.open_server}
        self.server.handle(self.id, register, 0, None)
        self.host.run_chores()

    def check_server(self):
        """As its thread does every tenth of a second, in the time that is about to pass."""
        if not self.ended:
            self.connection.used = True
            self.connection.on_tick(0)
            self._pump()

    def turn(self, elapsed_s):
        if self.server.answers and self.connection.state is connection.State.STALLED:
            self.check_server()
        self._turn(elapsed_s)
        if self.connection.state is connection.State.DOWN:
            self.host.sessions.remove(self)
            self._lanes = {}

    def leave(self, reason):
        self.end(reason)

    def open_channel(self):
        return Channel(self)

    @property
    def has_work(self):
        return bool(self._replies or (self._requests and self.server.answers))

    def advance(self):
        """One message arrives, at either end."""
        if (
            self._requests
            and self.server.answers
            and not (self._replies and self.host.rng.random() < 0.5)
        ):
            self.server.handle(self.id, *self._requests.popleft(), self._replies.append)
        else:
            self._arrived.append(self._replies.popleft())
            self._turn(0)
        return True

    def send_together(self, requests):
        for body, request_id in requests:
            if not isinstance(body, m.Heartbeat):
                self._requests.append((body, request_id))
            elif self.server.answers:  # at once, or the seed's delays would pass for a stall
                self.server.handle(self.id, body, request_id, self._arrived.append)

    def has_reply(self):
        return bool(self._arrived)

    def receive_together(self):
        return [self._arrived.popleft() for _ in range(len(self._arrived))]

    def _rouse_if(self, reason):
        pass


class Channel:
    """A lookup is answered as of when it was sent, so a late answer may be out of date."""

    def __init__(self, session):
        self._session, self._host = session, session.host
        self._replies = collections.deque()
        self._ids = itertools.count(1)

    def send(self, request):
        host, number = self._host, next(self._ids)
        due = host.now + host.rng.choice(host.lookup_delays_s)
        host.seen["repeated lookups"] += getattr(request, "repeated", 0)
        if self._session.server is host.server:
            self._session.server.handle(
                self._session.id, request, number, lambda reply: self._replies.append((due, reply))
            )
        return number

    def receive(self, timeout_s):
        if self._replies and self._host.answers and self._replies[0][0] <= self._host.now:
            return self._replies.popleft()[1]
        return None

    def close(self):
        pass


class End:
    instant_bytes = 0

    def __init__(self, client):
        copiers = dict.fromkeys(Direction, lambda plan: plan)
        self._client, self._direct = (
            client,
            Direct(client.tensors.memory, client.server.pool, copiers),
        )

    def begin(self, direction, *arguments):
        return Copy(self._client.link.lanes[direction], self._direct.begin(direction, *arguments))


class Copy:
    def __init__(self, lane, plan):
        self.lane, self._plan = lane, plan

    def __call__(self):
        host = self.lane.link.host
        if host.rng.random() < host.copy_failure_rate:
            host.seen[f"failed {self.lane.direction} copies"] += 1
            raise Error("the copy failed")
        host_copy.submit(self._plan)()


class Thread(lane.Lane):
    """A client's, or one server's. A stalled server's copies run once it resumes, however late."""

    is_open = True

    def __init__(self, host, server=None):
        self._host, self._server, self._begun = host, server, collections.deque()

    def submit(self, job, then):
        if not self._begun:
            self._host.threads.append(self)
        self._begun.append((lane.begin(job), then))

    @property
    def has_work(self):
        return bool(self._begun) and (not self._server or self._server.answers)

    def advance(self, copies=True):
        begun, then = self._begun[0]
        if isinstance(begun, Copy) and (begun.lane.stuck or not copies):
            return False
        self._begun.popleft()
        if not self._begun:
            self._host.threads.remove(self)
        then(lane.end(begun))
        return True


def _clock_readers():
    import kvshm.connector.vllm.connector  # noqa: F401

    ours = (
        each for name, each in sys.modules.copy().items() if name.startswith("kvshm.connector.")
    )
    return [each for each in ours if getattr(each, "time", None) is time]
