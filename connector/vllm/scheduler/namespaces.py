"""The namespace that an engine is in now, and each request's within it."""

import functools
import logging
import secrets

from msgspec.structs import replace

from kvshm.connector.lookups import Lookups
from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.hosts import Place
from kvshm.connector.vllm.keys.encoding import digest
from kvshm.connector.vllm.model.groups import Model
from kvshm.connector.vllm.scheduler.blocks import Blocks
from kvshm.connector.vllm.scheduler.placement import OneHost
from kvshm.connector.vllm.scheduler.request import RequestKeys, RequestState
from kvshm.connector.vllm.scheduler.stamps import BlockStamps, Stamp
from kvshm.connector.vllm.scheduler.weights import EngineWeights, Sharing
from kvshm.connector.vllm.step_messages import RankWeights, ShardShape
from kvshm.transport.protocol.messages import EngineState, Namespace

log = logging.getLogger(__name__)

_SHARD_STEPS = 32  # workers describe their shards in the first step, behind any pipeline


class Namespaces:
    """The engine's namespace is known once the workers have described their KV, and the server has
    named its chunk size. New weights or a reset move the engine to another (weights.py).
    """

    def __init__(
        self,
        model: Model,
        pool: manifest.BlockPool,
        stamps: BlockStamps,
        lookups: Lookups,
        placement: OneHost,
        saves_decode: bool,
    ) -> None:
        self.changes = 0  # how often the engine has been reset, or its weights may have changed
        self.weights = EngineWeights(model.ranks, model.is_known_by_content)
        self.state: EngineState = "private" if model.why_private else "caching"
        self.reason, self.settings = model.why_private, model.settings(None, b"")
        self._model, self._pool, self._stamps, self._lookups = model, pool, stamps, lookups
        self._placement, self._saves_decode = placement, saves_decode
        self._secret = secrets.token_bytes(16)  # for requests whose hashes are this engine's own
        self._sharing: Sharing | None = None  # until the ranks report, and while weights change
        self._warnings: set[str] = set()
        self._shards: list[ShardShape] | None = None
        self._steps_without_shards = 0
        self._inputs: object = None  # from which `_namespace` was made
        self._namespace: Namespace | None = None

    def stamp_of(self, state: RequestState) -> Stamp:
        """The stamp of KV that this request begins now."""
        return Stamp(self.changes, state.adapter, state.unhashed)

    def keys_of(self, state: RequestState) -> RequestKeys | None:
        """The request's keys in the current namespace, or None while nothing can be cached."""
        namespace = self._current()
        if not namespace:
            return None
        if not state.keys or state.keys.engine_namespace is not namespace:
            own = _within(namespace, state.adapter.key if state.adapter else None)
            own = _within(_within(own, state.tags), state.unhashed)
            own = _within(own, self._secret if state.is_private else None)
            has_stamp = functools.partial(self._stamps.all_match, stamp=self.stamp_of(state))
            blocks = Blocks(self._model, self._pool, own, self._saves_decode, has_stamp)
            state.keys = RequestKeys(namespace, blocks, state.adapter)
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

    def learn_shards(self, shards: dict[int, ShardShape]) -> None:
        """Raises `Error`, with the reason, if the ranks' KV cannot be cached."""
        if shards and self._shards is None:
            self._shards = self._model.check_shards(shards)
            self._follow_weights()

    def learn_places(self, places: dict[int, Place]) -> None:
        self._placement.learn(places)
        if self._placement.why_private and self.state == "caching":
            self.state, self.reason = "private", self._placement.why_private

    def learn_weights(self, reports: dict[int, RankWeights]) -> bool:
        """Return whether the weights may have changed, which outdates every block's stamp."""
        has_changed = self.weights.learn(reports)
        self.changes += has_changed
        if reports:
            self._follow_weights()
        return has_changed

    def reset(self) -> None:
        """Put all that this engine could have hit out of its reach."""
        self.weights.reset()
        self._secret = secrets.token_bytes(16)
        self.changes += 1
        self._follow_weights()

    def _follow_weights(self) -> None:
        self._sharing = sharing = self.weights.sharing()
        if not sharing:
            self.reason = self._model.why_private or "it caches nothing until its weights are whole"
            return
        self.reason = self._model.why_private or self._placement.why_private or sharing.why_private
        self.state = "private" if self.reason else "caching"
        self.settings = self._model.settings(self._shards, sharing.content)
        if sharing.why_private and sharing.why_private not in self._warnings:
            self._warnings.add(sharing.why_private)  # a trainer's engine comes here in every round
            log.warning("kvshm: this engine shares no entries, as %s", sharing.why_private)

    def _current(self) -> Namespace | None:
        chunk_tokens = self._lookups.chunk_tokens
        if not (sharing := self._sharing):
            return None
        if not self._shards or not chunk_tokens or not self._placement.is_complete():
            return None
        inputs = chunk_tokens, sharing, self.changes, self._placement.layout
        if self._inputs != inputs:
            self._inputs = inputs
            whole = self._model.namespace(self._shards, chunk_tokens, sharing.content)
            namespace = self._placement.narrow(whole, sharing.content)
            self._namespace = _within(namespace, sharing.secret)
        return self._namespace


def _within(namespace: Namespace, part: bytes | str | None) -> Namespace:
    """A namespace of its own for each value of `part`. An empty one leaves it as it is."""
    return replace(namespace, identity=digest(namespace.identity, part)) if part else namespace
