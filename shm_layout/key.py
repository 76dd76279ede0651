"""The key segment: the server's secret, and the locks that say who is alive.

    64       96
    | secret |

The server locks byte 0 of the file, and each session the byte at its own id. The kernel drops a
lock when its holder dies, in any PID namespace, and keeps it while the holder is merely stopped.
"""

import contextlib
import fcntl
import os
import re
import secrets
import struct
import threading

from kvshm.shm_layout import segment
from kvshm.shm_layout.errors import Error

SERVER = 0
SECRET_BYTES = 32

_TO_THE_END = 0
_FLOCK = struct.Struct("hhqqi4x")
_NAME = re.compile(r"kvshm-([0-9a-f]{16})-key")
_open_keys: set["KeySegment"] = set()
_fork_guard = threading.RLock()


class KeySegment:
    """One process's open key segment. The locks that it takes last until it is closed."""

    def __init__(self, fd: int, epoch: int) -> None:
        self.epoch = epoch
        self.secret = os.pread(fd, SECRET_BYTES, segment.FIELDS_OFFSET)
        self._fd = fd
        _open_keys.add(self)

    @classmethod
    def create(cls, gid: int | None = None) -> "KeySegment":
        """Begin a new epoch, as its server."""
        while True:
            epoch = secrets.randbits(63)
            with _fork_guard:
                fd = segment.create(segment.name_of(epoch, "key"), segment.Kind.KEY, epoch, 0, gid)
                os.pwrite(fd, secrets.token_bytes(SECRET_BYTES), segment.FIELDS_OFFSET)
                key = cls(fd, epoch)
            # Until it was locked, another starting server could take it for a dead one's.
            if lock(fd, SERVER) and os.fstat(fd).st_nlink:
                return key
            key.close()

    @classmethod
    def open(cls, epoch: int) -> "KeySegment":
        with _fork_guard:
            fd, _ = segment.open_checked(segment.name_of(epoch, "key"), segment.Kind.KEY, epoch)
            return cls(fd, epoch)

    def lock_session(self) -> int:
        """Return a new session id, which counts as alive until `close` or this process's death."""
        holder = 1 + secrets.randbits(62)
        if not lock(self._fd, holder):
            raise Error("the server's key segment is locked by a stranger; restart the server")
        return holder

    def is_alive(self, holder: int) -> bool:
        """Whether another process, or another open segment, has the lock of this session or
        `SERVER`.
        """
        return self._fd >= 0 and is_locked(self._fd, holder)

    def has_sessions(self) -> bool:
        return is_locked(self._fd, SERVER + 1, _TO_THE_END)

    def close(self) -> None:
        with _fork_guard:
            if self in _open_keys:
                _open_keys.remove(self)
                fd, self._fd = self._fd, -1
                os.close(fd)


def unlink_epoch(epoch: int) -> None:
    """Remove every name of an epoch; the key goes last, as it is how leftovers are found."""
    try:
        paths = list(segment.DIRECTORY.glob("*" + segment.name_of(epoch, "*")))
    except OSError:  # no descriptor is left to list them with
        paths = [segment.DIRECTORY / segment.name_of(epoch, part) for part in ("l1", "key")]
    for path in sorted(paths, key=lambda path: path.name.endswith("-key")):
        path.unlink(missing_ok=True)


def reclaim() -> int:
    """Remove what dead servers left, and return how many there were."""
    reclaimed = 0
    for path in segment.DIRECTORY.glob("kvshm-*-key"):
        match = _NAME.fullmatch(path.name)
        if not match:
            continue
        # Another user's segments are theirs to reclaim, and another starter may be quicker.
        with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
            if lock(file.fileno(), SERVER):
                unlink_epoch(int(match[1], 16))
                reclaimed += 1
    return reclaimed


def is_locked(fd: int, first: int, count: int = 1) -> bool:
    found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _request(first, count))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def lock(fd: int, holder: int) -> bool:
    """Try to lock one byte, without waiting."""
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _request(holder))
    except BlockingIOError:
        return False
    return True


def _request(first: int, count: int = 1) -> bytes:
    return _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, first, count, 0)


def _drop_inherited_locks() -> None:
    # A child that kept the descriptors would keep its dead parent "alive".
    for key in list(_open_keys):
        key.close()
    _fork_guard.release()


os.register_at_fork(
    before=_fork_guard.acquire,
    after_in_parent=_fork_guard.release,
    after_in_child=_drop_inherited_locks,
)
