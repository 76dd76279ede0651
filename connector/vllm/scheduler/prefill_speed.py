"""How fast this engine computes prompts, as measured on its own steps. No I/O.

A step is timed from when the engine was free to run it until its output came back. Only steps with
much prefill count, since a small one takes about as long whatever it holds. Steps that overlap, as
under asynchronous scheduling or in a pipeline, lend each other time, so several make one sample.
"""

import collections
from collections.abc import Callable, Iterable
from typing import NamedTuple

_DECODE_TOKENS = 16  # a request with no more than this in a step is decoding, with its drafts
_MIN_STEP_TOKENS = 256
_STEPS_PER_SAMPLE = 8
_SAMPLES = 64


class _Step(NamedTuple):
    prefill_tokens: int
    scheduled_at: float


class _Sample(NamedTuple):
    tokens: int
    seconds: float


class PrefillSpeed:
    """The median of the latest samples, by tokens, so that a warm-up or a pause does not count."""

    def __init__(self, max_step_tokens: int, clock: Callable[[], float]) -> None:
        self.tokens_per_s: float | None = None  # until the engine has computed a prompt
        self._min_step_tokens = max(1, min(_MIN_STEP_TOKENS, max_step_tokens // 2))
        self._clock = clock
        self._running = collections.deque[_Step]()
        self._ended_at = clock()
        self._overlapping: list[_Sample] = []  # the steps that will make the next sample
        self._samples = collections.deque[_Sample](maxlen=_SAMPLES)

    def seconds_for(self, tokens: int) -> float | None:
        return tokens / self.tokens_per_s if self.tokens_per_s else None

    def step_scheduled(self, tokens_by_request: Iterable[int]) -> None:
        prefill_tokens = sum(tokens for tokens in tokens_by_request if tokens > _DECODE_TOKENS)
        self._running.append(_Step(prefill_tokens, self._clock()))

    def step_ended(self) -> None:
        """The oldest step that is running has given its output."""
        if not self._running:
            return
        step, now = self._running.popleft(), self._clock()
        seconds = now - max(step.scheduled_at, self._ended_at)
        self._ended_at = now
        counts = step.prefill_tokens >= self._min_step_tokens
        if counts:
            self._overlapping.append(_Sample(step.prefill_tokens, seconds))
        may_go_on = counts and self._running and len(self._overlapping) < _STEPS_PER_SAMPLE
        if self._overlapping and not may_go_on:
            self._take_sample()

    def _take_sample(self) -> None:
        steps, self._overlapping = self._overlapping, []
        sample = _Sample(sum(it.tokens for it in steps), sum(it.seconds for it in steps))
        if sample.seconds <= 0:
            return
        self._samples.append(sample)
        tokens_to_middle = sum(it.tokens for it in self._samples) / 2
        for tokens, seconds in sorted(self._samples, key=lambda it: it.seconds / it.tokens):
            tokens_to_middle -= tokens
            if tokens_to_middle <= 0:
                self.tokens_per_s = tokens / seconds
                return
