"""L2 in a directory, bounded by LRU. A file's modification time is its last use.

Several servers may share one, and they take no locks. A file is written under a *staged* name and
then renamed, and any file may vanish at any time. Each server counts the files again now and then,
and so learns of what the others have written and used.
"""

import contextlib
import errno
import functools
import io
import math
import os
import re
import secrets
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from kvshm.server.l2 import objects
from kvshm.server.l2.backend import BackendError, NoSuchObject
from kvshm.shm_layout.errors import Error

RECOUNT_SHARE = 1 / 16  # of the bound, that a server writes between two counts
_WRITE_TRIES = 3
_GONE = errno.ENOENT, errno.ESTALE  # the latter on NFS, for a file that another host has deleted
_STAGED = re.compile(rf"{objects.NAME.pattern}#[0-9]+")


def from_url(url: str, size_gb: float | None) -> "Directory":
    match = re.fullmatch(r"(?i:file://(?:localhost)?)(/.*)|([/~.].*)", url)
    if not match:
        raise Error("a directory in --l2 must be file:///DIRECTORY, with three slashes")
    try:
        root = Path(unquote(match[1]) if match[1] else match[2]).expanduser().absolute()
    except RuntimeError:
        raise Error(f"--l2 {url!r} names no user's home; write ~/DIRECTORY") from None
    return Directory(root, size_gb * (1 << 30) if size_gb else math.inf)


class Directory:
    """A `Backend` with a file for each object. It deletes the oldest to stay within its bound."""

    def __init__(self, root: Path, capacity_bytes: float) -> None:
        self.location, self.capacity_bytes = str(root), capacity_bytes
        self.used_bytes = 0  # with the writes under way
        self._root = root
        self._sizes: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._bytes_since_count = 0
        self._lock = threading.Lock()
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
            files = list(self._files())
            for name in filter(_STAGED.fullmatch, files):  # a kill may have cut its write short
                self._unlink_if_ours(name)
            self._count(files)
        except OSError as error:
            raise Error(
                f"cannot write to the L2 directory {str(root)!r} ({error.strerror}); "
                "fix its permissions, or give --l2 another. Servers that share one must run as "
                "one user"
            ) from None

    def knows(self, name: str) -> bool:
        return name in self._sizes

    def has(self, name: str) -> bool:
        with _explained(), self._unless_gone(name):
            self._remember(name, os.stat(self._root / name).st_size)  # it may be another server's
            return True
        return False

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[io.RawIOBase]:
        with _explained(), self._unless_gone(name), io.FileIO(self._root / name) as file:
            yield file
            return
        raise NoSuchObject

    def write(self, name: str, content: objects.Bytes) -> None:
        try:
            with _explained():
                self._make_room(len(content))
                self._put(name, content)
            self._remember(name, len(content))
        finally:
            with self._lock:
                self.used_bytes -= len(content)
                self._bytes_since_count += len(content)

    def discard(self, name: str) -> None:
        self._forget(name)
        with contextlib.suppress(OSError):
            self._unlink_if_ours(name)

    def names(self) -> Iterator[str]:
        with _explained():
            yield from filter(objects.NAME.fullmatch, self._files())

    def remove_if_ours(self, name: str) -> bool:
        with _explained():
            removed = self._unlink_if_ours(name)
        self._forget(name)
        return removed

    def refresh(self, names: Sequence[str]) -> None:
        with _explained():
            for name in names:
                now_ns = time.time_ns()  # the kernel's own stamp is too coarse to keep the order
                with self._unless_gone(name):
                    os.utime(self._root / name, ns=(now_ns, now_ns))
                with self._lock, contextlib.suppress(KeyError):
                    self._sizes.move_to_end(name)
            if self._bytes_since_count >= RECOUNT_SHARE * self.capacity_bytes:
                self._bytes_since_count = 0
                self._count(list(self._files()))

    def _put(self, name: str, content: objects.Bytes) -> None:
        """A server that starts deletes every staged file, so a write may need another try."""
        for tries_left in reversed(range(_WRITE_TRIES)):
            staged = self._root / f"{name}#{secrets.randbits(63)}"
            try:
                for folder in self._root, staged.parent:  # either may have been deleted
                    folder.mkdir(0o700, exist_ok=True)
                with open(staged, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                    file.write(content.data)
                staged.replace(self._root / name)
                return
            except OSError as error:
                staged.unlink(missing_ok=True)
                if error.errno not in _GONE or not tries_left:
                    raise

    def _files(self) -> Iterator[str]:
        for folder in filter(Path.is_dir, self._root.glob("[0-9a-f][0-9a-f]")):
            with self._unless_gone(folder.name):
                # Unlike a glob, a listing raises where it may not read.
                yield from (f"{folder.name}/{name}" for name in os.listdir(folder))

    def _count(self, files: list[str]) -> None:
        """Take the sizes and the order of use from the files, and evict what is too much."""
        found = []
        for name in filter(objects.NAME.fullmatch, files):
            with self._unless_gone(name):
                stat = os.stat(f"{self._root}/{name}")
                found.append((stat.st_mtime_ns, name, stat.st_size))
        sizes = OrderedDict((name, size_bytes) for _, name, size_bytes in sorted(found))
        with self._lock:
            self.used_bytes += sum(sizes.values()) - sum(self._sizes.values())
            self._sizes = sizes
        self._make_room(0)

    def _make_room(self, size_bytes: int) -> None:
        """Count `size_bytes` as used, even if this raises."""
        evicted = []
        with self._lock:
            self.used_bytes += size_bytes
            while self._sizes and self.used_bytes > self.capacity_bytes:
                name, freed_bytes = self._sizes.popitem(last=False)
                self.used_bytes -= freed_bytes
                evicted.append(name)
        for name in evicted:
            self._unlink_if_ours(name)

    def _unlink_if_ours(self, name: str) -> bool:
        with self._unless_gone(name), contextlib.suppress(IsADirectoryError):
            with open(self._root / name, "rb") as file:
                start = file.read(len(objects.PREFIX))
            if objects.is_ours(start):
                os.unlink(self._root / name)
                return True
        return False

    @contextlib.contextmanager
    def _unless_gone(self, name: str) -> Iterator[None]:
        """If the file turns out to be gone, forget it and skip the rest of the block."""
        try:
            yield
        except OSError as error:
            if error.errno not in _GONE:
                raise
            self._forget(name)

    def _remember(self, name: str, size_bytes: int) -> None:
        with self._lock:
            self.used_bytes += size_bytes - self._sizes.get(name, 0)
            self._sizes[name] = size_bytes

    def _forget(self, name: str) -> None:
        with self._lock:
            self.used_bytes -= self._sizes.pop(name, 0)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BackendError(
            f"{error.strerror or repr(error)}; check the directory's permissions and free space, "
            "or set --l2-size-gb"
        ) from None
