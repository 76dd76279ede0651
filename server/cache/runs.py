"""Remembers the keys of recent prompts, evicted or not, in little memory. No I/O.

Each key belongs to the last prompt that named it. A key stands for its whole prefix, so what is
left to a prompt is one *run* of keys at its tail:

    prompt 1    a b c d e        d e
    prompt 2    a b c f      ->  b c f
    prompt 3    a g              a g

A walk along a new prompt then takes a step for each run, not for each chunk. The adaptive policy
and the analysis of misses each keep such a record, with facts of their own on each run.
"""

import bisect
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvshm.server.cache.keys import entry_key
from kvshm.transport.protocol.messages import KEY_BYTES

# The most memory for one such record: so much, and so much more for each entry in L1.
BASE_BYTES = 16 << 20
BYTES_PER_ENTRY = 64


@dataclass(slots=True, eq=False, kw_only=True)
class Run:
    """What is left of one prompt's keys."""

    number: int  # of its prompt, in the order of their arrival
    key_prefix: bytes  # of the first group, which stands for the namespace
    keys: bytes  # those that no later prompt has taken; empty once it is forgotten
    start: int = 0  # the chunk at which they start
    chunk_bytes: int = 0  # what one of its chunks takes in L1

    @property
    def chunks_left(self) -> int:
        return len(self.keys) // KEY_BYTES

    @property
    def first_key(self) -> bytes:
        return self.key_prefix + self.keys[:KEY_BYTES]


R = TypeVar("R", bound=Run)
Path = list[tuple[R, int]]  # the runs that some keys pass through, and up to which chunk


class Runs(Generic[R]):
    """The runs by their first key, and how much memory they take."""

    def __init__(self, overhead_bytes: int) -> None:
        """`overhead_bytes` is the memory that a run takes beside its keys."""
        self.size_bytes = 0
        self._overhead_bytes = overhead_bytes
        self._by_first_key: dict[bytes, R] = {}

    def __len__(self) -> int:
        return len(self._by_first_key)

    def walk(self, key_prefix: bytes, keys: bytes) -> Path[R]:
        """Follow a prompt from its start, for as far as its keys are remembered."""
        path, chunk = [], 0
        while run := self._by_first_key.get(entry_key(key_prefix, keys, chunk)):
            if run.start != chunk:
                break  # keys that are not a chain
            chunk += _shared_chunks(run.keys, keys, chunk)
            path.append((run, chunk))
        return path

    def add(self, run: R) -> None:
        """Remember a run, whose keys the caller has cut from any earlier ones."""
        self._by_first_key[run.first_key] = run
        self.size_bytes += self._overhead_bytes + len(run.keys)

    def extend(self, run: R, keys: bytes) -> None:
        run.keys += keys
        self.size_bytes += len(keys)

    def cut(self, run: R, chunks: int) -> None:
        """Take away the head of a run, or all of it."""
        self._by_first_key.pop(run.first_key, None)
        self.size_bytes -= self._overhead_bytes + len(run.keys)
        run.keys = run.keys[chunks * KEY_BYTES :]
        run.start += chunks
        if run.keys:
            self.add(run)


def _shared_chunks(run: bytes, keys: bytes, start: int) -> int:
    """How many keys of a run match from `start` on. Chained keys differ for good once they do."""
    offset = start * KEY_BYTES
    if keys.startswith(run, offset):
        return len(run) // KEY_BYTES

    def differs(at: int) -> bool:
        return not keys.startswith(run[at : at + KEY_BYTES], offset + at)

    return bisect.bisect_left(range(0, len(run), KEY_BYTES), True, lo=1, key=differs)
