"""Evicts the prompt that is least likely to return soon, for as long as that does as well as LRU.

A prompt *returns* when a later one shares at least half of what is its own, as the next turn of a
conversation does. Entries lie in batches, one for each message that was the last to use them. A
batch waits in the queue of its prompt's grade, and is evicted whole, from its tail.
"""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from kvshm.server.cache.eviction.history import History, Prompt
from kvshm.server.cache.eviction.lru_guard import LruGuard
from kvshm.server.cache.eviction.return_model import GRADES, ReturnModel, kind_of
from kvshm.server.cache.index import Entry, Index, Policy, Stage, Use
from kvshm.server.cache.runs import Path
from kvshm.shm_layout import arena

_PATIENCE = 64  # in prompts: how long a request's next message is waited for

Queue = OrderedDict["_Batch", None]  # oldest first


@dataclass(slots=True, eq=False)
class _Batch:
    """The entries that one message was the last to use. Each has the batch as its `place`."""

    entries: list[Entry]  # heads first; some may have left
    count: int  # of those that have not
    grade: int
    used_at: int
    queue: Queue
    last_common: Entry | None  # the end of what its prompt shares with other conversations


class Adaptive(Policy):
    """Joins the history of prompts, the model of their returns and the guard into one policy."""

    def __init__(self, index: Index) -> None:
        self.history = History(index)
        self.guard = LruGuard()
        self._arena, self._model = index.arena, ReturnModel()
        self._queues: list[Queue] = [OrderedDict() for _ in range(GRADES)]
        self._under_way: Queue = OrderedDict()  # a load or a piece is to come, so these go last
        self._leased: Queue = OrderedDict()  # set aside until the next use
        self._unsearched: Iterator[Entry] = iter(())  # of the entries of those batches
        self._evicting: _Batch | None = None

    def used(self, entries: list[Entry], use: Use | None) -> None:
        grade, queue, last_common = GRADES // 2, self._under_way, None
        if use:
            cached_chunks, cached_bytes = use.cached()
            prompt, arrival = self.history.record(use, cached_chunks, cached_bytes)
            if arrival:
                self._learn(prompt, arrival.path)
                self._keep_score(prompt, cached_chunks - arrival.lru_chunks)
            grade = self._model.grade_of[prompt.kind]
            if use.stage is not Stage.LOOKUP and cached_chunks >= prompt.chunks:
                queue = self._queues[grade]
            if 0 < prompt.common_chunks <= cached_chunks:
                last_common = use.table[0][prompt.common_chunks - 1]
        elif entries and not entries[0].place:
            if entries[0].missing_shards:  # it is to come from L2, so its hit will not be ours
                self.guard.lead_bytes -= arena.total_bytes(entries[0].extents)
            else:  # its retention has ended
                queue = self._queues[grade]
        self._requeue()
        distinct = list(dict.fromkeys(reversed(entries)))
        if distinct:
            now = self.history.now
            self._gather(_Batch(distinct, len(distinct), grade, now, queue, last_common))

    def removed(self, entry: Entry) -> None:
        batch = entry.place
        if batch:
            entry.place = None
            self._shrink(batch, 1)

    def victim(self) -> Entry | None:
        while batch := self._evicting or self._least_worth():
            self._evicting, entry = batch, batch.entries[-1]
            if entry.place is not batch:
                batch.entries.pop()
            elif entry.leases or (entry.first_child and not entry.first_child.place):  # retained
                self._move(batch, self._leased)
            elif entry.first_child:
                self._hand_on(batch, entry.first_child.place)
            elif entry is batch.last_common and not self.guard.is_behind:
                # Others have come for this head, whatever the odds of its last prompt.
                batch.grade, batch.used_at, batch.last_common = GRADES - 1, self.history.now, None
                self._move(batch, self._queues[batch.grade])
            else:
                return entry
        return self._victim_set_aside()

    def _victim_set_aside(self) -> Entry | None:
        """The last resort: an entry that can go, though its batch was set aside for another's sake.

        The search goes on where it stopped, or each eviction would pass the same leased entries.
        """
        victim = next(filter(_can_go, self._unsearched), None)
        if not victim:
            aside = [entry for batch in self._leased for entry in reversed(batch.entries)]
            self._unsearched = iter(aside)
            victim = next(filter(_can_go, self._unsearched), None)
        return victim

    def _learn(self, prompt: Prompt, path: Path[Prompt]) -> None:
        """Decide which earlier prompt a new one is the return of, if any, and tell the model."""
        pause = 0
        known_chunks = prompt.common_chunks = path[-1][1] if path else 0
        for earlier, shared_chunks in path:
            own_chunks = max(1, earlier.chunks - earlier.common_chunks)
            if shared_chunks >= earlier.common_chunks + own_chunks / 2:
                prompt.turn, prompt.common_chunks = earlier.turn + 1, earlier.common_chunks
                pause = prompt.number - earlier.number
                if not earlier.has_returned:
                    earlier.has_returned = True
                    self._model.returned(earlier.number, earlier.kind, pause)
        prompt.kind = kind_of(prompt.turn, prompt.chunks - known_chunks, pause)
        self._model.arrived(prompt.number, prompt.kind)

    def _keep_score(self, prompt: Prompt, gained_chunks: int) -> None:
        """Tell the guard how many chunks more than LRU this prompt has hit."""
        if prompt.first_stage is Stage.STORE:
            return  # nobody has asked for a hit
        was_behind, size = self.guard.is_behind, prompt.chunk_bytes
        self.guard.count(prompt.chunks * size, gained_chunks * size, self._arena.size_bytes)
        if self.guard.is_behind and not was_behind:
            self._model.fade(0.25)  # what it has learned may have been true of other traffic

    def _least_worth(self) -> _Batch | None:
        """The batch to evict from next. While the policy is behind LRU, that is the oldest."""
        queues = [queue for queue in self._queues if queue]
        ends = [next(iter(queue)) for queue in queues]
        if self.guard.is_behind or not queues:
            ends += itertools.islice(self._under_way, 1)
            return min(ends, key=operator.attrgetter("used_at"), default=None)
        # Worth rises until the usual time of a return and then falls, so the least is at an end.
        ends += [next(reversed(queue)) for queue in queues]
        now, worth = self.history.now, self._model.worth
        return min(ends, key=lambda it: (worth(it.grade, now - it.used_at), it.used_at))

    def _gather(self, batch: _Batch) -> None:
        """Take a new batch's entries out of their old ones."""
        places = itertools.groupby(batch.entries, operator.attrgetter("place"))
        taken = [(old, len(list(entries))) for old, entries in places if old]
        for entry in batch.entries:
            entry.place = batch
        batch.queue[batch] = None
        for old, count in taken:
            self._shrink(old, count)

    def _shrink(self, batch: _Batch, count: int) -> None:
        batch.count -= count
        if not batch.count:
            del batch.queue[batch]
            if batch is self._evicting:
                self._evicting = None
        elif len(batch.entries) > 2 * batch.count + 16:
            batch.entries = [entry for entry in batch.entries if entry.place is batch]

    def _hand_on(self, batch: _Batch, heir: _Batch) -> None:
        """The rest of a batch is the head of another, and so stays for as long as that does."""
        if heir is batch:  # entries from L2, or keys that are no chain, have upset the order
            batch.entries.insert(0, batch.entries.pop())
            return
        rest = [entry for entry in batch.entries if entry.place is batch]
        for entry in rest:
            entry.place = heir
        heir.entries[:0] = rest
        heir.count += batch.count
        self._shrink(batch, batch.count)

    def _move(self, batch: _Batch, queue: Queue) -> None:
        del batch.queue[batch]
        batch.queue = queue
        queue[batch] = None
        if batch is self._evicting:
            self._evicting = None

    def _requeue(self) -> None:
        """Put back the batches that were set aside, and those whose next message has not come."""
        now = self.history.now
        self._unsearched = iter(())
        while self._leased:
            batch = next(iter(self._leased))
            batch.used_at = now  # in use, so recently used
            self._move(batch, self._queues[batch.grade])
        while self._under_way:
            batch = next(iter(self._under_way))
            if batch.used_at >= now - _PATIENCE:
                break
            self._move(batch, self._queues[batch.grade])


def _can_go(entry: Entry) -> bool:
    """Whether an entry may be evicted. One without a batch has been removed, or is retained."""
    return bool(entry.place) and not entry.leases and not entry.first_child
