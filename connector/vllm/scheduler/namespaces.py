"""The namespace that an engine is in now, and each request's within it."""

import logging
import secrets
from typing import Any

from msgspec.structs import replace

from kvshm.connector.lookups import Lookups
from kvshm.connector.vllm.keys.encoding import digest
from kvshm.connector.vllm.model.groups import Model
from kvshm.connector.vllm.scheduler.blocks import Blocks
from kvshm.connector.vllm.scheduler.request import RequestKeys, RequestState
from kvshm.connector.vllm.step_messages import Shard, Updates
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import EngineState, Namespace

log = logging.getLogger(__name__)

_SHARD_STEPS = 32  # workers describe their shards in the first step, behind any pipeline


class Namespaces:
    def __init__(self, model: Model, pool: Any, lookups: Lookups, saves_decode: bool) -> None:
        self.generation = b""  # empty while the engine shares its entries with others
        self.updates: Updates = {}
        self._model, self._pool, self._lookups = model, pool, lookups
        self._saves_decode = saves_decode
        self._secret = secrets.token_bytes(16)
        self._shards: list[Shard] | None = None  # empty if they cannot be cached
        self._steps_without_shards = 0
        self._vllm_has_old_kv = False
        self._inputs: object = None
        self._namespace: Namespace | None = None
        self.state: EngineState = "private" if model.why_private else "caching"
        self.reason, self.settings = model.why_private, model.settings(None)

    def place(self, tracked: RequestState) -> RequestKeys | None:
        """None while nothing can be cached."""
        if not (namespace := self._current()):
            return None
        if not tracked.placed or tracked.placed.engine_namespace is not namespace:
            own = _within(_within(namespace, tracked.adapter), tracked.tags)
            own = _within(own, self._secret if tracked.is_private else None)
            tracked.placed = RequestKeys(
                namespace, Blocks(self._model, self._pool, own, self._saves_decode)
            )
        return tracked.placed

    def is_current(self, placed: RequestKeys) -> bool:
        return placed.engine_namespace is self._current()

    @property
    def is_open(self) -> bool:
        return self._current() is not None

    @property
    def is_about_to_open(self) -> bool:
        """Whether only the workers' first report is missing."""
        return (
            self._shards is None
            and self._steps_without_shards < _SHARD_STEPS
            and self._lookups.chunk_tokens is not None
        )

    def ask_for_shards(self) -> bool:
        """Whether this step should."""
        self._steps_without_shards += self._shards is None
        return self._shards is None

    def learn_shards(self, shards: dict[int, Shard]) -> None:
        if shards and self._shards is None:
            try:
                self._shards = self._model.check_shards(shards)
                self.settings = self._model.settings(self._shards)
            except Error as error:
                self._shards, self.state, self.reason = [], "uncached", str(error)
                log.warning("kvshm: this engine runs uncached: %s", error)

    def learn_updates(self, updates: Updates) -> None:
        news = {rank: count for rank, count in updates.items() if count > self.updates.get(rank, 0)}
        if news:
            self.updates = self.updates | news
            self._vllm_has_old_kv = True
            self.leave("its weights were updated")

    def note_empty_prefix_cache(self) -> None:
        """Until now vLLM could serve KV of the old weights, and kvshm could store what it got."""
        if self._vllm_has_old_kv:
            self._vllm_has_old_kv = False
            self.leave("its weights were updated")

    def leave(self, reason: str) -> None:
        """Put all earlier entries out of this engine's reach."""
        if not self.generation:
            log.warning("kvshm: this engine shares no entries until it restarts, as %s", reason)
        if self.state == "caching":
            self.state, self.reason = "private", reason
        # Random, because with a counter two engines that were each reset once would share KV.
        self.generation = secrets.token_bytes(16)

    def _current(self) -> Namespace | None:
        if not self._shards or not (chunk_tokens := self._lookups.chunk_tokens):
            return None
        if self._inputs != (chunk_tokens, self.generation):
            self._inputs = chunk_tokens, self.generation
            namespace = self._model.namespace(self._shards, chunk_tokens)
            self._namespace = _within(namespace, self.generation)
        return self._namespace


def _within(namespace: Namespace, part: bytes | str | None) -> Namespace:
    return replace(namespace, identity=digest(namespace.identity, part)) if part else namespace
