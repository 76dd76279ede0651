"""Who fills L1: a label and a tally for each namespace. No I/O.

A namespace goes by the start of its keys. One that has nothing in L1 is remembered for a while,
since L2 may still hold its entries.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from kvshm.server.cache.index import Entry, Listener
from kvshm.shm_layout import arena
from kvshm.transport.protocol.messages import KEY_BYTES

MAX_EMPTY = 4096
_MAX_ALIASES = 16
MAX_ROWS = 256  # in the status
OTHERS = "(others)"
_UNLABELLED = "(unlabelled)"


def namespace_of(key: bytes) -> bytes:
    return key[: -KEY_BYTES - 1]


@dataclass(slots=True)
class _Model:
    label: str = _UNLABELLED
    aliases: tuple[str, ...] = ()  # the latest other labels under which it was used
    engine: str = ""  # the last to use it
    chunks: int = 0
    used_bytes: int = 0


class Models(Listener):
    """Listens to the index, and tallies the whole entries of each namespace."""

    def __init__(self) -> None:
        # Told of each namespace's label, and with None that it is forgotten.
        self.on_label: Callable[[bytes, str | None], None] = lambda namespace, label: None
        # Least recently used first.
        self._filled: OrderedDict[bytes, _Model] = OrderedDict()
        self._empty: OrderedDict[bytes, _Model] = OrderedDict()
        self._total = _Model(OTHERS)

    def name(self, namespace: bytes, label: str, engine: str = "") -> None:
        """Note who uses a namespace. Its first label stays, or a model with two names would
        flicker.
        """
        model = self._find(namespace)
        model.engine = engine
        (self._filled if model.chunks else self._empty).move_to_end(namespace)
        if model.label is _UNLABELLED:
            model.label = label
            self.on_label(namespace, label)
        elif label != model.label and label not in model.aliases:
            model.aliases = (*model.aliases, label)[-_MAX_ALIASES:]

    def by_label(self) -> dict[str, list[bytes]]:
        found: dict[str, list[bytes]] = {}
        for namespace, model in itertools.chain(self._filled.items(), self._empty.items()):
            for label in model.label, *model.aliases:
                found.setdefault(label, []).append(namespace)
        return found

    def engines_in_l1(self) -> set[str]:
        return {model.engine for _, model in self._newest_filled()}

    def rows(self, engines: Collection[str]) -> list[dict[str, Any]]:
        """A row for each namespace in L1 or in use by one of `engines`, largest first.

        Past `MAX_ROWS`, those that were used longest ago are summed up in one more row.
        """
        in_use = (item for item in reversed(self._empty.items()) if item[1].engine in engines)
        shown = [*self._newest_filled(), *itertools.islice(in_use, MAX_ROWS)][:MAX_ROWS]
        shown.sort(key=lambda item: (-item[1].used_bytes, item[1].label, item[0]))
        others = _Model(OTHERS)
        others.chunks = self._total.chunks - sum(model.chunks for _, model in shown)
        others.used_bytes = self._total.used_bytes - sum(model.used_bytes for _, model in shown)
        if others.chunks:
            shown.append((b"", others))
        return [
            {
                "label": model.label,
                "namespace": namespace.hex(),
                "chunks": model.chunks,
                "used_bytes": model.used_bytes,
            }
            for namespace, model in shown
        ]

    def published(self, entry: Entry) -> None:
        namespace = namespace_of(entry.key)
        model = self._find(namespace)
        if not model.chunks:
            self._filled[namespace] = self._empty.pop(namespace)
        self._count(model, entry, 1)

    def removed(self, entry: Entry) -> None:
        if not entry.missing_shards:
            namespace = namespace_of(entry.key)
            model = self._filled[namespace]
            self._count(model, entry, -1)
            if not model.chunks:
                self._keep_empty(namespace, self._filled.pop(namespace))

    def _count(self, model: _Model, entry: Entry, sign: int) -> None:
        size_bytes = sign * arena.total_bytes(entry.extents)
        for tally in model, self._total:
            tally.chunks += sign
            tally.used_bytes += size_bytes

    def _find(self, namespace: bytes) -> _Model:
        model = self._filled.get(namespace) or self._empty.get(namespace)
        if not model:
            model = _Model()
            self._keep_empty(namespace, model)
        return model

    def _keep_empty(self, namespace: bytes, model: _Model) -> None:
        self._empty[namespace] = model
        if len(self._empty) > MAX_EMPTY:
            self.on_label(self._empty.popitem(last=False)[0], None)

    def _newest_filled(self) -> list[tuple[bytes, _Model]]:
        return list(itertools.islice(reversed(self._filled.items()), MAX_ROWS))
