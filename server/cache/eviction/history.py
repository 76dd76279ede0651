"""The adaptive policy's memory of recent prompts, and of which ones LRU would hold. No I/O."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from kvshm.server.cache.index import Index, Stage, Use
from kvshm.server.cache.runs import BASE_BYTES, BYTES_PER_ENTRY, Path, Run, Runs
from kvshm.transport.protocol.messages import KEY_BYTES

_PROMPT_BYTES = 512  # of memory, beside its keys


@dataclass(slots=True, eq=False, kw_only=True)
class Prompt(Run):
    """One request of an engine's, however many messages it takes."""

    first_stage: Stage
    chunks: int
    lru_end: int = 0  # LRU would hold the run up to this chunk
    lru_bytes: int = 0
    # What the policy has made of it:
    kind: int = 0
    turn: int = 0
    common_chunks: int = 0  # shared with other conversations, as a system prompt is
    has_returned: bool = False


class Arrival(NamedTuple):
    """What the history knew of a new prompt."""

    path: Path[Prompt]
    lru_chunks: int  # LRU's hit


class History:
    """Groups messages into prompts, and plays LRU beside the real policy on their keys alone."""

    def __init__(self, index: Index) -> None:
        self.now = 0  # in prompts
        self._index = index
        self._runs = Runs[Prompt](_PROMPT_BYTES)
        self._in_lru: OrderedDict[Prompt, None] = OrderedDict()  # least recently used first
        self._past_lru: OrderedDict[Prompt, None] = OrderedDict()
        self._lru_bytes = 0

    def record(
        self, use: Use, cached_chunks: int, cached_bytes: int
    ) -> tuple[Prompt, Arrival | None]:
        """Return the prompt that a message is part of, and its arrival if this is its first
        message.
        """
        path = self._runs.walk(use.key_prefix, use.keys)
        prompt, arrival = self._joined(use, path), None
        if not prompt:
            prompt, arrival = self._begin(use, path)
            path = [(prompt, cached_chunks)]
        for run, end in reversed(path):
            if cached_chunks:
                run.lru_end = max(run.lru_end, min(end, cached_chunks))
                run.chunk_bytes = cached_bytes // cached_chunks
            self._weigh(run)
            self._past_lru.pop(run, None)
            self._in_lru[run] = None
            self._in_lru.move_to_end(run)
        self._trim()
        return prompt, arrival

    def _joined(self, use: Use, path: Path[Prompt]) -> Prompt | None:
        """Find the earlier prompt that this message continues, if any.

        No message names its request, so this is a guess. A wrong one only blurs what the policy
        learns.
        """
        if not path:
            return None
        prompt, end = path[-1]
        rest = use.keys[end * KEY_BYTES :]
        if not rest:
            is_early_piece = end < use.prompt_chunks  # a later one will tell what it adds
            is_later = use.repeated or use.stage > prompt.first_stage
            return prompt if is_early_piece or is_later else None
        # A lookup leaves out the prompt's last token, and so it may be a chunk short.
        is_next_piece = use.stage is Stage.STORE and use.prompt_chunks <= prompt.chunks + 1
        if not is_next_piece or (end - prompt.start) * KEY_BYTES < len(prompt.keys):
            return None
        self._runs.extend(prompt, rest)
        path[-1] = prompt, len(use.keys) // KEY_BYTES
        return prompt

    def _begin(self, use: Use, path: Path[Prompt]) -> tuple[Prompt, Arrival]:
        self.now += 1
        prompt = Prompt(
            number=self.now,
            key_prefix=use.key_prefix,
            keys=use.keys,
            first_stage=use.stage,
            chunks=use.prompt_chunks,
        )
        for run, end in path:
            if prompt.lru_end == run.start < run.lru_end:
                prompt.lru_end, prompt.chunk_bytes = min(end, run.lru_end), run.chunk_bytes
            self._cut(run, end - run.start)
        self._runs.add(prompt)
        return prompt, Arrival(path, prompt.lru_end)

    def _cut(self, run: Prompt, chunks: int) -> None:
        self._runs.cut(run, chunks)
        self._weigh(run)
        if not run.keys:
            self._in_lru.pop(run, None)
            self._past_lru.pop(run, None)

    def _weigh(self, run: Prompt) -> None:
        """Bring up to date how many bytes LRU would spend on a run."""
        chunks = run.lru_end - run.start
        size_bytes = chunks * run.chunk_bytes if chunks > 0 and run.keys else 0
        self._lru_bytes += size_bytes - run.lru_bytes
        run.lru_bytes = size_bytes

    def _trim(self) -> None:
        """Evict what LRU would have evicted, and forget the oldest prompts to bound memory."""
        pool = self._index.arena  # LRU gets the bytes in use, so that a clear empties it too
        while (excess_bytes := self._lru_bytes - pool.used_bytes) > 0:
            oldest = next(iter(self._in_lru))
            oldest.lru_end -= math.ceil(excess_bytes / max(1, oldest.chunk_bytes))
            self._weigh(oldest)
            if not oldest.lru_bytes:
                del self._in_lru[oldest]
                self._past_lru[oldest] = None
        while self._runs.size_bytes > BASE_BYTES + BYTES_PER_ENTRY * len(self._index.entries):
            oldest = next(iter(self._past_lru or self._in_lru))
            self._cut(oldest, oldest.chunks_left)
