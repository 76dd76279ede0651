"""Gives a kept pool another size, before its server serves. The pool stays the same file.

To grow, the file gets longer and its header says so. To shrink, the entries that are to stay leave
the *tail*, which is the part past the new size, and the tail's pages are freed:

    0                                new size                          old size
    | stays | dropped | leased | stays | moves | dropped | leased | moves |
              ^--------------------------'

    1. Erase the records of the entries that do not fit, having noted where that cuts a retention.
    2. Copy the others' parts from the tail to space that has neither an entry nor a lease.
    3. Replace the records of the entries that have moved.
    4. Write the new size into the header.
    5. Free the tail's pages, but for those under a lease (`lease_records.py`).

No step writes to bytes that a record names, so the server may be killed anywhere. A client of an
earlier server still finds its leased bytes where they were, since a move is a copy.
"""

import contextlib
import time
from collections.abc import Iterable

import numpy as np

from kvshm.server.keep.recovery import Recovered, gaps, runs
from kvshm.shm_layout import arena
from kvshm.shm_layout.kept import EntryRecord, OwnedFiles, RetentionRecord, encode
from kvshm.shm_layout.pool import SLICE_BYTES
from kvshm.transport.copy import host_copy
from kvshm.transport.copy.plan import Ints, Pieces, Span, pair


