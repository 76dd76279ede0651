"""A worker's account of its jobs. A job is a transfer that the scheduler knows by a number.

The scheduler must hear two things of each job, once each: its outcome, and that it has let go of
its blocks. They usually come together. But an engine does not wait for a server that is in trouble,
so it abandons a late transfer and reports it as failed at once. An abandoned load may still write
to its blocks, so it is reported as ended only when its transfer is done.

    running ──done──► outcome, and ended
       └──abandoned──► outcome: failed ──done──► ended (a store ends at once)
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

from kvshm.connector.transfers import Transfers
from kvshm.transport.client.transfer import Headless, Transfer
from kvshm.transport.copy.plan import Direction

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    number: int
    direction: Direction
    tokens: int | None = None  # None if it failed
    seconds: float = 0.0


class _RunningJob(NamedTuple):
    transfer: Transfer
    transfers: Transfers  # that it was given to; a worker has new ones after each sleep
    started_at: float


class RunningJobs:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._running: dict[int, _RunningJob] = {}
        self._late: dict[int, Transfer] = {}  # loads that were reported, and may still write
        self._refused: list[Outcome] = []
        self._last_failure = ""

    def add(
        self, number: int, direction: Direction, transfers: Transfers, transfer: Transfer
    ) -> None:
        assert direction is transfer.direction
        self._running[number] = _RunningJob(transfer, transfers, self._clock())

    def refuse(self, number: int, direction: Direction) -> None:
        """Report as failed a job for which no transfer was started."""
        self._refused.append(Outcome(number, direction))

    def collect(self) -> tuple[list[Outcome], list[int]]:
        """Return the new outcomes, and the numbers of the jobs that have let go of their blocks."""
        outcomes, self._refused = self._refused, []
        ended = [outcome.number for outcome in outcomes]
        for number, job in list(self._running.items()):
            transfer = job.transfer
            if not transfer.done():
                if self._is_worth_waiting_for(job):
                    continue
                transfer.abandon()
            del self._running[number]
            seconds = self._clock() - job.started_at
            outcomes.append(Outcome(number, transfer.direction, self._tokens(job), seconds))
            # An abandoned store is never committed, so its source is free at once.
            if transfer.direction is Direction.STORE:
                ended.append(number)
            else:
                self._late[number] = transfer
        for number in [number for number, transfer in self._late.items() if transfer.done()]:
            del self._late[number]
            ended.append(number)
        return outcomes, ended

    def abandon_all(self) -> None:
        """Every job that has not been reported will count as failed, even one that is done."""
        for job in self._running.values():
            job.transfer.abandon()

    def abandon_unfinished(self) -> None:
        for job in self._running.values():
            if not job.transfer.done():
                job.transfer.abandon()

    def may_finish_soon(self) -> bool:
        """Whether any job is unfinished and still worth waiting for."""
        jobs = self._running.values()
        return any(not job.transfer.done() and self._is_worth_waiting_for(job) for job in jobs)

    def writing_loads(self) -> list[int]:
        """Return the numbers of the loads that may still write to their blocks, reported or not."""
        transfers = {number: job.transfer for number, job in self._running.items()} | self._late
        return [
            number
            for number, transfer in transfers.items()
            if transfer.direction is Direction.LOAD and not transfer.done()
        ]

    def _is_worth_waiting_for(self, job: _RunningJob) -> bool:
        is_in_time = self._clock() < job.started_at + job.transfers.timeout_s
        return is_in_time and job.transfers.healthy and not job.transfer.abandoned

    def _tokens(self, job: _RunningJob) -> int | None:
        transfer = job.transfer
        if transfer.abandoned or transfer.cancelled():
            return None
        error = transfer.exception()
        if not error:
            return transfer.result()
        # The link warns of an outage itself, and a fault that repeats is worth one line.
        is_news = not isinstance(error, Headless) and str(error) != self._last_failure
        if is_news and job.transfers.healthy:
            self._last_failure = str(error)
            log.warning("kvshm: a %s failed, and inference goes on: %s", transfer.direction, error)
        return None
