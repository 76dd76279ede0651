"""An engine's transfers under way, each reported once, and at once if it is overdue.

running ──done──► reported and ended
   └──overdue──► reported as failed ──done──► ended (a store ends at once)
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvshm.connector.transfers import Headless, Transfer, Transfers
from kvshm.transport.copy.plan import Direction

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    number: int
    direction: Direction
    tokens: int | None = None  # None if it failed
    seconds: float = 0.0


@dataclass
class _Job:
    direction: Direction
    transfers: Transfers
    transfer: Transfer
    started_at: float
    is_void: bool = False  # it counts as failed, however it ends

    def void(self) -> None:
        self.is_void = True
        self.transfers.abandon(self.transfer)


class RunningJobs:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._running: dict[int, _Job] = {}
        self._late: dict[int, Transfer] = {}  # loads that were reported, and may still write
        self._refused: list[Outcome] = []
        self._last_failure = ""

    def add(
        self, number: int, direction: Direction, transfers: Transfers, transfer: Transfer
    ) -> None:
        self._running[number] = _Job(direction, transfers, transfer, self._clock())

    def refuse(self, number: int, direction: Direction) -> None:
        self._refused.append(Outcome(number, direction))

    def collect(self) -> tuple[list[Outcome], list[int]]:
        """The new outcomes, and the jobs that have let go of their blocks."""
        outcomes, self._refused = self._refused, []
        ended = [outcome.number for outcome in outcomes]
        for number, job in list(self._running.items()):
            if not job.transfer.done():
                if not job.is_void and not job.transfers.is_overdue(job.transfer):
                    continue
                job.void()
            del self._running[number]
            seconds = self._clock() - job.started_at
            outcomes.append(Outcome(number, job.direction, self._tokens(job), seconds))
            # An abandoned store is never committed, so its source is free at once.
            if job.direction is Direction.STORE:
                ended.append(number)
            else:
                self._late[number] = job.transfer
        for number in [number for number, transfer in self._late.items() if transfer.done()]:
            del self._late[number]
            ended.append(number)
        return outcomes, ended

    def void_all(self) -> None:
        for job in self._running.values():
            job.void()

    def abandon_unfinished(self) -> None:
        for job in self._running.values():
            if not job.transfer.done():
                job.void()

    def may_finish_soon(self) -> bool:
        return any(
            not job.transfer.done() and not job.transfers.is_overdue(job.transfer)
            for job in self._running.values()
        )

    def writing_loads(self) -> list[int]:
        loads = {n: j.transfer for n, j in self._running.items() if j.direction is Direction.LOAD}
        return [number for number, transfer in (loads | self._late).items() if not transfer.done()]

    def _tokens(self, job: _Job) -> int | None:
        if job.is_void or job.transfer.cancelled():
            return None
        if not (error := job.transfer.exception()):
            return job.transfer.result()
        # The link warns of an outage itself, and a fault that repeats is worth one line.
        is_news = not isinstance(error, Headless) and str(error) != self._last_failure
        if is_news and job.transfers.healthy:
            self._last_failure = str(error)
            log.warning("kvshm: a %s failed, and inference goes on: %s", job.direction, error)
        return None
