"""Counts the clients of another release, which get no session and so appear nowhere else."""

import logging
from typing import Any

from kvshm.server.feature import Feature

log = logging.getLogger(__name__)


class TurnedAway(Feature):
    """It counts attempts, as nothing tells such clients apart. An engine tries once a second."""

    def __init__(self) -> None:
        self._attempts = 0

    def note(self, reason: str) -> None:
        if not self._attempts:
            log.warning("turned a client away, and will count any more in the status: %s", reason)
        self._attempts += 1

    def status(self) -> dict[str, Any]:
        return {"turned_away_clients_total": self._attempts}
