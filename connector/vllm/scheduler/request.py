"""What the scheduler's side knows of one request.

    WAITING ──a hit──► OFFERED ──blocks──► LOADING ──every rank, and a seat──► COMPUTING
       │                  │                                                       ▲
       └──────────────────┴────────── blocks, but for no load of ours ────────────┘

vLLM asks about a request only while it has no KV, so each question puts it back in WAITING: after
a failed allocation, a failed load, a reset or a preemption. A request can finish in any phase.
A *seat* is a place among the requests that vLLM runs at once.
"""

import enum
import itertools
import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvshm.connector.lookups import Lookups, PendingAnswer
from kvshm.connector.vllm.compat import manifest
from kvshm.connector.vllm.keys.adapters import Adapter
from kvshm.connector.vllm.scheduler.blocks import Blocks
from kvshm.connector.vllm.scheduler.stamps import Stamp
from kvshm.transport.protocol.messages import (
    KEY_BYTES,
    Lookup,
    Namespace,
    Retention,
    UncachedReason,
)

_STALE_S = 0.5  # a request that waited longer than this is looked up again


class Phase(enum.Enum):
    WAITING = enum.auto()
    OFFERED = enum.auto()
    LOADING = enum.auto()
    COMPUTING = enum.auto()


class FromL2(NamedTuple):
    """The part of a load that its lookup brought from L2, and how long that took."""

    tokens: int = 0
    wait_s: float = 0.0


class PendingLookup:
    """A request's lookup and its latest answer. A request that changes its length needs another."""

    def __init__(self, lookups: Lookups, lookup: Lookup) -> None:
        self.asked_chunks = len(lookup.keys) // KEY_BYTES
        self.asked_tokens = self.asked_chunks * lookup.namespace.chunk_tokens
        self._lookups, self._lookup = lookups, lookup
        self._answer: PendingAnswer | None = None
        self._found_chunks: int | None = None
        self._found_by: PendingAnswer | None = None

    def send(self) -> None:
        if self._found_chunks is not None:
            # The request does not wait for this answer, so the server should not hold it back.
            self._lookup = replace(
                self._lookup, repeated=True, wait_s=0.0, prefill_tokens_per_s=0.0
            )
        if self.asked_chunks:
            self._answer = self._lookups.send(self._lookup)

    @property
    def answer(self) -> PendingAnswer | None:
        """The first answer that gave the present hit, as a repeated lookup finds it all in L1."""
        return self._found_by or self._answer

    def from_l2(self, loaded_tokens: int) -> FromL2:
        if not self.answer:
            return FromL2()
        tokens = self.answer.l2_chunks * self._lookup.namespace.chunk_tokens
        return FromL2(min(tokens, loaded_tokens), self.answer.l2_wait_s)

    @property
    def answered_chunks(self) -> int:
        """The chunks that the latest answer found. This never waits for one."""
        return (self._answer and self._answer.chunks) or self._found_chunks or 0

    @property
    def branch_chunks(self) -> int:
        """Where the prompt leaves those that are cached, if that is past its hit. Else 0."""
        return self._answer.branch_chunks if self._answer else 0

    def is_open_for_this_step(self) -> bool:
        """Whether the first answer is still out, and this step has no time left to wait."""
        if not self._answer or self._found_chunks is not None:
            return False
        return self._answer.chunks is None and not self._lookups.has_budget()

    def found_chunks(self, now: float) -> int | None:
        """The hit, or None until the first answer. An old answer is renewed if there is time."""
        self._collect()
        answer = self._answer
        is_due = not answer or (answer.chunks is not None and now > answer.sent_at + _STALE_S)
        if is_due and self._lookups.has_budget():
            self.send()
            self._collect()
        return self._found_chunks

    def _collect(self) -> None:
        if self._answer and (chunks := self._lookups.wait(self._answer)) is not None:
            if chunks != self._found_chunks:
                self._found_by = self._answer
            self._found_chunks = chunks


@dataclass(slots=True, eq=False)
class RequestKeys:
    """A request's keys within one namespace, and how far it has been looked up and stored there.

    The request gets a new one when the engine's namespace changes, or its load is lost.
    """

    engine_namespace: Namespace
    blocks: Blocks
    adapter: Adapter | None  # that its jobs name
    lookup: PendingLookup | None = None
    stored_chunks: int = 0  # loaded, or offered to the server
    computed_chunks: int = 0  # as of the last store that was planned
    rewinds: int = 0  # how often a failed store has set those two back


@dataclass(slots=True, eq=False)
class RequestState:
    """What a request may do with the cache, and where it stands. By default it runs uncached."""

    request: manifest.Request  # vLLM's own
    adapter: Adapter | None = None
    unhashed: bytes = b""  # what its KV depends on and vLLM's hashes leave out
    hashed_tokens: int = sys.maxsize  # past these, its hashes and stamp do not describe its KV
    uncached_reason: UncachedReason | None = "engine"
    ticket: int = field(default_factory=itertools.count(1).__next__)  # names it in its lookups
    is_private: bool = False  # its hashes mean something only within this engine
    may_load: bool = False
    is_explained: bool = False  # its lookups ask for the reasons of their misses
    max_store_tokens: int = 0
    retentions: list[Retention] = field(default_factory=list)
    tags: str = ""
    phase: Phase = Phase.WAITING
    stamp: Stamp | None = None  # as of when its KV began
    trusted_tokens: int = 0  # up to which the blocks that it fills get that stamp
    local_tokens: int = 0  # of vLLM's own hit
    offered_tokens: int = 0
    from_l2: FromL2 = field(default_factory=FromL2)  # of its latest load
    keys: RequestKeys | None = None
    leaders: dict[int, Any] = field(default_factory=dict)  # that it waited for, by `local_tokens`

    @property
    def is_cached(self) -> bool:
        return not self.uncached_reason

    def begin(self, stamp: Stamp, local_tokens: int) -> None:
        """The request has no KV, and vLLM would start it from so many tokens of its own cache."""
        self.phase, self.local_tokens = Phase.WAITING, local_tokens
        self.stamp, self.trusted_tokens = stamp, self.hashed_tokens

    def run_uncached(self, reason: UncachedReason) -> None:
        self.uncached_reason, self.may_load = reason, False
        self.max_store_tokens = self.hashed_tokens = self.trusted_tokens = 0

    def distrust_from(self, token: int) -> None:
        self.trusted_tokens = min(self.trusted_tokens, token)

    def storable_prompt_chunks(self, keys: RequestKeys) -> int:
        allowed_chunks = self.max_store_tokens // keys.blocks.chunk_tokens
        return min(keys.blocks.prompt_chunks(self.request), allowed_chunks)

    def storable_chunks(self, keys: RequestKeys, scheduled_tokens: int) -> int:
        """How many chunks may be stored once this step has computed so many more tokens."""
        blocks, tokens = keys.blocks, self.request.num_computed_tokens + scheduled_tokens
        if blocks.saves_decode:
            limit = self.max_store_tokens // blocks.chunk_tokens
        else:
            limit = self.storable_prompt_chunks(keys)
        return min(blocks.final_chunks(self.request, tokens), limit)
