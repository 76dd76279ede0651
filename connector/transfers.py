"""Stores and loads, each kind in order on its own thread, so a load never waits for a store."""

import contextlib
import logging
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from kvshm.connector.link import Link
from kvshm.connector.tensors import PagedTensors
from kvshm.shm_layout.errors import Error
from kvshm.transport import messages as m
from kvshm.transport.cuda.copier import Fence
from kvshm.transport.plan import Direction, Ints
from kvshm.transport.routes.cuda_ipc import DMA_GRACE_S
from kvshm.transport.session import Session

log = logging.getLogger(__name__)

MAX_QUEUED = 4096  # for each direction


class Headless(Error):
    """A store wrote nothing, as the server lacks the chunks before those that it offered."""


class Transfer(Future[int]):
    """Resolves to a number of tokens. Until then its blocks belong to kvshm."""

    def __init__(self, work: Callable[["Transfer"], int]) -> None:
        super().__init__()
        self._work = work
        self._fence: Fence | None = None
        self._abandoned = False
        self._started_at = time.monotonic()

    def _abandon(self) -> None:
        """From now on a store's source may be reused. A load's destination may not, until done."""
        self._abandoned = True
        self.cancel()

    def _run(self) -> None:
        wanted = None
        try:
            # Loads wait too: zeroing that was queued earlier would wipe what they bring.
            if self._fence:
                self._fence.wait()
            wanted = self.set_running_or_notify_cancel()
            tokens = self._work(self) if wanted else 0
        except Exception as error:
            if self.set_running_or_notify_cancel() if wanted is None else wanted:
                self.set_exception(_without_frames(error))
        else:
            if wanted:
                self.set_result(tokens)


class Transfers:
    """Owns its link."""

    def __init__(self, link: Link, tensors: PagedTensors, timeout_s: float) -> None:
        self._link, self._tensors, self._timeout_s = link, tensors, timeout_s
        self._queues = {d: queue.SimpleQueue[Transfer | None]() for d in Direction}
        self._closed = False
        self._lock = threading.Lock()
        self._threads = [
            threading.Thread(target=_drain, args=(waiting,), name=f"kvshm-{d}", daemon=True)
            for d, waiting in self._queues.items()
        ]
        for thread in self._threads:
            thread.start()

    def store(self, store: m.Store, block_ids: Sequence[Ints]) -> Transfer:
        """`block_ids` has, for each group, the blocks of each chunk on offer."""
        return self._submit(Direction.STORE, lambda job: self._store(job, store, block_ids))

    def load(self, retrieve: m.Retrieve, block_ids: Sequence[Ints], whole: bool) -> Transfer:
        """Load the cached prefix; with `whole`, all of the keys or else nothing."""
        return self._submit(Direction.LOAD, lambda _: self._load(retrieve, block_ids, whole))

    @property
    def healthy(self) -> bool:
        """Whether the server seems well. Never waits."""
        return self._link.peek() is not None

    def is_overdue(self, transfer: Transfer) -> bool:
        """Whether an engine should stop waiting for it."""
        return not self.healthy or time.monotonic() >= transfer._started_at + self._timeout_s

    @staticmethod
    def abandon(transfer: Transfer) -> None:
        """A store is then committed only if its copy had ended before this call.

        A transfer that is `done` touches its blocks no more. Where this process does the writing,
        an abandoned one is done within a second, whatever the server does.
        """
        transfer._abandon()

    def close(self) -> None:
        """Finish what is queued, which takes no time if the server is down, and leave."""
        with self._lock:
            self._closed = True
            for waiting in self._queues.values():
                waiting.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                while thread.is_alive() and self._link.peek():
                    thread.join(0.1)
                thread.join(2 * DMA_GRACE_S)
        self._link.close()

    def _submit(self, direction: Direction, work: Callable[[Transfer], int]) -> Transfer:
        transfer = Transfer(work)
        try:
            if self._link.inherited:
                self._link.get()
            with self._lock:
                if self._closed:
                    raise Error("this client is closed; connect again")
                if self._queues[direction].qsize() >= MAX_QUEUED:
                    raise Error(f"{MAX_QUEUED} {direction}s are waiting; let some finish first")
                transfer._fence = self._tensors.fence()
                self._queues[direction].put(transfer)
        except Error as error:
            transfer.set_exception(_without_frames(error))
        return transfer

    def _store(self, transfer: Transfer, store: m.Store, block_ids: Sequence[Ints]) -> int:
        attachment = self._link.get()
        assert attachment.end
        with attachment.session as session:
            reserved = session.call(store, m.Reserved)
            if reserved.unfit_chunks:
                log.warning(
                    "kvshm: %d chunks did not fit in L1; raise the server's --l1-size-gb",
                    reserved.unfit_chunks,
                )
            if reserved.headless:
                raise Headless("the start of the prompt is no longer cached")
            if not reserved.lease:
                return 0
            with _released_on_error(session, reserved.lease):
                sources = _granted_blocks(store, reserved, block_ids)
                attachment.end.copy(Direction.STORE, reserved.lease, reserved.extents, sources)
                if transfer._abandoned:
                    raise Error("the store was given up, and its source may have been reused")
                chunks = session.call(m.Commit(reserved.lease), m.Done).chunks
            return chunks * _chunk_tokens(store)

    def _load(self, retrieve: m.Retrieve, block_ids: Sequence[Ints], whole: bool) -> int:
        attachment = self._link.get()
        assert attachment.end
        with attachment.session as session:
            found = session.call(retrieve, m.Found)
            with _released_on_error(session, found.lease):
                if whole and found.chunks * m.KEY_BYTES < len(retrieve.keys):
                    raise Error("part of the prefix left the cache after it was looked up")
                if not whole:
                    blocks = found.chunks * retrieve.namespace.groups[0].entry_blocks
                    block_ids = [block_ids[0][:blocks]]
                if found.lease:
                    attachment.end.copy(Direction.LOAD, found.lease, found.extents, block_ids)
            return found.chunks * _chunk_tokens(retrieve)


def _drain(waiting: queue.SimpleQueue[Transfer | None]) -> None:
    while transfer := waiting.get():
        transfer._run()


def _chunk_tokens(request: m.Store | m.Retrieve) -> int:
    return request.namespace.chunk_tokens


def _granted_blocks(store: m.Store, reserved: m.Reserved, block_ids: Sequence[Ints]) -> list[Ints]:
    rows = zip(store.namespace.groups, store.chunks, reserved.chunks, block_ids, strict=True)
    return [
        ids.reshape(-1, group.entry_blocks)[np.searchsorted(offered, granted)].ravel()
        for group, offered, granted, ids in rows
    ]


@contextlib.contextmanager
def _released_on_error(session: Session, lease: int) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if lease:
            with contextlib.suppress(Error):  # then the session has ended, and the lease with it
                session.call(m.Release(lease), m.Done)
        raise


def _without_frames(error: Exception) -> Error:
    """A future that someone keeps must not keep a dead server's pool mapped through its frames."""
    if isinstance(error, Error):
        return type(error)(*error.args)
    log.error("kvshm: a transfer failed unexpectedly\n%s", traceback.format_exc())
    return Error(f"the transfer failed with {error!r}; the log has the details")
