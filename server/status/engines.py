"""What each engine says of itself, and what keeps two engines of one model apart. No I/O."""

import collections
from collections.abc import Collection
from typing import Any, NamedTuple

from kvshm.server.sessions import ServerSession
from kvshm.transport.protocol.messages import EngineReport

_MAX_GONE = 32  # engines that have left, and whose entries may still be there
_MAX_DIFFERENCES = 8


class _Engine(NamedTuple):
    label: str
    name: str
    report: EngineReport


class Engines:
    def __init__(self) -> None:
        self._by_session: dict[int, _Engine] = {}  # oldest first

    def describe(
        self, session: ServerSession, report: EngineReport, present: list[ServerSession]
    ) -> None:
        self._by_session[session.number] = _Engine(session.label, session.engine, report)
        numbers = {session.number for session in present}
        for number in [it for it in self._by_session if it not in numbers][:-_MAX_GONE]:
            del self._by_session[number]

    def rows(self, present: list[ServerSession], in_l1: Collection[str]) -> list[dict[str, Any]]:
        """`in_l1` names the engines that have entries there."""
        workers = collections.Counter(session.engine for session in present if session.route)
        here = [it for session in present if (it := self._by_session.get(session.number))]
        earlier = [it for it in self._by_session.values() if it.name in in_l1]
        # Two kinds of a model are enough for each of its engines to differ from one.
        kinds: dict[str, list[dict[str, str]]] = collections.defaultdict(list)
        for label, _, report in *here, *earlier:
            own, known = report.settings, kinds[label]
            if own and (not known or (len(known) == 1 and _differences(own, known))):
                known.append(own)
        return [
            {
                "label": label,
                "engine": name,
                **_state(report, workers[name]),
                "differences": _differences(report.settings, kinds[label]),
            }
            for label, name, report in here
        ]


def _state(report: EngineReport, workers: int) -> dict[str, str]:
    """An engine's scheduler cannot see whether its workers have reached the server."""
    if report.state != "uncached" and workers < report.ranks:
        reason = f"{workers} of its {report.ranks} workers are connected; see the engine's log"
        return {"state": "uncached", "reason": reason}
    return {"state": report.state, "reason": report.reason}


def _differences(own: dict[str, str], kinds: list[dict[str, str]]) -> list[dict[str, str]]:
    """From the first kind that differs. An empty value is not known yet."""
    for other in kinds if own else ():
        pairs = ((name, own.get(name, "unset"), other.get(name, "unset")) for name in own | other)
        if found := [pair for pair in pairs if pair[1] != pair[2] and pair[1] and pair[2]]:
            fields = "setting", "value", "other_value"
            return [dict(zip(fields, pair, strict=True)) for pair in found[:_MAX_DIFFERENCES]]
    return []
