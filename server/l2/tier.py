"""L2 as the service sees it: told of each commit, and asked before each lookup."""

import contextlib
import functools
import itertools
import logging
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from kvshm.server.cache.cache import Cache, Lease, hit_chunks, is_whole
from kvshm.server.cache.keys import Prefixes, key_prefixes
from kvshm.server.config import Config
from kvshm.server.feature import Feature
from kvshm.server.l1 import L1
from kvshm.server.l2.backend import Backend
from kvshm.server.l2.bucket import Bucket
from kvshm.server.l2.directory import Directory
from kvshm.server.l2.health import Health
from kvshm.server.l2.objects import name_start
from kvshm.server.l2.reader import Reader
from kvshm.server.l2.writer import Writer
from kvshm.server.tasks import Pause, Post, Steps, when_done
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import KEY_BYTES, Lookup, Namespace, Retrieve, Store

log = logging.getLogger(__name__)

FLUSH_S = 5.0


class Tier(Feature):
    """The feature behind `--l2`. It passes commits to the writer, and misses to the reader."""

    def __init__(self, config: Config, backend: Backend, cache: Cache, l1: L1, post: Post) -> None:
        self._backend = backend
        self._cache, self._health, self._post = cache, Health(), post
        self._closed_to: Prefixes[bytes] | None = None  # the namespaces that are being cleared
        self._writer = Writer(backend, self._health, cache, l1.pool.array)
        self._reader = Reader(backend, self._health, cache, l1, post, config.l2_deadline_s)

    def store_committed(self, store: Store, lease: Lease, chunks: int) -> None:
        written = zip(lease.entries, itertools.chain(*lease.chunks), strict=True)
        fresh = {entry: chunk for entry, chunk in written if entry.key and is_whole(entry)}
        if fresh:
            self._writer.offer(store.namespace, store.keys, fresh)

    def before_reading(self, request: Lookup | Retrieve) -> Pause | None:
        namespace, keys = request.namespace, request.keys
        if hit_chunks(namespace, self._cache.table(namespace, keys)) * KEY_BYTES == len(keys):
            return None
        if self._closed_to and self._closed_to.match(key_prefixes(namespace)[0]):
            return None
        return functools.partial(self._fetch, namespace, keys)

    def _fetch(self, namespace: Namespace, keys: bytes, then: Callable[[], None]) -> None:
        def fetched(gained: bool) -> None:
            then()
            if gained:  # which counts as a use in L2 too
                self._writer.offer(namespace, keys, {})

        self._reader.fetch(namespace, keys, fetched)

    @contextlib.contextmanager
    def closed_to(self, namespaces: tuple[bytes, ...]) -> Iterator[None]:
        """Fetch nothing of these namespaces meanwhile, or a lookup could undo their clear."""
        if self._closed_to:
            raise Error("L2 is being cleared already; ask again when that has ended")
        self._closed_to = Prefixes(namespaces)
        try:
            self._reader.give_up()
            yield
        finally:
            self._closed_to = None

    def delete(self, namespaces: tuple[bytes, ...]) -> Steps[int]:
        """Delete these namespaces' objects, and return how many there were."""
        starts = Prefixes(map(name_start, namespaces))
        done = yield lambda resume: when_done(self._writer.delete(starts), self._post, resume)
        if error := done.exception():
            raise Error(f"L1 is cleared, but not all of L2: {self._backend.explain(error)}")
        return int(done.result())

    def tick(self) -> None:
        self._reader.advance()
        self._writer.tick()

    def pool_grew(self) -> None:
        self._reader.advance()

    def stop(self) -> None:
        self._reader.give_up()

    def close(self) -> None:
        self._writer.flush(FLUSH_S)
        if self._writer.queued:
            log.warning("%d chunks had not reached L2 after %g s", self._writer.queued, FLUSH_S)

    def status(self) -> dict[str, Any]:
        self._writer.collect()
        backend = self._backend
        size = {"l2_used_bytes": backend.used_bytes} if isinstance(backend, Directory) else {}
        return size | {
            "l2_healthy": not self._health.is_failing(),
            "l2_queued_chunks": self._writer.queued,
            "l2_written_chunks_total": self._writer.written,
            "l2_dropped_chunks_total": self._writer.dropped,
            "l2_fetched_chunks_total": self._reader.fetched,
            "l2_bad_objects_total": self._reader.bad_objects,
            "l2_errors_total": self._health.errors,
        }


def open_backend(url: str, size_gb: float | None) -> Backend:
    """The back end that `--l2` names."""
    url = url.strip()
    if match := re.fullmatch(r"(?i:file://(?:localhost)?)(/.*)|([/~].*|\.\.?/.*)", url):
        try:
            root = Path(unquote(match[1]) if match[1] else match[2]).expanduser().absolute()
        except RuntimeError:
            raise Error(f"--l2 {url!r} names no user's home; write ~/DIRECTORY") from None
        bound = f"at most {size_gb:g} GiB" if size_gb else "no bound but the disk; see --l2-size-gb"
        directory = Directory(root, size_gb * (1 << 30) if size_gb else math.inf)
        log.info("L2 is the directory %r, with %s", str(root), bound)
        return directory
    if match := re.fullmatch(r"(?i:s3)://([\w][\w.-]+)(?:/([^?#]*))?", url, re.ASCII):
        if size_gb:
            raise Error("--l2-size-gb bounds only a directory; give the bucket a lifecycle rule")
        bucket = Bucket(match[1], (match[2] or "").strip("/"))
        log.info("L2 is %r", url)
        return bucket
    # Not quoted back, in case it holds credentials.
    raise Error(
        "--l2 must be file:///DIRECTORY or s3://BUCKET/PREFIX; an endpoint and credentials go in "
        "AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    )
