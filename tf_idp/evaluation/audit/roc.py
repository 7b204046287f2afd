"""How well scores tell members from non-members. A higher score says "member"."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from scipy import stats

from tf_idp.evaluation import metrics
from tf_idp.evaluation.audit.bounds import least_rate
from tf_idp.evaluation.metrics import Array, Estimate

FALSE_POSITIVE_RATES = (0.001, 0.01)
_POINTS = 150


@dataclasses.dataclass(frozen=True)
class Attack:
    """One attack's success on one group. Estimates are `(value, low, high)`.

    Attributes:
        auc: The area under the ROC curve; 0.5 is guessing.
        true_positive_rates: The share of members found, at the false-positive rates 0.001 and 0.01.
            It is NaN where the non-members are too few to show so low a rate.
        least_rates: Lower bounds on those rates, which hold together with those of the report's
            other groups and attacks.
        curve: False-positive rates, and the true-positive rates at them.
    """

    auc: Estimate
    true_positive_rates: Mapping[float, Estimate]
    least_rates: Mapping[float, float] = dataclasses.field(repr=False)
    curve: tuple[Array, Array] = dataclasses.field(repr=False, compare=False)


def measure(members: Array, others: Array, confidence: float, attacks: int = 1) -> Attack:
    """`attacks` is how many results are judged together, this one included."""
    jointly = 1 - 2 * (1 - confidence) / (attacks * len(FALSE_POSITIVE_RATES))  # One side counts.
    scores = np.concatenate([members, others])
    labels = np.repeat([1, 0], [len(members), len(others)])
    members = np.sort(members)
    # The k-th of n non-members' scores, from the top, is passed by k / (n + 1) of new ones.
    thresholds = np.concatenate([[np.inf], np.sort(others)[::-1], [-np.inf]])
    ranks = np.unique(np.geomspace(1, len(others) + 1, _POINTS).round().astype(int))
    return Attack(
        metrics.auc(labels, np.column_stack([-scores, scores]), confidence),
        {rate: _found(members, thresholds, rate, confidence) for rate in FALSE_POSITIVE_RATES},
        {
            rate: _found(members, thresholds, rate, max(jointly, confidence)).low
            for rate in FALSE_POSITIVE_RATES
        },
        (ranks / (len(others) + 1), _above(members, thresholds[ranks]) / len(members)),
    )


def _above(members: Array, thresholds: Array) -> Array:
    return len(members) - np.searchsorted(members, thresholds, side="right")


def _found(members: Array, thresholds: Array, rate: float, confidence: float) -> Estimate:
    """The interval allows for the threshold's own uncertainty, which at low rates is most of it.

    The number of non-members above the true threshold is binomial, so two of their scores bracket
    it. Clopper and Pearson's bounds are taken at those. Each of the four gets an equal level.
    """
    others, count, level = len(thresholds) - 2, len(members), (1 - confidence) / 4
    rank = int(rate * (others + 1) + 1e-9)
    if rank == 0:
        return Estimate()
    strict, lax = stats.binom.ppf([level, 1 - level], others, rate).astype(int)
    missed = np.searchsorted(members, thresholds[lax + 1], side="left")
    return Estimate(
        float(_above(members, thresholds[rank]) / count),
        float(least_rate(_above(members, thresholds[strict]), count, level)),
        float(1 - least_rate(missed, count, level)),
    )
