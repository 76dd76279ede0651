"""Tells why a lookup's hit ends where it does: to a client that asks, and to the debug log."""

import logging

from kvshm.server.feature import Feature
from kvshm.server.sessions import ServerSession
from kvshm.server.status.miss_analysis import MissAnalysis
from kvshm.transport.protocol.messages import KEY_BYTES, Done, Lookup

log = logging.getLogger(__name__)


class LookupReasons(Feature):
    """A reason goes by the lookup's own keys, so it tells nothing of another salt or namespace."""

    def __init__(self, analysis: MissAnalysis) -> None:
        self._analysis = analysis

    def add_to_answer(self, session: ServerSession, lookup: Lookup, answer: Done) -> None:
        if not (lookup.explain or log.isEnabledFor(logging.DEBUG)):
            return
        misses = self._analysis.misses_of(lookup, answer.chunks)
        if lookup.explain:
            answer.misses = misses
        tokens = lookup.namespace.chunk_tokens
        log.debug(
            "looked up %d tokens%s for %r: found %d, %d of them in L2%s",
            len(lookup.keys) // KEY_BYTES * tokens,
            " again" if lookup.repeated else "",
            session.label,
            answer.chunks * tokens,
            answer.l2_chunks * tokens,
            "".join(f"; {reason} up to {end * tokens}" for reason, end in misses),
        )
