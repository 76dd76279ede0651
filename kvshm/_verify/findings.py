"""What the trials on one route found, and whether that shows kvshm to be right. No I/O.

Two answers are compared by the distance between their logprobs. A hit computes the rest of its
prompt in other batches than a recomputation does, which rounds differently. So the allowance comes
from the engine itself: from how far vLLM's own hits are from a recomputation, and from each other.
"""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

FAR = 1000.0  # the distance of an answer that is not made of numbers
_LEAST_ALLOWANCE = 1e-3
_MARGIN = 4  # times the engine's own differences

Logprobs = Mapping[int, float]


class Trial(Struct):
    """One prompt, answered three ways. The fields for vLLM's own hit are None if it had none."""

    name: str
    prompt_tokens: int
    loaded_tokens: int
    own_tokens: int
    from_recomputed: float  # the distance of kvshm's hit, like the next
    from_own: float | None
    own_from_recomputed: float | None
    recomputed_s: float | None  # to the first token, like the next two
    own_s: float | None
    loaded_s: float | None


class Findings(Struct):
    vllm_release: str
    route: str
    chunk_tokens: int
    trials: list[Trial]
    own_from_own: float  # between repeats of one of vLLM's own hits
    after_failed_load: float  # from a recomputation, like the next
    after_wrong_load: float

    @property
    def rounding(self) -> float | None:
        """The most that vLLM's own hits differ by themselves. None if it had none."""
        own = [t.own_from_recomputed for t in self.trials if t.own_from_recomputed is not None]
        return max(*own, self.own_from_own) if own else None

    @property
    def allowance(self) -> float:
        """How far an answer may be from a recomputation: well short of where wrong KV takes it."""
        if self.rounding is None:
            return max(_LEAST_ALLOWANCE, self.after_wrong_load / 10)
        return max(_LEAST_ALLOWANCE, min(_MARGIN * self.rounding, self.after_wrong_load / 2))

    @property
    def allowance_from_own(self) -> float:
        """How far a hit may be from vLLM's own of the same length, which has the very same KV."""
        return max(_LEAST_ALLOWANCE, _MARGIN * self.own_from_own)

    def faults(self) -> Iterator[str]:
        """Each reason why this route is not proved."""
        rounding = self.rounding or 0.0
        if self.after_wrong_load <= 2 * max(_LEAST_ALLOWANCE, rounding):
            yield (
                "nothing is proved, since wrong KV would not be noticed: another prompt's moves "
                f"the answer by {self.after_wrong_load:.3g}, and vLLM's own hit by {rounding:.3g}. "
                "Dummy weights do that, and so does a vLLM whose own hits are wrong"
            )
            return
        for trial in self.trials:
            if fault := self._fault_of(trial):
                yield f"{trial.name}: {fault}"
        if self.after_failed_load > self.allowance:
            yield (
                f"after a failed load the answer is wrong: {self.after_failed_load:.3g} from a "
                f"recomputation, and {self.allowance:.3g} is allowed"
            )

    def _fault_of(self, trial: Trial) -> str | None:
        if not trial.loaded_tokens:
            return "kvshm loaded nothing, where vLLM's own cache hit" if trial.own_tokens else None
        comparisons = [("a recomputation", trial.from_recomputed, self.allowance)]
        if trial.from_own is not None and trial.own_tokens == trial.loaded_tokens:
            comparisons.append(("vLLM's own hit", trial.from_own, self.allowance_from_own))
        for other, found, allowed in comparisons:
            if found > allowed:
                return f"the hit is wrong: {found:.3g} from {other}, and {allowed:.3g} is allowed"
        return None


def distance(
    tokens: Sequence[int],
    logprobs: Sequence[Logprobs],
    other_tokens: Sequence[int],
    other_logprobs: Sequence[Logprobs],
) -> float:
    """The mean difference in the likeliest tokens' logprobs, at the place where that is largest.

    Rounding can tip a choice between two tokens, so the places after such a one are left out.
    """
    largest = 0.0
    for token, other_token, place, other_place in zip(
        tokens, other_tokens, logprobs, other_logprobs, strict=True
    ):
        largest = max(largest, _mean_difference(place, other_place))
        if token != other_token:
            break
    return largest


def _mean_difference(one: Logprobs, other: Logprobs) -> float:
    """A token that one list lacks counts there as no likelier than the list's last."""
    if any(map(math.isnan, [*one.values(), *other.values()])):
        return FAR
    last, other_last = min(one.values()), min(other.values())
    pairs = ((one.get(token, last), other.get(token, other_last)) for token in {*one, *other})
    return min(FAR, statistics.fmean(0.0 if a == b else abs(a - b) for a, b in pairs))
