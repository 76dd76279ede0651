"""Which weights an engine has, by its ranks' reports, and whether it may share their KV.

The engine's *original* weights are known by their files, unless it must go by their content. Any
others are known by the digests of all ranks, and while they change, not at all.

A reset of the connector hides the entries of all weights that the engine could have hit: its
original ones, and those under which a request has run. So an engine that was given new weights,
and is reset before its next request, goes on sharing.
"""

import secrets
from collections.abc import Mapping
from typing import NamedTuple

from kvshm.connector.vllm.keys.encoding import digest
from kvshm.connector.vllm.step_messages import RankWeights, Updates

_ORIGINAL = b"original"
_RESET = (
    "its connector was reset, which vLLM's sleep and pause do by default, and it has had no new "
    "weights since; with reset_connector=False (vLLM 0.34 and later) an engine goes on sharing"
)


class Sharing(NamedTuple):
    """What the engine's weights contribute to its namespace."""

    content: bytes = b""  # the digest of all ranks' weights; empty if they are known by their files
    secret: bytes = b""  # empty if the engine shares its entries with others
    why_private: str = ""


class EngineWeights:
    def __init__(self, ranks: int, is_known_by_content: bool) -> None:
        self._reports = [RankWeights()] * ranks
        self._is_known_by_content = is_known_by_content
        self._name: bytes | None = _ORIGINAL  # of the present weights; None while they change
        self._served, self._hidden = {_ORIGINAL}, set[bytes]()
        # Random, because with a counter two engines that were each reset once would share KV.
        self._secret = secrets.token_bytes(16)

    @property
    def updates(self) -> Updates:
        return {rank: each.updates for rank, each in enumerate(self._reports) if each.updates}

    def learn(self, reports: Mapping[int, RankWeights]) -> bool:
        """Return whether the weights may have changed. A step's report can come late."""
        has_changed = False
        for rank, report in reports.items():
            known = self._reports[rank]
            self._is_known_by_content |= not report.has_files
            has_changed |= report.updates > known.updates
            if (report.updates, report.has_looked) > (known.updates, known.has_looked):
                self._reports[rank] = report
        if has_changed:
            self._name = self._name_now()
        return has_changed

    def note_request(self) -> None:
        if self._name:
            self._served.add(self._name)

    def reset(self) -> None:
        self._hidden |= self._served
        self._secret = secrets.token_bytes(16)

    def sharing(self) -> Sharing | None:
        """None while the weights change, so that nothing is loaded or stored."""
        if not self._name:
            return None
        by_files = self._name == _ORIGINAL and not self._is_known_by_content
        if not by_files and (gap := self._gap()):
            reason = f"its weights cannot be known by their content: {gap}"
            return Sharing(self._name, self._secret, reason)
        content = b"" if by_files else self._content()
        if self._name in self._hidden:
            return Sharing(content, self._secret, _RESET)
        return Sharing(content)

    def _name_now(self) -> bytes | None:
        if any(report.is_changing for report in self._reports):
            return None
        if all(report.is_original for report in self._reports):
            return _ORIGINAL
        return secrets.token_bytes(16) if self._gap() else self._content()

    def _content(self) -> bytes:
        return digest([report.digest for report in self._reports])

    def _gap(self) -> str:
        for rank, report in enumerate(self._reports):
            if report.gap or not report.digest:
                return report.gap or f"rank {rank} has not digested its own"
        return ""
