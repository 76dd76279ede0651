"""L2 in a Valkey or Redis. An object is split into *parts*, since clients are slow on large values.

    PREFIX:{NAME}      "kvshm-l2 parts 3"
    PREFIX:{NAME}:0    the object's first part
    PREFIX:{NAME}:1    ...

The braces keep an object's keys on one node of a cluster, so one command writes or deletes them
all. The store may evict any key at any time, and an object that lacks one is not there.
"""

import contextlib
import io
import math
import re
from collections.abc import Iterator, Sequence

from valkey.exceptions import ResponseError

from kvshm.server.l2.backend import BackendError, NoSuchObject
from kvshm.server.l2.objects import NAME, BadObject, Bytes
from kvshm.server.l2.remote import Download, Seen
from kvshm.server.l2.valkey_client import ValkeyClient
from kvshm.server.l2.valkey_url import ValkeyUrl
from kvshm.shm_layout.errors import Error

PART_BYTES = 1 << 20  # or more, where that would make too many
_MAX_PARTS = 64
_COUNT = re.compile(rb"kvshm-l2 parts ([1-9][0-9]?)")
_FOREIGN = 0  # in the place of a count, where the key is somebody else's


def from_url(url: str, size_gb: float | None) -> "ValkeyStore":
    if size_gb:
        raise Error("--l2-size-gb bounds only a directory; set the store's own maxmemory")
    return ValkeyStore(ValkeyUrl.parse(url))


class ValkeyStore:
    """A `Backend` that leaves eviction to the store."""

    capacity_bytes = math.inf
    used_bytes = None

    def __init__(self, url: ValkeyUrl) -> None:
        self.location, self._prefix = str(url), url.prefix
        self._connected = ValkeyClient(url).connected
        self._seen = Seen[int]()  # with the number of parts

    def knows(self, name: str) -> bool:
        return self._seen.get(name) is not None

    def has(self, name: str) -> bool:
        parts = self._count_parts(name)
        if parts is not None:
            with self._connected() as client:
                is_whole = client.exists(*self._keys(name, parts)) == 1 + parts
            if is_whole:
                self._seen.remember(name, parts)
                return True
        self._seen.forget(name)
        return False

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[io.RawIOBase]:
        parts = self._count_parts(name)
        if parts == _FOREIGN:
            raise BadObject("is foreign, or of an unknown version", ours=False)
        if parts is None:
            raise self._gone(name)
        yield Download(self._read_parts(name, parts))
        self._seen.remember(name, parts)

    def write(self, name: str, content: Bytes) -> None:
        step = max(PART_BYTES, math.ceil(len(content) / _MAX_PARTS))
        parts = [content[start : start + step].data for start in range(0, len(content), step)]
        values = [b"kvshm-l2 parts %d" % len(parts), *parts]
        with self._connected() as client:
            client.mset(dict(zip(self._keys(name, len(parts)), values, strict=True)))
        self._seen.remember(name, len(parts))

    def discard(self, name: str) -> None:
        with contextlib.suppress(BackendError):
            self.remove_if_ours(name)

    def names(self) -> Iterator[str]:
        """Also those of which the store has evicted all but some parts."""
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", self._prefix) + ":{*"
        ours = re.compile(rf"{re.escape(self._prefix)}:\{{({NAME.pattern})\}}(:[0-9]+)?")
        listed = set()
        with self._connected() as client:
            for key in client.scan_iter(match=pattern, count=1000):
                match = ours.fullmatch(key.decode(errors="replace"))
                if match and match[1] not in listed:
                    listed.add(match[1])
                    yield match[1]

    def remove_if_ours(self, name: str) -> bool:
        self._seen.forget(name)
        if self._count_parts(name) == _FOREIGN:
            return False
        with self._connected() as client:
            return bool(client.unlink(*self._keys(name, _MAX_PARTS)))

    def refresh(self, names: Sequence[str]) -> None:
        """This also finds out which of them have lost a key, so that they are written again."""
        known = {name: parts for name in names if (parts := self._seen.get(name))}
        if not known:
            return
        with self._connected() as client, client.pipeline(transaction=False) as pipeline:
            for name, parts in known.items():
                pipeline.execute_command("TOUCH", *self._keys(name, parts))
            touched = pipeline.execute()
        for (name, parts), keys in zip(known.items(), touched, strict=True):
            if keys <= parts:
                self._seen.forget(name)

    def _keys(self, name: str, parts: int) -> list[str]:
        """The key of the count, and then the parts'."""
        first = f"{self._prefix}:{{{name}}}"
        return [first, *(f"{first}:{number}" for number in range(parts))]

    def _count_parts(self, name: str) -> int | None:
        value = self._get(self._keys(name, 0)[0])
        if value is None:
            return None
        match = _COUNT.fullmatch(value)
        return int(match[1]) if match else _FOREIGN

    def _get(self, key: str) -> bytes | None:
        """A key that holds no string reads as an empty one."""
        with self._connected() as client:
            try:
                value: bytes | None = client.get(key)
            except ResponseError as error:
                if not str(error).startswith("WRONGTYPE"):
                    raise
                return b""
        return value

    def _read_parts(self, name: str, parts: int) -> Iterator[bytes]:
        """One at a time, since the reader has several objects under way.

        More threads or larger requests cost more processor time, which is what limits the client.
        """
        for key in self._keys(name, parts)[1:]:
            part = self._get(key)
            if part is None:
                raise self._gone(name)
            yield part

    def _gone(self, name: str) -> NoSuchObject:
        self._seen.forget(name)
        return NoSuchObject()
