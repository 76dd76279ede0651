"""Follows the requests that ask for an explanation, and under debug logging all of them.

vLLM's own cache knows nothing of kvshm's tags, so its hit may tell what was asked under another
tag. An engine that has seen a tag therefore leaves that hit out of its replies, though not its log.
"""

from dataclasses import dataclass, replace
from typing import Any

from kvshm.connector.lookups import PendingAnswer
from kvshm.connector.vllm import explanation
from kvshm.connector.vllm.explanation import Explanation
from kvshm.connector.vllm.scheduler.feature import Feature
from kvshm.connector.vllm.scheduler.request import Phase, RequestState


@dataclass(frozen=True)
class _Start:
    """How things stood when vLLM first gave a request blocks."""

    obstacle: str | None  # why it could not hit at all
    answer: PendingAnswer | None = None  # to its lookup; it may come only later
    asked_chunks: int = 0
    chunk_tokens: int = 1
    is_loading: bool = False

    @classmethod
    def of(cls, state: RequestState) -> "_Start":
        keys = state.keys
        if state.uncached_reason or not state.may_load:
            return cls(state.uncached_reason or "skipped")
        if not (keys and keys.lookup):
            return cls("no_answer")
        lookup, is_loading = keys.lookup, state.phase is Phase.LOADING
        return cls(None, lookup.answer, lookup.asked_chunks, keys.blocks.chunk_tokens, is_loading)

    def why_hit_ends(self, own_tokens: int | None, has_loaded: bool) -> str | None:
        """None if it takes in every whole chunk. Without `own_tokens`, it is kvshm's hit alone."""
        if self.obstacle:
            return self.obstacle
        if self.is_loading and not has_loaded:
            return "load_failed"
        found_chunks = (self.answer and self.answer.chunks) or 0
        own_chunks = found_chunks if own_tokens is None else own_tokens // self.chunk_tokens
        if found_chunks > own_chunks and not self.is_loading:
            return "not_loaded"
        reached = max(found_chunks, own_chunks)
        if reached >= self.asked_chunks:
            return None
        misses = self.answer.misses if self.answer else []
        return next((reason for reason, end in misses if end > reached), "no_answer")


@dataclass
class _Record:
    start: _Start | None = None
    own_tokens: int = 0
    loaded_tokens: int = 0
    l2_tokens: int = 0
    computed_tokens: int = 0


class Explanations(Feature):
    """What a request loads or computes again after a preemption counts again."""

    def __init__(self) -> None:
        self._records: dict[RequestState, _Record] = {}
        self._has_seen_tags = False

    def on_new_request(self, state: RequestState) -> None:
        self._has_seen_tags |= bool(state.tags)
        if explanation.is_logged() or explanation.is_asked_for(state.request):
            state.is_explained = True
            self._records[state] = _Record()

    def on_admitted(self, state: RequestState) -> None:
        record = self._records.get(state)
        if record and not record.computed_tokens:  # later it would hit its own blocks
            record.own_tokens = state.local_tokens
            record.start = record.start or _Start.of(state)

    def on_loaded(self, state: RequestState) -> None:
        if record := self._records.get(state):
            record.loaded_tokens += state.offered_tokens
            record.l2_tokens += state.from_l2.tokens

    def on_step(self, output: Any) -> None:
        for state, record in self._records.items():
            request = state.request
            left = max(0, request.num_prompt_tokens - request.num_computed_tokens)
            record.computed_tokens += min(
                left, output.num_scheduled_tokens.get(request.request_id, 0)
            )

    def reply_params(self, state: RequestState) -> dict[str, Any]:
        record = self._records.get(state)
        if not record:
            return {}
        start, has_loaded = record.start or _Start("aborted"), record.loaded_tokens > 0
        reason = start.why_hit_ends(record.own_tokens, has_loaded)
        found = Explanation(
            record.own_tokens,
            record.loaded_tokens,
            record.l2_tokens,
            record.computed_tokens,
            reason,
        )
        found.write_to_log(state.request)
        if self._has_seen_tags:
            reason = start.why_hit_ends(None, has_loaded)
            found = replace(found, own_tokens=None, computed_tokens=None, reason=reason)
        return found.reply_params(state.request)

    def on_request_finished(self, state: RequestState) -> None:
        self._records.pop(state, None)