def resize(files: OwnedFiles, found: Recovered, size_bytes: int, retained_share: float) -> None:
    """Change the files. `found` is out of date afterwards, but for its `opened`."""
    opened = found.opened
    # First, as it is the last thing that can refuse the start.
    pool = files.map(max(size_bytes, opened.ready_bytes))
    if size_bytes < opened.ready_bytes:
        ranking = _ranking(found, int(retained_share * size_bytes))
        staying = _choose(found, ranking, size_bytes)
        _note_cut_retentions(found, ranking, staying)
        for place in found.stored.keys() - staying.keys():
            opened.entries.erase(place)
        _empty_tail(found, staying, size_bytes, Span(pool.address, opened.ready_bytes))
    # Space that is not ready yet is handed out whole as it becomes so. No lease may lie in it.
    _, leased_ends = found.leased_runs()
    reached_bytes = int(leased_ends.max(initial=opened.ready_bytes))
    whole_slices = -(-reached_bytes // SLICE_BYTES) * SLICE_BYTES
    files.set_size(opened, size_bytes, ready_bytes=min(whole_slices, size_bytes))


def _choose(found: Recovered, ranking: list[int], size_bytes: int) -> dict[int, EntryRecord]:
    """The entries that fit, by place. One stays only with its parent."""
    unleased = gaps(*found.leased_runs(), 0, size_bytes)
    room_bytes = int((unleased[1] - unleased[0]).sum())
    needs = _needed_bytes(found, unleased, size_bytes)
    staying, keys = {}, {b""}
    for place in ranking:
        record = found.stored[place]
        if record.parent_key in keys and needs[place] <= room_bytes:
            room_bytes -= needs[place]
            staying[place] = record
            keys.add(record.key)
    return staying


def _needed_bytes(found: Recovered, unleased: tuple[Ints, Ints], size_bytes: int) -> dict[int, int]:
    """How much unleased space each entry takes if it stays. What is leased is taken either way."""
    # The space that counts is the unleased part of the new pool, and the tail, which must move.
    starts = np.append(unleased[0], size_bytes)
    sizes = np.append(unleased[1], found.opened.ready_bytes) - starts
    before = sizes.cumsum() - sizes

    def counted_up_to(offsets: Ints) -> Ints:
        run = (starts.searchsorted(offsets, "right") - 1).clip(0)
        counted: Ints = before[run] + (offsets - starts[run]).clip(0, sizes[run])
        return counted

    needs = np.zeros(len(found.stored), np.int64)
    np.add.at(needs, found.owners, counted_up_to(found.ends) - counted_up_to(found.starts))
    return dict(zip(found.stored, needs.tolist(), strict=True))


def _ranking(found: Recovered, retained_bytes: int) -> list[int]:
    """The entries' places, in the order in which they get room, each after its parent.

    Retained prompts come first, as far as their share allows, and then the most recently used.
    """
    stored, words = found.stored, found.opened.entries.words
    place_of = {record.key: place for place, record in stored.items()}
    ranking: dict[int, None] = {}

    def with_unranked_ancestors(keys: Iterable[bytes]) -> dict[int, None]:
        heads_first: dict[int, None] = {}
        for key in keys:
            chain: dict[int, None] = {}
            place = place_of.get(key)
            while place and not (place in ranking or place in heads_first or place in chain):
                chain[place] = None
                place = place_of.get(stored[place].parent_key)
            heads_first.update(dict.fromkeys(reversed(chain)))
        return heads_first

    for retention in sorted(_retentions(found), key=lambda it: -it.ends_at):
        if retention.ends_at <= time.time() or retained_bytes < 0:
            break
        for place in with_unranked_ancestors(reversed(retention.keys)):
            retained_bytes -= arena.total_bytes(stored[place].extents)
            if retained_bytes >= 0:
                ranking[place] = None
    newest_first = sorted(stored, key=lambda place: -words[place + 1])
    return list(ranking | with_unranked_ancestors(stored[place].key for place in newest_first))


def _note_cut_retentions(
    found: Recovered, ranking: list[int], staying: dict[int, EntryRecord]
) -> None:
    """Give each retention that is about to lose an entry a second record, for what stays of it.

    A record names only a few entries, near the prompt's end. Records of one name add up.
    """
    # For each entry that goes, this has its nearest ancestor that stays.
    last_staying: dict[bytes, bytes] = {}
    for place in ranking:
        if place not in staying:
            record = found.stored[place]
            last_staying[record.key] = last_staying.get(record.parent_key, record.parent_key)
    for it in _retentions(found):
        if keys := [key for key in dict.fromkeys(map(last_staying.get, it.keys)) if key]:
            with contextlib.suppress(OSError):  # its chunks stay all the same
                found.opened.entries.write(encode(RetentionRecord(it.name, it.ends_at, keys)))


def _retentions(found: Recovered) -> list[RetentionRecord]:
    return [it for it in found.annotations.values() if isinstance(it, RetentionRecord)]


def _empty_tail(
    found: Recovered, staying: dict[int, EntryRecord], size_bytes: int, pool: Span
) -> None:
    """Copy what the staying entries have in the tail to free space, and record where it is now."""
    leased = [lease.extents for lease in found.leases.values()]
    taken = runs([record.extents for record in staying.values()] + leased)
    free = arena.Arena()
    for start, end in zip(*(it.tolist() for it in gaps(*taken, 0, size_bytes)), strict=True):
        free.free(arena.EXTENT.pack(start, end - start))

    sources, destinations, moved = [], [], {}
    for place, record in staying.items():
        extents = b""
        for start, size in arena.EXTENT.iter_unpack(record.extents):
            inside = min(size, max(0, size_bytes - start))
            if inside:
                extents += arena.EXTENT.pack(start, inside)
            if inside < size:
                sources.append(arena.EXTENT.pack(start + inside, size - inside))
                destinations.append(free.allocate(size - inside))
                extents += destinations[-1]
        if extents != record.extents:
            moved[place] = EntryRecord(record.key, record.parent_key, extents)
    if not moved:
        return

    host_copy.start_helpers()
    sides = (Pieces.from_extents(b"".join(side), pool) for side in (destinations, sources))
    host_copy.submit(pair(*sides))()

    file = found.opened.entries
    for place, record in moved.items():
        stamp, encoded = file.words[place + 1], encode(record)
        file.erase(place)  # first, as two records of one key would spoil the whole pool
        with contextlib.suppress(OSError):  # a longer record found no room, and its entry is lost
            new_place, seal = file.draft(encoded, stamp)
            file.words[new_place] = seal
