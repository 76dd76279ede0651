"""The keys of recent prompts, evicted or not, and how many bytes were used since each. No I/O.

As in eviction/history.py, each key belongs to the last prompt that named it, and a walk takes a
step for each run of keys, not for each chunk.
"""

from dataclasses import dataclass

from kvshm.server.cache.eviction.history import shared_chunks
from kvshm.server.cache.keys import entry_key
from kvshm.transport.protocol.messages import KEY_BYTES

_PAGE = 128  # uses that are summed, and forgotten, together
_MAX_PAGES = 1024
_RUN_BYTES = 320  # beside its keys


@dataclass(slots=True, eq=False)
class Run:
    number: int  # of its use
    key_prefix: bytes
    keys: bytes  # what no later use has taken
    chunk_bytes: int
    start: int = 0  # the chunk at which its keys start


Path = list[tuple[Run, int]]  # the runs that some keys pass through, and up to which chunk


class PrefixHistory:
    def __init__(self) -> None:
        self.next_number = 0
        self.size_bytes = 0  # of this record itself
        self._by_first_key: dict[bytes, Run] = {}
        self._runs: list[Run | None] = []  # oldest first
        self._run_bytes: list[int] = []  # what each stands for in a pool
        self._page_bytes: list[int] = []

    def walk(self, key_prefix: bytes, keys: bytes) -> Path:
        path, chunk = [], 0
        while run := self._by_first_key.get(entry_key(key_prefix, keys, chunk)):
            if run.start != chunk:
                break  # keys that are not a chain
            chunk += shared_chunks(run.keys, keys, chunk)
            path.append((run, chunk))
        return path

    def bytes_since(self, run: Run) -> int:
        at = run.number - self.next_number + len(self._runs)
        page = at // _PAGE + 1
        return sum(self._run_bytes[at + 1 : page * _PAGE]) + sum(self._page_bytes[page:])

    def use(self, key_prefix: bytes, keys: bytes, path: Path, chunk_bytes: int) -> None:
        """`path` may go further than `keys`."""
        chunks = len(keys) // KEY_BYTES
        for run, end in path:
            if run.start < chunks:
                self._cut(run, min(end, chunks) - run.start)
        if not len(self._runs) % _PAGE:
            self._page_bytes.append(0)
        run = Run(self.next_number, key_prefix, keys, chunk_bytes)
        self.next_number += 1
        self._runs.append(run)
        self._run_bytes.append(chunks * chunk_bytes)
        self._page_bytes[-1] += chunks * chunk_bytes
        self._by_first_key[key_prefix + keys[:KEY_BYTES]] = run
        self.size_bytes += _RUN_BYTES + len(keys)

    def trim(self, most_bytes: int) -> None:
        while self.size_bytes > most_bytes or len(self._page_bytes) > _MAX_PAGES:
            self._forget_page()

    def _forget_page(self) -> None:
        for run in filter(None, self._runs[:_PAGE]):
            self._cut(run, len(run.keys) // KEY_BYTES)
        del self._runs[:_PAGE], self._run_bytes[:_PAGE], self._page_bytes[0]

    def _cut(self, run: Run, chunks: int) -> None:
        """Take away the head of a run, or all of it."""
        at = run.number - self.next_number + len(self._runs)
        self._run_bytes[at] -= chunks * run.chunk_bytes
        self._page_bytes[at // _PAGE] -= chunks * run.chunk_bytes
        self._by_first_key.pop(run.key_prefix + run.keys[:KEY_BYTES], None)
        self.size_bytes -= chunks * KEY_BYTES
        run.keys, run.start = run.keys[chunks * KEY_BYTES :], run.start + chunks
        if run.keys:
            self._by_first_key[run.key_prefix + run.keys[:KEY_BYTES]] = run
        else:
            self._runs[at] = None
            self.size_bytes -= _RUN_BYTES
