"""The namespace that an engine is in now, and each request's within it."""

import functools
import logging
import secrets
from typing import Any

from msgspec.structs import replace

from kvshm.connector.lookups import Lookups
from kvshm.connector.vllm.hosts import Place
from kvshm.connector.vllm.keys.encoding import digest
from kvshm.connector.vllm.model.groups import Model
from kvshm.connector.vllm.scheduler.blocks import Blocks
from kvshm.connector.vllm.scheduler.placement import OneHost
from kvshm.connector.vllm.scheduler.request import RequestKeys, RequestState
from kvshm.connector.vllm.scheduler.stamps import BlockStamps, Stamp
from kvshm.connector.vllm.step_messages import Shard, Updates
from kvshm.transport.protocol.messages import EngineState, Namespace

log = logging.getLogger(__name__)

_SHARD_STEPS = 32  # workers describe their shards in the first step, behind any pipeline


class Namespaces:
    """The engine's namespace is known once the workers have described their KV, and the server has
    named its chunk size. A reset or new weights move the engine to a namespace of its own.
    """

    def __init__(
        self,
        model: Model,
        pool: Any,
        stamps: BlockStamps,
        lookups: Lookups,
        placement: OneHost,
        saves_decode: bool,
    ) -> None:
        self.changes = 0  # how often the engine has left a namespace
        self.updates: Updates = {}
        self.state: EngineState = "private" if model.why_private else "caching"
        self.reason, self.settings = model.why_private, model.settings(None)
        self._model, self._pool, self._stamps, self._lookups = model, pool, stamps, lookups
        self._placement, self._saves_decode = placement, saves_decode
        self._secret = secrets.token_bytes(16)  # for requests whose hashes are this engine's own
        self._generation = b""  # empty while the engine shares its entries with others
        self._shards: list[Shard] | None = None
        self._steps_without_shards = 0
        self._inputs: object = None  # from which `_namespace` was made
        self._namespace: Namespace | None = None

    def stamp_of(self, state: RequestState) -> Stamp:
        """The stamp of KV that this request begins now."""
        return Stamp(self.changes, state.adapter)

    def keys_of(self, state: RequestState) -> RequestKeys | None:
        """The request's keys in the current namespace, or None while nothing can be cached."""
        namespace = self._current()
        if not namespace:
            return None
        if not state.keys or state.keys.engine_namespace is not namespace:
            own = _within(_within(namespace, state.adapter), state.tags)
            own = _within(own, self._secret if state.is_private else None)
            has_stamp = functools.partial(self._stamps.all_match, stamp=self.stamp_of(state))
            blocks = Blocks(self._model, self._pool, own, self._saves_decode, has_stamp)
            state.keys = RequestKeys(namespace, blocks)
        return state.keys

    def is_current(self, keys: RequestKeys) -> bool:
        return keys.engine_namespace is self._current()

    @property
    def is_open(self) -> bool:
        return self._current() is not None

    @property
    def is_about_to_open(self) -> bool:
        """Whether only the workers' first report is missing, or their news of a host's server."""
        return self._placement.awaits_reports or (
            self._shards is None
            and self._steps_without_shards < _SHARD_STEPS
            and self._lookups.chunk_tokens is not None
        )

    def needs_shards_this_step(self) -> bool:
        """Whether this step must ask the workers to describe their KV tensors. Call once a step."""
        if self._shards is None:
            self._steps_without_shards += 1
        return self._shards is None

    def learn_shards(self, shards: dict[int, Shard]) -> None:
        """Raises `Error`, with the reason, if the ranks' KV cannot be cached."""
        if shards and self._shards is None:
            self._shards = self._model.check_shards(shards)
            self.settings = self._model.settings(self._shards)

    def learn_places(self, places: dict[int, Place]) -> None:
        self._placement.learn(places)
        if self._placement.why_private and self.state == "caching":
            self.state, self.reason = "private", self._placement.why_private

    def learn_updates(self, updates: Updates) -> None:
        news = {rank: count for rank, count in updates.items() if count > self.updates.get(rank, 0)}
        if news:
            self.updates = self.updates | news
            self.leave("its weights were updated")

    def leave(self, reason: str) -> None:
        """Put all earlier entries out of this engine's reach."""
        if not self._generation:
            log.warning("kvshm: this engine shares no entries until it restarts, as %s", reason)
        if self.state == "caching":
            self.state, self.reason = "private", reason
        self.changes += 1
        # Random, because with a counter two engines that were each reset once would share KV.
        self._generation = secrets.token_bytes(16)

    def _current(self) -> Namespace | None:
        chunk_tokens = self._lookups.chunk_tokens
        if not self._shards or not chunk_tokens or not self._placement.is_complete():
            return None
        if self._inputs != (inputs := (chunk_tokens, self._generation, self._placement.layout)):
            self._inputs = inputs
            namespace = self._placement.narrow(self._model.namespace(self._shards, chunk_tokens))
            self._namespace = _within(namespace, self._generation)
        return self._namespace


def _within(namespace: Namespace, part: bytes | str | None) -> Namespace:
    """A namespace of its own for each value of `part`. An empty one leaves it as it is."""
    return replace(namespace, identity=digest(namespace.identity, part)) if part else namespace
