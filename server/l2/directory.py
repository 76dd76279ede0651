"""L2 in a directory, bounded by LRU. A file's modification time is its last use."""

import contextlib
import functools
import io
import os
import secrets
import tempfile
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path

from kvshm.server.l2 import objects
from kvshm.shm_layout.errors import Error


class Directory:
    """A `Backend` with a file for each object. It deletes the oldest to stay within its bound."""

    def __init__(self, root: Path, capacity_bytes: float) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0  # with the writes under way
        self._root = root
        self._sizes: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root).close()
            self._scan()
            self._make_room(0)
        except OSError as error:
            raise Error(
                f"cannot write to the L2 directory {str(root)!r} ({error.strerror}); "
                "fix its permissions, or give --l2 another"
            ) from None

    def knows(self, name: str) -> bool:
        return name in self._sizes

    def has(self, name: str) -> bool:
        try:
            size_bytes = os.stat(self._root / name).st_size
        except FileNotFoundError:
            self._forget(name)
            return False
        self._remember(name, size_bytes)  # another server may have written it
        return True

    def open(self, name: str) -> io.RawIOBase:
        try:
            return io.FileIO(self._root / name)
        except FileNotFoundError:
            self._forget(name)
            raise

    def write(self, name: str, content: objects.Bytes) -> None:
        try:
            self._make_room(len(content))
            self._put(name, content)
            self._remember(name, len(content))
        finally:
            with self._lock:
                self.used_bytes -= len(content)

    def remove(self, name: str) -> None:
        self._forget(name)
        self._unlink_if_ours(name)

    def names(self) -> Iterator[str]:
        for folder in filter(Path.is_dir, self._root.glob("[0-9a-f][0-9a-f]")):
            # Unlike a glob, a listing raises where it may not read.
            names = (f"{folder.name}/{name}" for name in os.listdir(folder))
            yield from filter(objects.NAME.fullmatch, names)

    def remove_if_ours(self, name: str) -> bool:
        removed = self._unlink_if_ours(name)
        self._forget(name)
        return removed

    def refresh(self, names: Sequence[str]) -> None:
        for name in names:
            now_ns = time.time_ns()  # the kernel's own stamp is too coarse to keep the order
            try:
                os.utime(self._root / name, ns=(now_ns, now_ns))
            except FileNotFoundError:
                self._forget(name)
            with self._lock, contextlib.suppress(KeyError):
                self._sizes.move_to_end(name)

    def explain(self, error: BaseException) -> str:
        cause = getattr(error, "strerror", None) or repr(error)
        return f"{cause}; check the directory's permissions and free space, or set --l2-size-gb"

    def _put(self, name: str, content: objects.Bytes) -> None:
        staged = self._root / f"{name}#{secrets.randbits(63)}"
        for folder in self._root, staged.parent:  # either may have been deleted, to empty L2
            folder.mkdir(0o700, exist_ok=True)
        try:
            with open(staged, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                file.write(content.data)
            staged.replace(self._root / name)
        except OSError:
            staged.unlink(missing_ok=True)
            raise

    def _scan(self) -> None:
        found = []
        for path in self._root.glob("[0-9a-f][0-9a-f]/*.kv1*"):
            name, staged, number = f"{path.parent.name}/{path.name}".partition("#")
            if not objects.NAME.fullmatch(name):
                continue
            with contextlib.suppress(FileNotFoundError):
                if not staged:
                    stat = path.stat()
                    found.append((stat.st_mtime_ns, name, stat.st_size))
                elif number.isdecimal():  # a write that a kill cut short
                    self._unlink_if_ours(f"{name}#{number}")
        for _, name, size_bytes in sorted(found):
            self._remember(name, size_bytes)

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
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            with open(self._root / name, "rb") as file:
                start = file.read(len(objects.PREFIX))
            if objects.is_ours(start):
                os.unlink(self._root / name)
                return True
        return False

    def _remember(self, name: str, size_bytes: int) -> None:
        with self._lock:
            self.used_bytes += size_bytes - self._sizes.get(name, 0)
            self._sizes[name] = size_bytes

    def _forget(self, name: str) -> None:
        with self._lock:
            self.used_bytes -= self._sizes.pop(name, 0)
