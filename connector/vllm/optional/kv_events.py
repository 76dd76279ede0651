"""Tells KV-aware routers which chunks L1 holds, through vLLM's own stream of events.

    stored or found ──► DOUBTED ──► ASKED ──it is there──► ANNOUNCED
                           ▲                                   │
                           └─── withdrawn, if in any doubt ────┘

A chunk that is not there, or that the server's feed says has left, is forgotten.
A step asks the server as it begins, and publishes the answer as it ends. Neither waits.
A step announces and withdraws only so many chunks, and leaves the rest to the next ones.
"""

import collections
import itertools
import logging
from dataclasses import dataclass
from typing import Any

import msgspec
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from kvshm.connector.lookups import PendingAnswer
from kvshm.connector.vllm.compat import manifest, probes
from kvshm.connector.vllm.scheduler.caching import CachingScheduler
from kvshm.connector.vllm.scheduler.feature import Feature
from kvshm.connector.vllm.scheduler.request import RequestKeys
from kvshm.transport.protocol.messages import KEY_BYTES, Changes, Follow, Namespace

log = logging.getLogger(__name__)

MAX_TOKENS = 1 << 24  # that are kept, to announce them again
_STEP_CHUNKS = 256  # that one step may announce, and may withdraw: each takes some microseconds
_MEDIUM = "CPU"


@dataclass(slots=True)
class _Chunk:
    namespace: Namespace
    block_hashes: list[Any]
    stored: bytes  # its event, packed: a list of tokens takes ten times the room
    key: bytes = b""  # the server's, once it is announced


