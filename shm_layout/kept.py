"""The files of a pool that outlives its server, and what their records say.

    kvshm-kept-NAME.l1          the pool
    kvshm-kept-NAME.entries     a record for each whole entry; the name's server locks byte 0
    kvshm-kept-NAME.holds       a record for each lease whose space another process may touch
    kvshm-kept-NAME.EPOCH.key   the key of each epoch that a lease may belong to, for its locks

The pool and the keys are second names of an epoch's own segments. So clients need not know that a
pool is kept, and whoever reclaims a dead epoch's names takes nothing away.
"""

import contextlib
import os
import re
import secrets
import struct
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, msgpack

from kvshm.shm_layout import key, segment
from kvshm.shm_layout.errors import Error
from kvshm.shm_layout.pool import SLICE_BYTES, Pool
from kvshm.shm_layout.records import Records, Unusable
from kvshm.shm_layout.segment import HEADER_BYTES, Kind

EVERY_SESSION = 0

_FILE = re.compile(r"kvshm-kept-(.+)\.(?:l1|entries|holds|([0-9a-f]{16})\.key)")
_POOL_HEADER = struct.Struct("<16xQ40xQQ")  # epoch, ready_bytes, id
_SIZES, _SIZES_OFFSET = struct.Struct("<Q32xQ"), 24  # the size, and ready_bytes
_ID_OFFSET = 72
_HANDOVER_WAIT_S = 2.0  # a process with a large pool takes a while to end


class Record(Struct, array_like=True, gc=False):
    """A MessagePack array that starts with its tag. Readers skip fields that they do not know."""


class EntryRecord(Record, tag=0):
    """A whole entry, and where its bytes are."""

    key: bytes
    parent_key: bytes  # or empty
    extents: bytes


class LeaseRecord(Record, tag=1):
    """Space that a client or its DMA may touch."""

    epoch: int
    session: int  # the byte of that epoch's key whose lock ends the lease
    dma: bool  # writes may land for a while after that
    extents: bytes


class SettingsRecord(Record, tag=2):
    chunk_tokens: int


class LabelRecord(Record, tag=3):
    namespace: bytes  # the start of its entries' keys
    label: str


class RetentionRecord(Record, tag=4):
    """A retention, which covers the entries of these keys and all of their ancestors."""

    name: str
    ends_at: float  # in seconds since 1970
    keys: list[bytes]


Annotation = SettingsRecord | LabelRecord | RetentionRecord
encode = msgpack.Encoder().encode


@dataclass
class Opened:
    """A kept pool's files, opened, with their headers checked."""

    size_bytes: int
    ready_bytes: int
    file_bytes: int  # of payload: the largest size that the pool has had
    entries: Records
    leases: Records
    keys: dict[int, key.KeySegment]  # by epoch

    @property
    def leasable_bytes(self) -> int:
        """How far a lease can reach. It may be from before the pool shrank."""
        return self.file_bytes if self.ready_bytes == self.size_bytes else self.ready_bytes


class _PoolHeader(NamedTuple):
    size_bytes: int
    ready_bytes: int
    file_bytes: int
    pool_id: int


class Files:
    """The paths of the kept pool that has a given name."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.pool, self.entries, self.leases = map(self._path, ("l1", "entries", "holds"))

    @classmethod
    def every(cls) -> list["Files"]:
        matches = filter(None, map(_FILE.fullmatch, os.listdir(segment.DIRECTORY)))
        return [cls(name) for name in sorted({match[1] for match in matches})]

    def key(self, epoch: int) -> Path:
        return self._path(f"{epoch:016x}.key")

    def epochs(self) -> list[int]:
        matches = filter(None, map(_FILE.fullmatch, os.listdir(segment.DIRECTORY)))
        return [int(match[2], 16) for match in matches if match[1] == self.name and match[2]]

    def taken_bytes(self) -> int:
        """How much memory the pool's payload takes now."""
        try:
            return max(0, self.pool.stat().st_blocks * 512 - HEADER_BYTES)
        except FileNotFoundError:
            return 0

    def is_claimed(self) -> bool:
        with contextlib.suppress(FileNotFoundError), open(self.entries, "rb") as file:
            return key.is_locked(file.fileno(), key.SERVER)
        return False

    def _path(self, part: str) -> Path:
        return segment.DIRECTORY / f"kvshm-kept-{self.name}.{part}"


