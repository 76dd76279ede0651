"""What each engine says of itself, and what keeps two engines of one model apart. No I/O."""

import collections
from collections.abc import Collection
from typing import Any, NamedTuple

from kvshm.server.sessions import ServerSession
from kvshm.transport.protocol.messages import EngineReport, Origin

_MAX_GONE = 32  # engines that have left, and whose entries may still be there
_MAX_DIFFERENCES = 8


class _Engine(NamedTuple):
    label: str
    name: str
    report: EngineReport
    origin: Origin


class Engines:
    """Keeps each engine's latest report, and for a while those of engines that have left."""

    def __init__(self) -> None:
        self._by_session: dict[int, _Engine] = {}  # oldest first

    def describe(
        self, session: ServerSession, report: EngineReport, present: list[ServerSession]
    ) -> None:
        self._by_session[session.number] = _Engine(
            session.label, session.engine, report, session.origin
        )
        numbers = {session.number for session in present}
        for number in [it for it in self._by_session if it not in numbers][:-_MAX_GONE]:
            del self._by_session[number]

    def labels_by_served_name(self, present: list[ServerSession]) -> dict[str, set[str]]:
        """The labels that each name stands for. An engine may have only workers on this host."""
        found: dict[str, set[str]] = {}
        engines: list[_Engine | ServerSession] = [*self._by_session.values(), *present]
        for engine in engines:
            if engine.origin.served_name:
                found.setdefault(engine.origin.served_name, set()).add(engine.label)
        return found

    def rows(self, present: list[ServerSession], in_l1: Collection[str]) -> list[dict[str, Any]]:
        """A row for each connected engine. `in_l1` names the engines that have entries there."""
        workers: dict[str, list[ServerSession]] = collections.defaultdict(list)
        for session in present:
            if session.route:
                workers[session.engine].append(session)
        here = [it for session in present if (it := self._by_session.get(session.number))]
        here += _scheduled_elsewhere(workers, {engine.name for engine in here})
        earlier = [it for it in self._by_session.values() if it.name in in_l1]
        # Two kinds of a model are enough for each of its engines to differ from one.
        kinds: dict[str, list[dict[str, str]]] = collections.defaultdict(list)
        for label, _, report, _ in *here, *earlier:
            own, known = report.settings, kinds[label]
            if own and (not known or (len(known) == 1 and _differences(own, known))):
                known.append(own)
        return [
            {
                "label": label,
                "engine": name,
                "served_name": origin.served_name,
                "host": origin.host,
                "pid": origin.pid,
                **_state(report, workers[name]),
                "differences": _differences(report.settings, kinds[label]),
            }
            for label, name, report, origin in here
        ]


def _scheduled_elsewhere(workers: dict[str, list[ServerSession]], known: set[str]) -> list[_Engine]:
    """The engines on several hosts that have only workers on this one."""
    report = EngineReport("caching", "its scheduler's host shows the state of the whole engine")
    return [
        _Engine(first.label, name, report, first.origin)
        for name, (first, *_) in workers.items()
        if first.engine_ranks and name not in known
    ]


def _state(report: EngineReport, workers: list[ServerSession]) -> dict[str, str]:
    """An engine's state. Its scheduler cannot see whether its workers have reached the server."""
    if report.state != "uncached" and len(workers) < report.ranks:
        reason = f"{len(workers)} of its {report.ranks} workers are connected; see the engine's log"
        return {"state": "uncached", "reason": reason}
    notes = filter(None, (_part_here(workers), report.reason))
    return {"state": report.state, "reason": "; ".join(notes)}


def _part_here(workers: list[ServerSession]) -> str:
    """Which of an engine's ranks this server has, unless it has all or none."""
    ranks = sorted({worker.rank for worker in workers})
    if not ranks or len(ranks) >= workers[0].engine_ranks:
        return ""
    return f"this host has rank {', '.join(map(str, ranks))} of its {workers[0].engine_ranks} ranks"


def _differences(own: dict[str, str], kinds: list[dict[str, str]]) -> list[dict[str, str]]:
    """The settings in which an engine differs from the first of `kinds` that it differs from.

    A setting whose value is empty is not known yet, and is left out.
    """
    if not own:
        return []
    for other in kinds:
        found = []
        for name in own | other:
            value, other_value = own.get(name, "unset"), other.get(name, "unset")
            if value and other_value and value != other_value:
                found.append({"setting": name, "value": value, "other_value": other_value})
        if found:
            return found[:_MAX_DIFFERENCES]
    return []
