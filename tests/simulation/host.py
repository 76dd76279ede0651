"""The product's own control plane, with a seed in place of its sockets, threads and time.

Real here: the server's `Service`, sessions and cache, and the client's `Transfers`, `Link`,
`Session` and `Connection`. They get the stand-ins of this file through their `Runtime`. Each
message and each copy is one step, which the seed may put off.
"""

import collections
import contextlib
import functools
import itertools
import logging
import math
from types import SimpleNamespace

from kvshm.server import tasks
from kvshm.shm_layout import errors
from kvshm.shm_layout.errors import Error
from kvshm.transport import lane
from kvshm.transport.client.channel import Absent, Outage
from kvshm.transport.client.runtime import Runtime
from kvshm.transport.copy import host_copy
from kvshm.transport.copy.plan import Direction
from kvshm.transport.protocol import messages as m
from kvshm.transport.routes import ROUTES
from kvshm.transport.routes.route import Direct
from tests.simulation.server import Server

_SLACK_S = 990.0  # so that a transfer which the seed puts off is not overdue for its size
_SHARED = "hosts", "links", "lanes", "sessions", "threads", "seen", "_clock", "_numbers", "_faults"


class Host:
    """One server, and every link and thread of its clients.

    Hosts that are made `beside` each other share their time and their lists of what can move. So
    any one of them lets time pass, and runs copies, for all.
    """

    def __init__(self, rng, chunk_tokens, l1_bytes=1 << 16, beside=None):
        self.rng, self.chunk_tokens, self.l1_bytes = rng, chunk_tokens, l1_bytes
        self._clock = SimpleNamespace(now=1000.0)
        self.stalled_since = None
        self.copy_failure_rate = 0.0
        self.eviction_rate = 0.0  # between a lookup and its load
        self.lookup_delays_s = [0.0]
        self.server_copies = rng.random() >= 0.3  # as on cuda_ipc, for engines that allow it
        self.hosts, self.links, self.lanes, self.sessions, self.threads = [], [], [], [], []
        self.attaching = None  # the link that is taking its turn
        self.seen = collections.Counter()
        self.check_commit = lambda store, rank, chunks, payload: None
        self._numbers, self._faults = itertools.count(1), []
        for name in _SHARED if beside else ():
            setattr(self, name, getattr(beside, name))
        self.hosts.append(self)
        self.routes = {
            "cuda_ipc": ROUTES["cuda_ipc"]._replace(
                open_client=self._open_ipc_client,
                open_server=self._open_ipc_server,
                needs_gpu=not self.server_copies,
            ),
            "mapped": ROUTES["mapped"]._replace(open_client=self._open_mapped_client),
        }
        self.eviction_policy = "LRU"
        self.runtime = Runtime(
            clock=lambda: self.now,
            sleep=self._sleep,
            wait=self._wait,
            contact=functools.partial(Client, self),
            open_lane=lambda name: Thread(self),
            session_driver=lambda socket: socket.client,
            link_driver=functools.partial(LinkDriver, self),
            routes=self.routes,
            slack_s=_SLACK_S,
        )
        self.start()

    @property
    def now(self):
        return self._clock.now

    @now.setter
    def now(self, seconds):
        self._clock.now = seconds

    @contextlib.contextmanager
    def installed(self):
        """Inside the block, a fault that the product catches and logs fails the check."""
        handler = logging.Handler(logging.ERROR)
        handler.emit = lambda record: self._faults.append(handler.format(record))
        with contextlib.ExitStack() as stack:
            for module in errors, tasks, lane:
                module.log.addHandler(handler)
                stack.callback(module.log.removeHandler, handler)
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
        for host in self.hosts:
            if host.answers:
                host.server.service.tick()
        for each in self.links.copy():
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
        while any(each.take_turn_if_woken() for each in self.sessions.copy()) or any(
            thread.has_work and thread.advance(copies=False) for thread in self.threads
        ):
            pass
        assert not self._faults, f"the product raised: {self._faults}"

    def _sleep(self, seconds):
        self.now += 5 * seconds

    def _wait(self, latch, timeout_s):
        """A caller that waits lets the chores run, but no time passes and no copy moves."""
        self.run_chores()
        return latch.is_set()

    def _client(self, number):
        (client,) = (each for each in self.sessions if each.id == number)
        return client

    def _open_ipc_client(self, resources, register, memory, device):
        self._client(resources.session).memory = memory
        resources.call(register)

    def _open_ipc_server(self, register, resources):
        return End(self._client(resources.session)), None

    def _open_mapped_client(self, resources, register, memory, device):
        self._open_ipc_client(resources, register, memory, device)
        return End(self._client(resources.session))


class LinkDriver:
    """It stands in for a link's thread, which gets its turns only as time passes."""

    def __init__(self, host, name):
        self.host, self._is_woken = host, False
        is_worker = name == "link"
        self.lanes = {direction: Lane(self, direction) for direction in Direction if is_worker}
        host.lanes += self.lanes.values()

    def start(self, turn):
        self._turn = turn
        self.host.links.append(self)
        self._take_turn()

    def wake(self):
        self._is_woken = True

    def watch(self):
        if self._is_woken or (self._pause_s < math.inf and self.host.rng.random() < 0.5):
            self._take_turn()

    def _take_turn(self):
        self._is_woken, self.host.attaching = False, self
        self._pause_s = self._turn()
        if self._pause_s is None:
            self.host.links.remove(self)


