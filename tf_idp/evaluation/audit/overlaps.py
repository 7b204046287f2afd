"""Tests whether batches are drawn independently. Shuffled or replayed ones have the right rates.

Claim: under Poisson sampling, `findings` is not empty with probability `level` at most.

Argument: the canaries of one group in one table are alike, and share their INO weight. So given how
many of them are marked at each step of each run, the marked sets are uniform and independent. Each
is compared with a set that earlier steps choose, but whose size those counts fix. Whatever came
before, the overlap then has one hypergeometric law, so the overlaps are independent. Their total is
distributed as a sum of independent coins, to which Bernstein's inequality applies.

At a rate q, only a share q of a batch is due to be in the batch before, which is too few to miss.
So each is also compared with the half of the canaries that has been drawn most. Shuffling shuns
that half, and a replayed epoch favours it.
"""

import collections
import math

import numpy as np

from tf_idp.evaluation.metrics import Array

_MOST_KEPT = 2**27  # Marks of the first run. Later steps are not compared with the second's.
_STEPS = "Sampling is not Poisson: whether a record is drawn depends on the step before."
_PAST = "Sampling is not Poisson: whether a record is drawn depends on how often it has been."
_RUNS = "Sampling is not secret: the batches of one run tell of those of another."


class Overlaps:
    """Compares the faint run's batches with each other, and with the plan's own run before it."""

    def __init__(self, included: Array) -> None:
        self._included = included
        tables, groups, _ = np.nonzero(included)
        self._kinds = tables * included.shape[1] + groups
        self._sizes = np.bincount(self._kinds)
        places = np.arange(len(self._kinds)) - np.searchsorted(self._kinds, self._kinds)
        self._upper_halves = 2 * places >= self._sizes[self._kinds]
        self._times_drawn = np.zeros(len(self._kinds), np.int64)
        self._hints: collections.deque[Array] = collections.deque()
        self._last: Array | None = None
        # Each comparison's excess over its mean, and the variance of that.
        self._totals = {text: np.zeros(2) for text in (_STEPS, _PAST, _RUNS)}

    def add_hints(self, likely: Array) -> None:
        """The canaries that look drawn at the first run's next step."""
        if len(self._hints) * len(self._kinds) < _MOST_KEPT:
            self._hints.append(np.packbits(likely[self._included]))

    def add_batch(self, drawn: Array) -> None:
        """Those that were drawn at the faint run's next step."""
        batch = drawn[self._included]
        if self._last is not None:
            self._totals[_STEPS] += self._excess(batch, self._last)
            self._totals[_PAST] += self._excess(batch, self._most_drawn())
        if self._hints:
            hints = np.unpackbits(self._hints.popleft(), count=len(batch)).astype(bool)
            self._totals[_RUNS] += self._excess(batch, hints)
        self._last = batch
        self._times_drawn += batch

    def findings(self, level: float) -> list[str]:
        exponent = math.log(2 * len(self._totals) / level)
        return [
            text
            for text, (excess, variance) in self._totals.items()
            if excess**2 > 2 * exponent * (variance + abs(excess) / 3) + 1e-6
        ]

    def _most_drawn(self) -> Array:
        chosen = np.empty_like(self._upper_halves)
        chosen[np.lexsort((self._times_drawn, self._kinds))] = self._upper_halves
        return chosen

    def _excess(self, first: Array, second: Array) -> tuple[float, float]:
        sizes = self._sizes
        one, other = (
            np.bincount(self._kinds[each], minlength=len(sizes)) / np.maximum(sizes, 1)
            for each in (first, second)
        )
        spread = one * (1 - one) * other * (1 - other)
        variance = spread @ (sizes**2 / np.maximum(sizes - 1, 1))
        return float(np.count_nonzero(first & second) - sizes @ (one * other)), float(variance)
