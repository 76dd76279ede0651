"""For each recent prompt, how many bytes of L1 have been used since. No I/O.

That distance is the size of the smallest pool in which LRU would still hold the prompt.
"""

from kvshm.server.cache.runs import Path, Run, Runs
from kvshm.transport.protocol.messages import KEY_BYTES

_PAGE = 128  # uses that are summed, and forgotten, together
_MAX_PAGES = 1024
_RUN_BYTES = 320  # of memory, beside its keys


class PrefixHistory:
    """Keeps prompts in their order of use, with sums that make a distance quick to add up."""

    def __init__(self) -> None:
        self.next_number = 0
        self.runs = Runs[Run](_RUN_BYTES)
        self._in_order: list[Run | None] = []  # one for each use, oldest first
        self._run_bytes: list[int] = []  # what each of those stands for in a pool
        self._page_bytes: list[int] = []  # and their sums by page

    def bytes_since(self, run: Run) -> int:
        at = self._place_of(run)
        page = at // _PAGE + 1
        return sum(self._run_bytes[at + 1 : page * _PAGE]) + sum(self._page_bytes[page:])

    def use(self, key_prefix: bytes, keys: bytes, path: Path[Run], chunk_bytes: int) -> None:
        """Make a prefix the most recently used. `path` is its walk, and may go further."""
        chunks = len(keys) // KEY_BYTES
        for run, end in path:
            if run.start < chunks:
                self._cut(run, min(end, chunks) - run.start)
        if not len(self._in_order) % _PAGE:
            self._page_bytes.append(0)
        run = Run(
            number=self.next_number, key_prefix=key_prefix, keys=keys, chunk_bytes=chunk_bytes
        )
        self.next_number += 1
        self.runs.add(run)
        self._in_order.append(run)
        self._run_bytes.append(chunks * chunk_bytes)
        self._page_bytes[-1] += chunks * chunk_bytes

    def trim(self, most_bytes: int) -> None:
        """Forget the oldest uses, until this record takes no more memory than that."""
        while self.runs.size_bytes > most_bytes or len(self._page_bytes) > _MAX_PAGES:
            for run in filter(None, self._in_order[:_PAGE]):
                self._cut(run, run.chunks_left)
            del self._in_order[:_PAGE], self._run_bytes[:_PAGE], self._page_bytes[0]

    def _cut(self, run: Run, chunks: int) -> None:
        at = self._place_of(run)
        self._run_bytes[at] -= chunks * run.chunk_bytes
        self._page_bytes[at // _PAGE] -= chunks * run.chunk_bytes
        self.runs.cut(run, chunks)
        if not run.keys:
            self._in_order[at] = None

    def _place_of(self, run: Run) -> int:
        return run.number - self.next_number + len(self._in_order)