class Lane:
    """A test's handle on one worker's copies in one direction, whichever side runs them."""

    def __init__(self, link, direction):
        self.link, self.direction = link, direction
        self.stuck = False

    @property
    def session(self):
        """That of a transfer under way, if there is one."""
        own = (each for each in self.link.host.sessions if each.link is self.link)
        return next((each for each in own if each.has_in_flight(self.direction)), None)


class Client:
    """It stands in for all that one real `Session` runs on: its contact and its driver."""

    def __init__(self, host, address):
        if not host.answers:
            raise (Outage if host.cache else Absent)("the server is silent or gone")
        self.host, self.server, self.link = host, host.server, host.attaching
        self.id = self.session = next(host._numbers)
        self.epoch = host.server.epoch
        self.welcome = m.Welcome(host.chunk_tokens, m.RELEASE, 0.0, 8 * host.l1_bytes)
        self.memory = None
        self._socket, self._is_woken = None, False
        host.sessions.append(self)

    # As a contact

    def open_channel(self):
        """The first is the session's own, and any other is a scheduler's."""
        if self._socket:
            return LookupSocket(self)
        self._socket = SessionSocket(self)
        return self._socket

    def is_server_alive(self):
        return self.host.server is self.server

    def close(self):
        self.host.sessions.remove(self)

    # As a driver

    def start(self, session):
        self._session = session

    def wake(self):
        self._is_woken = True

    # For the host

    def has_in_flight(self, direction):
        return bool(self._session._connection.in_flight[direction])

    def check_server(self):
        """As its thread does every tenth of a second, in the time that is about to pass."""
        if not self._session.ended and self.is_server_alive():
            self._session.note_use()
            self._turn(0)

    def turn(self, elapsed_s):
        if self.server.answers and not self._session.is_up:
            self.check_server()
        self._turn(elapsed_s)

    def take_turn_if_woken(self):
        was_woken = self._is_woken
        if was_woken:
            self._turn(None)
        return was_woken

    @property
    def has_work(self):
        socket = self._socket
        is_busy = self._is_woken or socket.replies or (socket.requests and self.server.answers)
        return bool(is_busy) and self in self.host.sessions

    def advance(self):
        """The session takes what its callers have posted, or one message arrives at either end."""
        if self.take_turn_if_woken():
            return True
        socket = self._socket
        may_deliver = socket.requests and self.server.answers
        if may_deliver and not (socket.replies and self.host.rng.random() < 0.5):
            self.server.handle(self.id, *socket.requests.popleft(), socket.replies.append)
        else:
            socket.arrived.append(socket.replies.popleft())
            self._turn(None)
        return True

    def _turn(self, elapsed_s):
        self._is_woken = False
        if self in self.host.sessions:
            self._session.turn(elapsed_s)


class SessionSocket:
    """Messages wait here, in both directions, until the seed lets them travel."""

    def __init__(self, client):
        self.client = client
        self.requests, self.replies, self.arrived = (collections.deque() for _ in range(3))

    def send_together(self, requests):
        client = self.client
        for body, request_id in requests:
            if not isinstance(body, m.Heartbeat | m.Register):
                self.requests.append((body, request_id))
            elif client.server.answers:  # at once, or the seed's delays would pass for a stall
                client.server.handle(client.id, body, request_id, self._arrive)

    def receive_together(self):
        return [self.arrived.popleft() for _ in range(len(self.arrived))]

    def close(self):
        pass

    def _arrive(self, reply):
        self.arrived.append(reply)
        self.client.wake()


class LookupSocket:
    """A lookup is answered as of when it was sent, so a late answer may be out of date."""

    def __init__(self, client):
        self._client, self._host = client, client.host
        self._replies = collections.deque()
        self._ids = itertools.count(1)

    def send(self, request):
        host, number = self._host, next(self._ids)
        due = host.now + host.rng.choice(host.lookup_delays_s)
        host.seen["repeated lookups"] += getattr(request, "repeated", 0)
        if self._client.server is host.server:
            self._client.server.handle(
                self._client.id, request, number, lambda reply: self._replies.append((due, reply))
            )
        return number

    def receive(self, timeout_s):
        if self._replies and self._host.answers and self._replies[0][0] <= self._host.now:
            return self._replies.popleft()[1]
        return None

    def close(self):
        pass


class End:
    """A route's end that plans a copy for real, and leaves running it to the seed."""

    def __init__(self, client):
        copiers = dict.fromkeys(Direction, lambda plan: plan)
        self._client, self._direct = client, Direct(client.memory, client.server.pool, copiers)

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


class Thread:
    """It stands in for a lane. A stalled server's copies run once it resumes, however late."""

    def __init__(self, host, server=None):
        self._host, self._server, self._begun = host, server, collections.deque()
        self.is_open = True

    def submit(self, job, then):
        if not self._begun:
            self._host.threads.append(self)
        self._begun.append((lane.begin(job), then))

    def flush(self, then):
        self.submit(lambda: lambda: None, then)

    def close(self):
        self.is_open = False

    def join(self, timeout_s):
        pass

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
