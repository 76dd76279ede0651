"""How an optional feature plugs into the service.

A feature subclasses `Feature` and overrides the hooks that it needs, and `assembly.py` hands it to
`Service.plug_in`. These hooks follow requests. A feature that must follow single entries, as they
are published, used and removed, also joins the index's listeners (`cache/index.py`).
"""

from collections.abc import Callable, Mapping
from typing import Any

from kvshm.server.cache.cache import Lease
from kvshm.server.sessions import ServerSession
from kvshm.server.tasks import Pause, Task
from kvshm.transport.protocol import messages as m

Handler = Callable[[int, Any], Task]  # takes a session's number and its request


class Feature:
    """Every hook runs on the loop's thread, so it must not block."""

    def handlers(self) -> Mapping[type, Handler]:
        """The types of request that this feature answers, and a handler for each."""
        return {}

    def status(self) -> dict[str, Any]:
        """The fields that this feature adds to the server's status."""
        return {}

    def registered(self, session: ServerSession, register: m.Register) -> None:
        """A client has opened a session."""

    def transfer_requested(self, session: ServerSession, namespace: m.Namespace) -> None:
        """A client has asked to store or load, and nothing is leased for that yet."""

    def before_reading(
        self, session: ServerSession, request: m.Lookup | m.Retrieve
    ) -> Pause | None:
        """Return a pause to make a lookup or a load wait for entries that may yet arrive."""
        return None

    def add_to_answer(self, session: ServerSession, lookup: m.Lookup, answer: m.Done) -> None:
        """A lookup's answer is about to go out. A feature may fill in fields of its own."""

    def looked_up(self, session: ServerSession, lookup: m.Lookup, chunks: int) -> None:
        """A lookup has been answered with a hit of so many chunks."""

    def store_reserved(self, store: m.Store, lease: Lease) -> None:
        """A store has got its space. A lease without entries will not be committed."""

    def store_committed(self, store: m.Store, lease: Lease, chunks: int) -> None:
        """A rank has written its shards of so many chunks."""

    def transferred(
        self, session: ServerSession, lease: Lease, tokens: int, seconds: float
    ) -> None:
        """A store or a load has succeeded."""

    def pool_grew(self) -> None:
        """More of the pool may have become ready for use."""

    def tick(self) -> None:
        """Time has passed. This is called ten to twenty times a second."""

    def stop(self) -> None:
        """The server is shutting down, so requests that wait must go on. It may be called again."""

    def close(self) -> None:
        """The loop has ended. Unlike the other hooks, this may block for a while."""
