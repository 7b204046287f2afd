"""Tests whether batches are drawn independently. Shuffled or replayed ones have the right rates.

Claim: under Poisson sampling, `findings` is not empty with probability `level` at most.

Argument: the canaries of one group in one table are alike, and share their INO weight. So given how
many of them are marked at each step of each run, the marked sets are uniform and independent. The
overlaps of each set with one earlier set are then independent and hypergeometric. Their total is
distributed as a sum of independent coins, to which Bernstein's inequality applies.
"""

import collections
import math

import numpy as np

from tf_idp.evaluation.metrics import Array

_MOST_KEPT = 2**27  # Marks of the first run. Later steps are not compared with the second's.
_STEPS = "Sampling is not Poisson: whether a record is drawn depends on the step before."
_RUNS = "Sampling is not secret: the batches of one run tell of those of another."


class Overlaps:
    """Compares the faint run's batches with each other, and with the plan's own run before it."""

    def __init__(self, included: Array) -> None:
        self._included = included
        tables, groups, _ = np.nonzero(included)
        self._kinds = tables * included.shape[1] + groups
        self._sizes = np.bincount(self._kinds)
        self._hints: collections.deque[Array] = collections.deque()
        self._last: Array | None = None
        self._totals = {_STEPS: np.zeros(2), _RUNS: np.zeros(2)}  # Excess, and its variance.

    def add_hints(self, likely: Array) -> None:
        """The canaries that look drawn at the first run's next step."""
        if len(self._hints) * len(self._kinds) < _MOST_KEPT:
            self._hints.append(np.packbits(likely[self._included]))

    def add_batch(self, drawn: Array) -> None:
        """Those that were drawn at the faint run's next step."""
        batch = drawn[self._included]
        if self._last is not None:
            self._totals[_STEPS] += self._excess(batch, self._last)
        if self._hints:
            hints = np.unpackbits(self._hints.popleft(), count=len(batch)).astype(bool)
            self._totals[_RUNS] += self._excess(batch, hints)
        self._last = batch

    def findings(self, level: float) -> list[str]:
        exponent = math.log(2 * len(self._totals) / level)
        return [
            text
            for text, (excess, variance) in self._totals.items()
            if excess**2 > 2 * exponent * (variance + abs(excess) / 3) + 1e-6
        ]

    def _excess(self, first: Array, second: Array) -> tuple[float, float]:
        sizes = self._sizes
        one, other = (
            np.bincount(self._kinds[each], minlength=len(sizes)) / np.maximum(sizes, 1)
            for each in (first, second)
        )
        spread = one * (1 - one) * other * (1 - other)
        variance = spread @ (sizes**2 / np.maximum(sizes - 1, 1))
        return float(np.count_nonzero(first & second) - sizes @ (one * other)), float(variance)
