"""`kvshm clear`: all of L1 or one model's part, and L2 if asked. Requests are served meanwhile."""

import contextlib
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from kvshm.server.cache.index import Index, Work
from kvshm.server.feature import Feature, Handler
from kvshm.server.status.report import StatusReport
from kvshm.server.tasks import Post, Task, in_steps
from kvshm.shm_layout.errors import Error
from kvshm.transport.protocol.messages import Clear, Done

if TYPE_CHECKING:
    from kvshm.server.l2.tier import Tier

log = logging.getLogger(__name__)

_MAX_LISTED = 64


class Clearing(Feature):
    """Answers `Clear`. It drops entries in steps, and then deletes their objects if asked to."""

    def __init__(self, index: Index, report: StatusReport, l2: "Tier | None", post: Post) -> None:
        self._index, self._models, self._misses = index, report.models, report.misses
        self._served_names = report.labels_by_served_name
        self._l2, self._post = l2, post

    def handlers(self) -> Mapping[type, Handler]:
        return {Clear: self._on_clear}

    def _on_clear(self, _: int, request: Clear) -> Task:
        # A namespace goes by the start of its keys, so the empty one stands for all.
        namespaces = (b"",) if request.label is None else self._namespaces(request.label)
        if request.l2 and not self._l2:
            raise Error("this server has no L2, so nothing was cleared; leave out --l2")
        tier = self._l2 if request.l2 else None
        with tier.closed_to(namespaces) if tier else contextlib.nullcontext():
            self._misses.cleared(namespaces)
            chunks = yield from in_steps(self._sweep(namespaces), self._post)
            done = Done(chunks)
            if tier:
                done.l2_chunks = yield from tier.delete(namespaces)
        yield done
        log.info(
            "cleared %d chunks%s%s",
            done.chunks,
            "" if request.label is None else f" of {request.label!r}",
            f", and {done.l2_chunks} from L2" if tier else "",
        )

    def _namespaces(self, label: str) -> tuple[bytes, ...]:
        """The namespaces of the model with this label or served name, or an error with all."""
        by_label = self._models.by_label()
        served = {
            name: [namespace for each in labels for namespace in by_label.get(each, ())]
            for name, labels in self._served_names().items()
        }
        known = {name: namespaces for name, namespaces in served.items() if namespaces} | by_label
        for typed in label, label.strip(), label.strip().rstrip("/"):
            if typed in known:
                return tuple(known[typed])
        listed = ", ".join(map(repr, sorted(known)[:_MAX_LISTED])) or "none yet"
        more = f", and {len(known) - _MAX_LISTED} more" if len(known) > _MAX_LISTED else ""
        raise Error(
            f"no model has the label or served name {label!r}, so nothing was cleared; "
            f"the known ones are: {listed}{more}"
        )

    def _sweep(self, namespaces: tuple[bytes, ...]) -> Work[int]:
        chunks = 0
        for was_whole in self._index.sweep(namespaces):
            chunks += was_whole
            yield
        return chunks
