"""A file of records that is right whenever its one writer is killed, and that shows any damage.

    file:  | header, 4096 bytes | cell | cell | ...

    cell:  0      8       16                     last 8
           | seal | stamp | the record's bytes   | next cell, if they go on |

A record exists while the seal of its first cell holds its length and checksum. That word is stored
last and taken back first, in one instruction each, so no record is ever half there. All other cells
have the seal FREE, which is not zero: a cell that was wiped must not pass for an empty one.

The stamp is a number of the writer's. It is outside the checksum, so that it is cheap to change.
"""

import errno
import mmap
import os
import struct
from zlib import crc32

from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.segment import HEADER_BYTES, MAGIC, Kind

VERSION = 1  # of all that a kept pool leaves; users' pools of this version must always open
FREE = int.from_bytes(b"kvshfree", "little")
CELL_BYTES = {Kind.ENTRIES: 128, Kind.LEASES: 1024}
GROWTH_BYTES = 64 << 10
SPARE_BYTES = 64 << 10  # of /dev/shm that records leave free, so that the next server can start

_HEADER = struct.Struct("<8sIIQQ")
_POOL_BYTES_WORD = 3
_LENGTH_WORD = 4  # of the header: the file has been at least this long


class Unusable(Error):
    """Why a kept pool cannot be adopted."""


class Records:
    """An open file of records. A record goes by its *place*: its first cell's offset, in words."""

    def __init__(self, fd: int, kind: Kind, pool_id: int, pool_bytes: int) -> None:
        """Open and check the file. Call `scan` before writing, as that finds the free cells."""
        header = os.pread(fd, HEADER_BYTES, 0)
        if len(header) < HEADER_BYTES or not header.startswith(MAGIC):
            raise Unusable("its records have no header")
        _, version, *found, _ = _HEADER.unpack_from(header)
        if version != VERSION:
            raise Unusable(f"its records have version {version}, and this release reads {VERSION}")
        if found != [kind, pool_id]:
            raise Unusable("its records do not match it")
        self._fd, self._cell_bytes = fd, CELL_BYTES[kind]
        self._room_bytes = self._cell_bytes - 16
        self._fill_cell = struct.Struct(f"<Q{self._room_bytes}s").pack_into
        self._free: list[int] = []
        self._rest: dict[int, list[int]] = {}  # the later cells of long records
        size_bytes = os.fstat(fd).st_size // self._cell_bytes * self._cell_bytes
        if size_bytes < memoryview(header).cast("Q")[_LENGTH_WORD]:
            size_bytes += os.pwrite(fd, bytes(self._cell_bytes), size_bytes)  # damage that shows
        self._bytes = mmap.mmap(fd, size_bytes)
        self.words = memoryview(self._bytes).cast("Q")  # a stamp is at its record's place + 1
        self.words[_LENGTH_WORD] = size_bytes
        self.note_pool_size(pool_bytes)

    @staticmethod
    def begin(fd: int, kind: Kind, pool_id: int, pool_bytes: int) -> None:
        """Write the header of a new, empty file."""
        header = _HEADER.pack(MAGIC, VERSION, kind, pool_id, pool_bytes)
        os.pwrite(fd, header.ljust(HEADER_BYTES, b"\0"), 0)

    def note_pool_size(self, pool_bytes: int) -> None:
        """The pool's own header is what counts. Release 0.2.0 wants this one to agree with it."""
        self.words[_POOL_BYTES_WORD] = pool_bytes

    def scan(self) -> tuple[dict[int, bytes], list[int]]:
        """The sound records, and the damaged cells. Those stay as they are until erased."""
        words, records, damaged = self.words, {}, []
        self._free, self._rest = [], {}
        places = range(HEADER_BYTES // 8, len(words), self._cell_bytes // 8)
        for place in places:
            if words[place] == FREE:
                self._free.append(place)
            elif (record := self._read(place, places)) is None:
                damaged.append(place)
            else:
                records[place] = record
        later = {place for rest in self._rest.values() for place in rest}
        self._free = [place for place in reversed(self._free) if place not in later]
        damaged = [place for place in damaged if place not in later]
        return records, damaged

    def write(self, record: bytes) -> int:
        """Write a record and return its place, or raise OSError if there is no room for it."""
        place, seal = self.draft(record, stamp=0)
        self.words[place] = seal
        return place

    def draft(self, record: bytes, stamp: int) -> tuple[int, int]:
        """Write a record, and return its place and its seal. It exists once the seal is there."""
        size = len(record)
        if size > self._room_bytes:
            place = self._spread(record)
            self.words[place + 1] = stamp
        else:
            if not self._free:
                self.grow()
            place = self._free.pop()
            self._fill_cell(self._bytes, 8 * place + 8, stamp, record)
        return place, size << 32 | crc32(record, place)

    def erase(self, place: int) -> None:
        self.words[place] = FREE
        self._free.append(place)
        if place in self._rest:
            self._free += self._rest.pop(place)

    def grow(self) -> None:
        """Add free cells. It writes them, so that no cell lacks a seal and no page is missing."""
        disk = os.fstatvfs(self._fd)
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < GROWTH_BYTES + SPARE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        start = len(self._bytes)
        cell = FREE.to_bytes(8, "little").ljust(self._cell_bytes, b"\0")
        end = start + os.pwrite(self._fd, cell * (GROWTH_BYTES // self._cell_bytes), start)
        self.words.release()
        try:
            self._bytes.resize(end)
        finally:
            self.words = memoryview(self._bytes).cast("Q")
        self.words[_LENGTH_WORD] = end
        self._free += reversed(range(start // 8, end // 8, self._cell_bytes // 8))

    def _spread(self, record: bytes) -> int:
        part_bytes = self._room_bytes - 8
        starts = range(0, len(record), part_bytes)
        while len(self._free) < len(starts):
            self.grow()
        places = [self._free.pop() for _ in starts]
        for start, place, following in zip(starts, places, [*places[1:], 0], strict=True):
            part = record[start : start + part_bytes]
            self._fill_cell(self._bytes, 8 * place + 8, 0, part)
            self.words[place + self._cell_bytes // 8 - 1] = following
        self._rest[places[0]] = places[1:]
        return places[0]

    def _read(self, place: int, places: range) -> bytes | None:
        seal = self.words[place]
        size, checksum = seal >> 32, seal & 0xFFFFFFFF
        if size <= self._room_bytes:
            record = self._bytes[8 * place + 16 : 8 * place + 16 + size]
            return record if size and crc32(record, place) == checksum else None
        part_bytes, cells = self._room_bytes - 8, {place: None}
        while len(cells) * part_bytes < size:
            following = self.words[next(reversed(cells)) + self._cell_bytes // 8 - 1]
            if following not in places or following in cells:
                return None
            cells[following] = None
        parts = (self._bytes[8 * it + 16 : 8 * it + 16 + part_bytes] for it in cells)
        record = b"".join(parts)[:size]
        if crc32(record, place) != checksum:
            return None
        self._rest[place] = list(cells)[1:]
        return record
