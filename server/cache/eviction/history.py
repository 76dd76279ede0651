"""The keys of recent prompts, evicted or not, and which of them LRU would hold. No I/O.

Each key belongs to the last prompt that named it. A key stands for its whole prefix, so what a
prompt has left is one run at its tail, and a walk takes a step for each run, not for each chunk:

    prompt 1    a b c d e        d e
    prompt 2    a b c f      ->  b c f
    prompt 3    a g              a g
"""

import bisect
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from kvshm.server.cache.index import Index, Stage, Use
from kvshm.server.cache.keys import entry_key
from kvshm.transport.protocol.messages import KEY_BYTES

BASE_BYTES = 16 << 20
BYTES_PER_ENTRY = 64  # more, for each entry in L1
_PROMPT_BYTES = 512  # beside its keys


@dataclass(slots=True, eq=False)
class Prompt:
    """One request, however many messages it takes."""

    number: int
    first_stage: Stage
    chunks: int
    key_prefix: bytes
    keys: bytes  # its run, empty once it is forgotten
    start: int = 0  # the chunk at which that starts
    lru_end: int = 0  # LRU would hold the run up to this chunk
    chunk_bytes: int = 0
    lru_bytes: int = 0
    # What the policy has made of it:
    kind: int = 0
    turn: int = 0
    common_chunks: int = 0  # shared with other conversations, as a system prompt is
    has_returned: bool = False


Path = list[tuple[Prompt, int]]  # the runs that some keys pass through, and up to which chunk


class Arrival(NamedTuple):
    """What the history knew of a new prompt."""

    path: Path
    lru_chunks: int  # LRU's hit


class History:
    def __init__(self, index: Index) -> None:
        self.now = 0  # in prompts
        self.size_bytes = 0
        self._index = index
        self._runs: dict[bytes, Prompt] = {}  # by first key
        self._in_lru: OrderedDict[Prompt, None] = OrderedDict()  # least recently used first
        self._past_lru: OrderedDict[Prompt, None] = OrderedDict()
        self._lru_bytes = 0

    def record(
        self, use: Use, cached_chunks: int, cached_bytes: int
    ) -> tuple[Prompt, Arrival | None]:
        """The request that a message is part of, and its arrival if this is the first."""
        path, arrival = self._walk(use), None
        if not (prompt := self._joined(use, path)):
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

    def _walk(self, use: Use) -> Path:
        path, chunk = [], 0
        while run := self._runs.get(entry_key(use.key_prefix, use.keys, chunk)):
            if run.start != chunk:
                break  # keys that are not a chain
            chunk += shared_chunks(run.keys, use.keys, chunk)
            path.append((run, chunk))
        return path

    def _joined(self, use: Use, path: Path) -> Prompt | None:
        """No message names its request, so this is a guess. A wrong one only blurs the lesson."""
        if not path:
            return None
        prompt, end = path[-1]
        if not (rest := use.keys[end * KEY_BYTES :]):
            is_early_piece = end < use.prompt_chunks  # a later one will tell what it adds
            is_later = use.repeated or use.stage > prompt.first_stage
            return prompt if is_early_piece or is_later else None
        # A lookup leaves out the prompt's last token, and so it may be a chunk short.
        is_next_piece = use.stage is Stage.STORE and use.prompt_chunks <= prompt.chunks + 1
        if not is_next_piece or (end - prompt.start) * KEY_BYTES < len(prompt.keys):
            return None
        prompt.keys += rest
        self.size_bytes += len(rest)
        path[-1] = prompt, len(use.keys) // KEY_BYTES
        return prompt

    def _begin(self, use: Use, path: Path) -> tuple[Prompt, Arrival]:
        self.now += 1
        prompt = Prompt(self.now, use.stage, use.prompt_chunks, use.key_prefix, use.keys)
        for run, end in path:
            if prompt.lru_end == run.start < run.lru_end:
                prompt.lru_end, prompt.chunk_bytes = min(end, run.lru_end), run.chunk_bytes
            self._cut(run, end - run.start)
        self._enter(prompt)
        return prompt, Arrival(path, prompt.lru_end)

    def _enter(self, run: Prompt) -> None:
        self._runs[run.key_prefix + run.keys[:KEY_BYTES]] = run
        self.size_bytes += _PROMPT_BYTES + len(run.keys)

    def _cut(self, run: Prompt, chunks: int) -> None:
        """Take away the head of a run, or all of it."""
        self._runs.pop(run.key_prefix + run.keys[:KEY_BYTES], None)
        self.size_bytes -= _PROMPT_BYTES + len(run.keys)
        run.keys = run.keys[chunks * KEY_BYTES :]
        run.start += chunks
        self._weigh(run)
        if run.keys:
            self._enter(run)
        else:
            self._in_lru.pop(run, None)
            self._past_lru.pop(run, None)

    def _weigh(self, run: Prompt) -> None:
        chunks = run.lru_end - run.start
        size_bytes = chunks * run.chunk_bytes if chunks > 0 and run.keys else 0
        self._lru_bytes += size_bytes - run.lru_bytes
        run.lru_bytes = size_bytes

    def _trim(self) -> None:
        pool = self._index.arena  # LRU gets the bytes in use, so that a clear empties it too
        while (excess_bytes := self._lru_bytes - pool.used_bytes) > 0:
            oldest = next(iter(self._in_lru))
            oldest.lru_end += -excess_bytes // max(1, oldest.chunk_bytes)
            self._weigh(oldest)
            if not oldest.lru_bytes:
                del self._in_lru[oldest]
                self._past_lru[oldest] = None
        while self.size_bytes > BASE_BYTES + BYTES_PER_ENTRY * len(self._index.entries):
            oldest = next(iter(self._past_lru or self._in_lru))
            self._cut(oldest, len(oldest.keys) // KEY_BYTES)


def shared_chunks(run: bytes, keys: bytes, start: int) -> int:
    """How many keys of a run match from `start` on. Chained keys differ for good once they do."""
    offset = start * KEY_BYTES
    if keys.startswith(run, offset):
        return len(run) // KEY_BYTES

    def differs(at: int) -> bool:
        return not keys.startswith(run[at : at + KEY_BYTES], offset + at)

    return bisect.bisect_left(range(0, len(run), KEY_BYTES), True, lo=1, key=differs)