class OwnedFiles(Files):
    """A kept pool that this process has claimed.

    The claim lasts until the process ends, since only then can none of its threads write L1.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        deadline = time.monotonic() + _HANDOVER_WAIT_S
        while True:
            self._fd = os.open(self.entries, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            if os.fstat(self._fd).st_uid != os.geteuid():
                raise PermissionError(f"{self.entries} is another user's")
            if key.lock(self._fd, key.SERVER) and os.fstat(self._fd).st_nlink:
                return
            os.close(self._fd)
            if time.monotonic() >= deadline:
                raise Error(
                    f"another server has the kept pool {name!r}; stop that server first, "
                    "or give --keep-l1 another name"
                )
            time.sleep(0.02)

    def size_bytes(self) -> int | None:
        """The pool's size, if there is one and its header can be read."""
        with contextlib.suppress(Unusable):
            return self._read_header().size_bytes
        return None

    def open(self) -> Opened:
        """Raises `Unusable` if the files are missing or damaged."""
        size_bytes, ready_bytes, file_bytes, pool_id = self._read_header()
        try:
            leases_fd = os.open(self.leases, os.O_RDWR)
        except FileNotFoundError:
            raise Unusable(f"{self.leases} is missing") from None
        entries = Records(self._fd, Kind.ENTRIES, pool_id, size_bytes)
        leases = Records(leases_fd, Kind.LEASES, pool_id, size_bytes)
        is_whole_slices = ready_bytes == size_bytes or not ready_bytes % SLICE_BYTES
        if ready_bytes > min(size_bytes, self.taken_bytes()) or not is_whole_slices:
            raise Unusable("some of its pages are gone")
        keys = {it: key.KeySegment(os.open(self.key(it), os.O_RDWR), it) for it in self.epochs()}
        return Opened(size_bytes, ready_bytes, file_bytes, entries, leases, keys)

    def map(self, size_bytes: int) -> Pool:
        with open(self.pool, "r+b") as file:
            return Pool(file.fileno(), size_bytes)

    def set_size(self, opened: Opened, size_bytes: int, ready_bytes: int) -> None:
        """Give the pool a size and make so much of it ready. The file never gets shorter."""
        file_bytes = max(size_bytes, opened.file_bytes)
        with open(self.pool, "r+b") as file:
            fd = file.fileno()
            if ready_bytes > opened.ready_bytes:
                segment.reserve(fd, opened.ready_bytes, ready_bytes - opened.ready_bytes)
            os.ftruncate(fd, HEADER_BYTES + file_bytes)
            # In one write, so that no kill leaves one of them changed without the other.
            os.pwrite(fd, _SIZES.pack(size_bytes, ready_bytes), _SIZES_OFFSET)
        opened.size_bytes, opened.ready_bytes = size_bytes, ready_bytes
        opened.file_bytes = file_bytes
        opened.entries.note_pool_size(size_bytes)
        opened.leases.note_pool_size(size_bytes)

    def free_pages(self, starts: list[int], ends: list[int]) -> None:
        """Punch holes in the pool's payload, unless the name has passed to another pool."""
        with contextlib.suppress(FileNotFoundError), open(self.pool, "r+b") as file:
            if self.is_own():
                for start, end in zip(starts, ends, strict=True):
                    segment.punch(file.fileno(), start, end - start)

    def create(self, size_bytes: int) -> None:
        """Make an empty pool, after `discard`. It counts only once the last header is written."""
        pool_id = secrets.randbits(63)
        with open(segment.create(self.pool.name, Kind.POOL, 0, size_bytes, None), "wb") as file:
            os.pwrite(file.fileno(), pool_id.to_bytes(8, "little"), _ID_OFFSET)
        with open(os.open(self.leases, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            Records.begin(file.fileno(), Kind.LEASES, pool_id, size_bytes)
        Records.begin(self._fd, Kind.ENTRIES, pool_id, size_bytes)

    def discard(self) -> None:
        """Give the pool up. It is only unlinked, so those who still map it come to no harm."""
        os.ftruncate(self._fd, 0)
        for path in self.pool, self.leases, *map(self.key, self.epochs()):
            path.unlink(missing_ok=True)

    def keep_key(self, epoch: int) -> None:
        """Give an epoch's key segment a second name, so that a later server sees its locks."""
        os.link(segment.DIRECTORY / segment.name_of(epoch, "key"), self.key(epoch))

    def is_own(self) -> bool:
        """False if someone has removed the files, since the name may be another server's by now."""
        return os.fstat(self._fd).st_nlink > 0

    def _read_header(self) -> _PoolHeader:
        try:
            with open(self.pool, "rb") as file:
                header, file_bytes = file.read(HEADER_BYTES), os.fstat(file.fileno()).st_size
        except FileNotFoundError:
            raise Unusable(f"{self.pool} is missing") from None
        epoch, ready_bytes, pool_id = _POOL_HEADER.unpack_from(header.ljust(HEADER_BYTES))
        with contextlib.suppress(Error):
            size_bytes = segment.check_header(header, file_bytes, Kind.POOL, epoch)
            if size_bytes and not size_bytes % HEADER_BYTES:  # a pool is whole pages
                return _PoolHeader(size_bytes, ready_bytes, file_bytes - HEADER_BYTES, pool_id)
        raise Unusable("its header is damaged, or of an unknown version")
