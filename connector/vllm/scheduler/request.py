"""What the scheduler's side knows of one request.

    WAITING ──a hit──► OFFERED ──blocks──► LOADING ──every rank──► LOADED
       │                  │                                          │
       └──── blocks, but for no load of ours ──► COMPUTING ◄──a step─┘

vLLM asks about a request only while it has no KV, so each question puts it back in WAITING: after
a failed allocation, a failed load, a reset or a preemption. A request can finish in any state.
"""

import enum
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from kvshm.connector.lookups import Answer, Lookups
from kvshm.connector.vllm.scheduler.blocks import Blocks
from kvshm.transport.protocol.messages import KEY_BYTES, Lookup, Namespace, Retention

_STALE_S = 0.5  # a request that waited longer than this is looked up again


class State(enum.Enum):
    WAITING = enum.auto()
    OFFERED = enum.auto()
    LOADING = enum.auto()
    LOADED = enum.auto()  # or failed; it has not run yet
    COMPUTING = enum.auto()


class PendingLookup:
    """A lookup and its latest answer. A request that changes its length needs another."""

    def __init__(self, lookups: Lookups, lookup: Lookup) -> None:
        self.asked_chunks = len(lookup.keys) // KEY_BYTES
        self.asked_tokens = self.asked_chunks * lookup.namespace.chunk_tokens
        self._lookups, self._lookup = lookups, lookup
        self._answer: Answer | None = None
        self._found_chunks: int | None = None

    def send(self) -> None:
        if self._found_chunks is not None:
            self._lookup = replace(self._lookup, repeated=True, wait_s=0.0)
        if self.asked_chunks:
            self._answer = self._lookups.send(self._lookup)

    @property
    def answered_chunks(self) -> int:
        """By whatever answer has come, without waiting."""
        return (self._answer and self._answer.chunks) or self._found_chunks or 0

    def is_open_for_this_step(self) -> bool:
        if not self._answer or self._found_chunks is not None:
            return False
        return self._answer.chunks is None and not self._lookups.has_budget()

    def found_chunks(self, now: float) -> int | None:
        """None until the first answer. An old one is renewed, if the step has time for that."""
        self._collect()
        answer = self._answer
        is_due = not answer or (answer.chunks is not None and now > answer.sent_at + _STALE_S)
        if is_due and self._lookups.has_budget():
            self.send()
            self._collect()
        return self._found_chunks

    def _collect(self) -> None:
        if self._answer and (chunks := self._lookups.wait(self._answer)) is not None:
            self._found_chunks = chunks


@dataclass(slots=True, eq=False)
class RequestKeys:
    """A request within one namespace."""

    engine_namespace: Namespace
    blocks: Blocks
    question: PendingLookup | None = None
    stored_chunks: int = 0  # loaded, or offered to the server
    computed_chunks: int = 0  # as of the last store that was planned
    rewinds: int = 0  # how often a failed store has set those two back


@dataclass(slots=True, eq=False)
class RequestState:
    request: Any
    adapter: str | None
    is_private: bool  # its hashes mean something only within this engine
    may_load: bool
    max_store_tokens: int
    retentions: list[Retention]
    tags: str = ""
    state: State = State.WAITING
    generation: bytes = b""  # the engine's, when the request's KV began
    local_tokens: int = 0  # of vLLM's own hit
    offered_tokens: int = 0
    first_hit_at: float | None = None
    placed: RequestKeys | None = None

    def storable_prompt_chunks(self, placed: RequestKeys) -> int:
        allowed_chunks = self.max_store_tokens // placed.blocks.chunk_tokens
        return min(placed.blocks.prompt_chunks(self.request), allowed_chunks)

    def storable_chunks(self, placed: RequestKeys, scheduled_tokens: int) -> int:
        """Once this step has computed so many more tokens."""
        blocks, tokens = placed.blocks, self.request.num_computed_tokens + scheduled_tokens
        limit = self.max_store_tokens // blocks.chunk_tokens
        if not blocks.saves_decode:
            limit = self.storable_prompt_chunks(placed)
        return min(blocks.final_chunks(self.request, tokens), limit)

    def store_no_further(self, tokens: int | None) -> None:
        if tokens is not None:
            self.max_store_tokens = min(self.max_store_tokens, tokens)