class KVEvents(Feature):
    """Keeps track of which chunks routers have been told of. The states are drawn above."""

    def __init__(self, side: CachingScheduler) -> None:
        model = side.model
        self._manager, self._model = side.manager, model
        self._namespaces, self._lookups = side.namespaces, side.lookups
        # Routers go by full attention, where a model has any.
        self._group = next((n for n, it in enumerate(model.groups) if not it.reach_tokens), 0)
        # By hash, and heads before tails: a router drops a chunk whose parent it does not know.
        self._doubted: dict[bytes, _Chunk] = {}
        self._asked: dict[bytes, _Chunk] = {}
        self._announced: dict[bytes, _Chunk] = {}
        # Chunks that part midway share their first blocks. Some routers count references and some
        # do not, so a block is announced once, and withdrawn with the last chunk that has it.
        self._references: collections.Counter[Any] = collections.Counter()
        self._answer: PendingAnswer | None = None
        self._position: int | None = None  # in the server's feed
        self._leaving = collections.deque[_Chunk]()  # no longer announced, and not yet withdrawn
        self._session: Any = None  # whose feed that is
        self._changes = self._namespaces.changes
        self._chunk_tokens: int | None = None  # the server's
        self._events: list[Any] = []
        self._has_warned = False

    def on_chunks_offered(self, request: manifest.Request, keys: RequestKeys, chunks: int) -> None:
        if not chunks or not self._namespaces.is_current(keys):
            return
        self._catch_up()
        hashes = keys.blocks.keys(request, chunks)
        for chunk, start in enumerate(range(0, len(hashes), KEY_BYTES)):
            key = hashes[start : start + KEY_BYTES]
            known = self._announced.get(key) or self._asked.get(key) or self._doubted.get(key)
            if not known and self._is_full(keys.blocks.chunk_tokens):
                break
            self._doubted[key] = known or self._describe(request, keys, chunk)
        self.needs_a_step = True  # vLLM publishes only after one

    def on_step(self, output: manifest.SchedulerOutput) -> None:
        """Ask the server about the doubted chunks, and for what it has removed."""
        self._catch_up()
        is_due = self._doubted or (output.num_scheduled_tokens and self._announced)
        if self._answer or self._leaving or not (is_due and self._lookups.session):
            return
        asked = dict(itertools.islice(self._doubted.items(), _STEP_CHUNKS))
        runs = itertools.groupby(asked, lambda key: asked[key].namespace)
        doubted = [(namespace, b"".join(keys)) for namespace, keys in runs]
        position = self._position if self._announced else None
        if answer := self._lookups.follow(Follow(position, self._group, doubted)):
            self._answer, self._asked = answer, asked
            for key in asked:
                del self._doubted[key]

    def take_events(self) -> list[Any]:
        self._catch_up()
        if self._answer and self._lookups.has_ended(self._answer):
            self._apply(self._answer.changes)
        for _ in range(min(len(self._leaving), _STEP_CHUNKS)):
            self._withdraw(self._leaving.popleft())
        has_questions = self._doubted and self._lookups.session
        self.needs_a_step = bool(self._answer or self._leaving or has_questions)
        events, self._events = self._events, []
        return events

    def on_prefix_cache_emptied(self) -> None:
        """vLLM's event for this makes a router forget every medium."""
        self._start_over()

    def _catch_up(self) -> None:
        """Start over after a reset or the end of a session. A stall of the server loses nothing."""
        if self._changes != self._namespaces.changes:  # all earlier entries are out of reach
            self._changes = self._namespaces.changes
            self._start_over()
            self._doubted = {}
        if (chunk_tokens := self._lookups.chunk_tokens) not in (None, self._chunk_tokens):
            self._chunk_tokens = chunk_tokens  # a kept pool may have the old chunks, but none hits
            self._start_over()
            self._doubted = {}
        if self._session and self._session.ended:
            self._session = None
            self._start_over()
        self._session = self._session or self._lookups.session

    def _start_over(self) -> None:
        """Withdraw all. What the server still has is announced again afterwards."""
        self._ask_again()
        self._leaving += reversed(self._announced.values())
        self._doubted, self._announced = self._announced | self._doubted, {}

    def _ask_again(self) -> None:
        if self._asked:
            self._doubted = self._asked | self._doubted
        self._asked, self._answer = {}, None

    def _apply(self, changes: Changes | None) -> None:
        if not changes:  # it came too late, but the feed can be read again from the same position
            return self._ask_again()
        self._position = changes.position
        if changes.removed is None:
            return self._start_over()
        for key in changes.removed:
            chunk = self._announced.get(key[-KEY_BYTES:])
            if chunk and chunk.key == key:
                self._leaving.append(self._announced.pop(key[-KEY_BYTES:]))
        for key in changes.present:
            own_key = key[-KEY_BYTES:]
            if own_key not in self._announced and (chunk := self._asked.get(own_key)):
                chunk.key, self._announced[own_key] = key, chunk
                self._announce(chunk)
        self._asked, self._answer = {}, None

    def _announce(self, chunk: _Chunk) -> None:
        event = msgspec.msgpack.decode(chunk.stored, type=BlockStored)
        if shared := sum(each in self._references for each in chunk.block_hashes):
            event.parent_block_hash = event.block_hashes[shared - 1]
            del event.token_ids[: shared * event.block_size]
            for name in "block_hashes", "extra_keys", "lookahead_token_ids":
                del (getattr(event, name, None) or [])[:shared]
        self._references.update(chunk.block_hashes)
        if event.block_hashes:
            self._events.append(event)

    def _withdraw(self, chunk: _Chunk) -> None:
        self._references.subtract(chunk.block_hashes)
        gone = [each for each in chunk.block_hashes if not self._references[each]]
        for each in gone:
            del self._references[each]
        group = self._model.group_numbers[self._group]
        if gone:
            self._events.append(BlockRemoved(gone, medium=_MEDIUM, group_idx=group))

    def _is_full(self, chunk_tokens: int) -> bool:
        chunks = len(self._announced) + len(self._asked) + len(self._doubted)
        if (is_full := chunks * chunk_tokens >= MAX_TOKENS) and not self._has_warned:
            self._has_warned = True
            log.warning("kvshm: routers are told of at most %d cached tokens at a time", MAX_TOKENS)
        return is_full

    def _describe(self, request: manifest.Request, keys: RequestKeys, chunk: int) -> _Chunk:
        model, chunk_tokens = self._model, keys.blocks.chunk_tokens
        block_tokens = model.groups[self._group].block_tokens
        group = model.group_numbers[self._group]
        starts = range(chunk * chunk_tokens, (chunk + 1) * chunk_tokens, block_tokens)

        def hash_before(token: int) -> Any:
            return maybe_convert_block_hash(request.block_hashes[token // model.hash_tokens - 1])

        kind, window = self._manager.kv_cache_event_metadata[group]
        lora = request.lora_request
        event = BlockStored(
            block_hashes=[hash_before(start + block_tokens) for start in starts],
            parent_block_hash=hash_before(starts.start) if chunk else None,
            token_ids=request.all_token_ids[starts.start : starts.stop],
            block_size=block_tokens,
            lora_id=lora.adapter_id if lora else None,
            medium=_MEDIUM,
            lora_name=lora.name if lora else None,
            group_idx=group,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            **probes.hashed_beside_tokens(self._manager.block_pool, request, starts),
        )
        return _Chunk(keys.blocks.namespace, event.block_hashes, msgspec.msgpack.encode(event))
