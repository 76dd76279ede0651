"""Learns which prompts return and when, and from that what each is worth keeping. No I/O.

Prompts of one *kind* have the same traits. Each trait's value makes a return more or less likely
by a factor, and kinds whose factors multiply to about the same share a *grade*. A grade's worth at
some age is the most returns to be expected for each unit of time that a prompt is kept, over every
choice of how long to keep it: the hit density of "LHD" (Beckmann, Chen and Cidon, NSDI 2018).

Time is counted in prompts.
"""

import bisect

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

GRADES = 17
_GRADES_PER_DOUBLING = 5
_TRAITS = 8, 8, 16  # how many values each is told apart by
_KINDS = int(np.prod(_TRAITS))
_MAX_AGE = 1 << 18
_EDGES = np.unique(np.geomspace(1, _MAX_AGE, 56).astype(int))  # where each bucket of ages starts
_EDGE_LIST = _EDGES.tolist()
_BUCKETS = len(_EDGES)
_WIDTHS = np.diff(_EDGES, append=2 * _MAX_AGE)
_HORIZONS = np.add.outer([1, 2, 3, 4, 6, 8, 12, 16, 24, 32], range(_BUCKETS)).clip(max=_BUCKETS)
_PERIOD = 128  # between two lessons
_RING = _MAX_AGE + _PERIOD
_HALF_LIFE = 8192  # of what has been learned
# With less evidence than this, a trait's value or a grade is taken to be like the others.
_PRIOR_RETURNS = 2
_PRIOR_PROMPTS = 100


def kind_of(turn: int, new_chunks: int, pause: int) -> int:
    """Number a prompt's traits. `pause` is the time since its conversation's last turn, or 0."""
    turns, growths, pauses = _TRAITS
    kind = min(turn, turns - 1) * growths + min(new_chunks.bit_length(), growths - 1)
    return kind * pauses + min(pause.bit_length(), pauses - 1)


class ReturnModel:
    """Counts how long prompts of each kind take to return, and now and then grades them anew."""

    def __init__(self) -> None:
        self.grade_of = [GRADES // 2] * _KINDS
        self._worth = [[0.0] * _BUCKETS] * GRADES
        # By kind and bucket: how many prompts have reached that age, and returned at it.
        self._reached = np.zeros((_KINDS, _BUCKETS))
        self._returned = np.zeros((_KINDS, _BUCKETS))
        # By a prompt's number, in a ring.
        self._kinds = np.zeros(_RING, np.uint16)
        self._lifetimes = np.zeros(_RING, np.int32)

    def worth(self, grade: int, age: int) -> float:
        return self._worth[grade][_bucket(age + 1)]  # its chance at `age` has passed

    def arrived(self, number: int, kind: int) -> None:
        self._kinds[number % _RING], self._lifetimes[number % _RING] = kind, _MAX_AGE
        if number % _PERIOD == 0:
            self._count_ages(number)
            self._rank()
            self.fade(0.5 ** (_PERIOD / _HALF_LIFE))

    def returned(self, number: int, kind: int, age: int) -> None:
        if age < _MAX_AGE:
            self._lifetimes[number % _RING] = age
            self._returned[kind, _bucket(age)] += 1

    def fade(self, share_kept: float) -> None:
        """Give less weight to all that has been learned so far."""
        self._reached *= share_kept
        self._returned *= share_kept

    def _count_ages(self, now: int) -> None:
        """Only the prompts that have entered a bucket since the last lesson need looking at."""
        entered = (now - _EDGES[:, None] - np.arange(_PERIOD)) % _RING
        cells = self._kinds[entered].astype(int) * _BUCKETS + np.arange(_BUCKETS)[:, None]
        waiting = self._lifetimes[entered] >= _EDGES[:, None]
        np.add.at(self._reached.ravel(), cells[waiting], 1.0)

    def _rank(self) -> None:
        seen = np.flatnonzero(self._reached[:, 0])  # few of the kinds, as a rule
        reached, returned = self._reached[seen], self._returned[seen]
        usual = returned.sum(0) / (reached.sum(0) + 1)  # the chance in each bucket
        returns, expected = np.zeros((2, _KINDS))
        returns[seen], expected[seen] = returned.sum(1), (reached * usual).sum(1)
        factors = _factors(returns, expected)
        grades = (np.log2(factors) * _GRADES_PER_DOUBLING).round() + GRADES // 2
        grades = grades.clip(0, GRADES - 1).astype(int)
        prior = np.outer(2 ** ((np.arange(GRADES) - GRADES // 2) / _GRADES_PER_DOUBLING), usual)
        returned = _by_grade(returned, grades[seen]) + _PRIOR_PROMPTS * prior
        reached = _by_grade(reached, grades[seen]) + _PRIOR_PROMPTS
        chance = (returned / reached).clip(max=0.95)
        self.grade_of, self._worth = grades.tolist(), _hit_density(chance).tolist()


def _bucket(age: int) -> int:
    return bisect.bisect_right(_EDGE_LIST, age, lo=1) - 1


def _by_grade(counts: Floats, grades: NDArray[np.int64]) -> Floats:
    """Sum the kinds' rows for each grade. A matrix product would set BLAS's threads spinning."""
    sums = np.zeros((GRADES, _BUCKETS))
    np.add.at(sums, grades, counts)
    return sums


def _factors(returns: Floats, expected: Floats) -> Floats:
    """How much likelier than usual each kind is to return.

    Each trait is fitted in turn to what the others leave unexplained.
    """
    returns, expected = returns.reshape(_TRAITS), expected.reshape(_TRAITS)
    factors = np.ones(_TRAITS)
    for others in (1, 2), (0, 2), (0, 1):
        seen = returns.sum(others, keepdims=True) + _PRIOR_RETURNS
        factors *= seen / ((expected * factors).sum(others, keepdims=True) + _PRIOR_RETURNS)
    return factors.ravel()


def _hit_density(chance: Floats) -> Floats:
    """From the chance of a return, compute the worth of keeping. Both are by grade and bucket."""
    waiting = np.cumprod(1 - chance, 1) / (1 - chance)  # the share that reaches each bucket
    returns = _until_horizons(waiting * chance)
    time_kept = _until_horizons(waiting * (1 - chance / 2) * _WIDTHS)
    density: Floats = (returns / time_kept).max(1)
    return density


def _until_horizons(amounts: Floats) -> Floats:
    """By grade, horizon and bucket: the sum from that bucket up to that horizon."""
    rest = np.zeros((GRADES, _BUCKETS + 1))
    rest[:, :-1] = np.cumsum(amounts[:, ::-1], 1)[:, ::-1]
    return rest[:, None, :-1] - rest[:, _HORIZONS]
