"""A session's life: registered, copying off the loop, drained, and only then forgotten."""

import logging
from collections.abc import Callable
from concurrent.futures import Future

from kvshm.server.cache import Cache
from kvshm.server.clients import MAX_CLIENTS, MAX_QUEUED, Client, Respond
from kvshm.server.l1 import L1
from kvshm.server.loop import Post, refusal, when_done
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.key import SERVER, Key
from kvshm.transport import messages as m
from kvshm.transport.plan import Direction

log = logging.getLogger(__name__)


class Sessions:
    def __init__(self, key: Key, gid: int | None, cache: Cache, l1: L1, post: Post) -> None:
        self.clients: dict[int, Client] = {}
        self._key, self._gid, self._cache, self._l1, self._post = key, gid, cache, l1, post
        self._stopping = False

    def active(self, session: int) -> Client:
        client = self.clients.get(session)
        if not client or client.leaving:
            raise Error("the server does not know this session; register again")
        return client

    def dismiss_dead(self) -> None:
        for client in list(self.clients.values()):
            if not self._key.is_alive(client.session):
                self._dismiss(client)

    def dismiss_all(self) -> None:
        self._stopping = True
        for client in list(self.clients.values()):
            self._dismiss(client)

    def register(self, session: int, register: m.Register, respond: Respond) -> None:
        if self._stopping:
            raise Error("the server is shutting down; start it again")
        if session == SERVER or session in self.clients or not self._key.is_alive(session):
            raise Error("a session registers once, and only while it holds its lock")
        if len(self.clients) >= MAX_CLIENTS:
            raise Error(f"the server has {MAX_CLIENTS} clients, the limit; close some")
        client = Client(session, register)
        if client.copies_here:
            client.start_lanes()
        self.clients[session] = client

        def finish(error: BaseException | None) -> None:
            respond(refusal(error) if error else m.Done())
            if error:
                self._dismiss(client)
            elif client.route:
                log.info("%r rank %d registered on %s", client.label, client.rank, client.route)

        if not client.copies_here:
            finish(None)
        else:
            arguments = register, self._key.epoch, self._gid, self._l1
            self.run(client, Direction.LOAD, lambda: client.open_route(*arguments), finish)

    def probe(self, client: Client, body: m.Probe, respond: Respond) -> None:
        if not client.end:
            raise Error("the server has no part in this route's copies")
        self.run(
            client,
            Direction.LOAD,
            client.end.probe,
            lambda e: respond(refusal(e) if e else m.Done()),
        )

    def unregister(self, session: int, respond: Respond) -> None:
        if not (client := self.clients.get(session)):
            return respond(m.Done())
        # Any answer would count as the acknowledgement, so one past the limit must go without.
        if len(client.farewells) < MAX_QUEUED:
            client.farewells.append(respond)
        self._dismiss(client)

    def _dismiss(self, client: Client) -> None:
        if not client.leaving:
            client.leaving = True
            self._close_when_drained(client)

    def _close_when_drained(self, client: Client) -> None:
        if client.running_jobs:
            return
        while client.held:
            self._cache.release(client.held.popitem()[1].lease)

        def forget(closed: Future[None] | None) -> None:
            if closed and (error := closed.exception()):
                log.warning("closing the route of %r failed: %s", client.label, error)
            del self.clients[client.session]
            client.end = None  # it refers back to the client, and keeps the rings mapped
            for respond in client.farewells:
                respond(m.Done())
            if client.route:
                log.info("%r rank %d left", client.label, client.rank)

        if client.copies_here:
            when_done(
                client.lanes[Direction.LOAD].submit(client.on_close.close), self._post, forget
            )
        else:
            forget(None)
        for lane in client.lanes.values():
            lane.shutdown(wait=False)

    def run(
        self,
        client: Client,
        lane: Direction,
        work: Callable[[], None],
        finish: Callable[[BaseException | None], None],
    ) -> None:
        """Do `work` off the loop, then `finish` on it."""
        if client.running_jobs >= MAX_QUEUED:
            raise Error(f"this client has {MAX_QUEUED} copies waiting, the limit; let some finish")

        def done(future: Future[None]) -> None:
            try:
                finish(future.exception())
            finally:
                client.running_jobs -= 1
                if client.leaving:
                    self._close_when_drained(client)

        when_done(client.lanes[lane].submit(work), self._post, done)
        client.running_jobs += 1
