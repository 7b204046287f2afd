"""Estimates with confidence intervals. Each array has one row for each record of the sample."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from tf_idp.evaluation.samples import Sample, student_quantile
from tf_idp.privacy import arguments

Array = NDArray[Any]
_BINS, _RESAMPLES, _MOST_RESAMPLES = 10, 200, 2000


class Estimate(NamedTuple):
    """A value and its confidence interval. NaN stands for what the records cannot tell."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def checked_confidence(confidence: object) -> float:
    wanted = "a number between 0 and 1, such as 0.95"
    return arguments.number("confidence", confidence, wanted, lambda v: 0 < v < 1)


def mean(
    values: Array, sample: Sample, least: float = -math.inf, most: float = math.inf
) -> Estimate:
    """With Student's interval, cut to the range that the mean can have."""
    with np.errstate(invalid="ignore"):
        value = float(sample.average(values))
    if not (sample.has_several_people and math.isfinite(value)):
        return Estimate(value)
    margin = sample.critical_value * sample.standard_error(sample.influence(values))
    return Estimate(value, max(least, value - margin), min(most, value + margin))


def proportion(hits: Array, sample: Sample) -> Estimate:
    """With Wilson's interval, at Korn and Graubard's effective sample size."""
    value, size = float(sample.average(hits)), sample.effective_people
    error, records = sample.standard_error(sample.influence(hits)), sample.effective_records
    if error > 1e-12:  # With no spread to go by, a person's records count as one.
        size = min(records, value * (1 - value) / error**2 * len(sample) / (len(sample) - 1))
        size *= (student_quantile(sample.confidence, records) / sample.critical_value) ** 2
    # SciPy's Wilson interval takes only whole counts.
    pull = special.ndtri((1 + sample.confidence) / 2) ** 2 / size
    centre = (value + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * max(value * (1 - value), 0) + pull**2 / 4) / (1 + pull)
    low, high = np.clip([centre - margin, centre + margin], [0, value], [value, 1])
    return Estimate(value, float(low), float(high))


def auc(labels: Array, scores: Array, confidence: float) -> Estimate:
    """`mean_auc` for independent, unweighted records, with a column of scores for each class."""
    rows, observed = np.arange(len(labels)), labels[:, None] == np.arange(scores.shape[1])
    return mean_auc(
        observed.astype(float), scores, Sample(rows, np.ones(len(rows)), rows, confidence)
    )


def mean_auc(observed: Array, predicted: Array, sample: Sample) -> Estimate:
    """The mean AUC of the columns in which both 0 and 1 occur, with DeLong's interval."""
    columns = np.flatnonzero(np.ptp(observed, axis=0))
    if len(columns) == 0 or not np.isfinite(predicted).all():
        return Estimate()
    areas, influence = [], np.zeros(len(sample))
    for column in columns:
        ranks = np.unique(predicted[:, column], return_inverse=True)[1]
        positive, negative = (sample.weights * (observed[:, column] == side) for side in (1, 0))
        positive, negative = positive / positive.sum(), negative / negative.sum()
        # For each record, the share of the other side that is on the right side of it.
        above, below = share_below(ranks, negative), 1 - share_below(ranks, positive)
        areas.append(positive @ above)
        influence += positive * (above - areas[-1]) + negative * (below - areas[-1])
    return _around(np.mean(areas), sample.standard_error(influence) / len(columns), sample)


def share_below(ranks: Array, shares: Array) -> Array:
    """For each record, the sum of `shares` over lower ranks and half of that over its own."""
    tied = np.bincount(ranks, shares)
    return (np.cumsum(tied) - tied / 2)[ranks]


def calibration_error(hits: Array, sureness: Array, sample: Sample) -> Estimate:
    """The expected calibration error of the top class over ten bins, with a bootstrap interval."""
    if not np.isfinite(sureness).all():
        return Estimate()
    excess = sample.weights * (sureness - hits)
    bins = np.minimum((sureness * _BINS).astype(int), _BINS - 1)

    def error(rows: Array) -> float:
        return float(
            np.abs(np.bincount(bins[rows], excess[rows])).sum() / sample.weights[rows].sum()
        )

    spread = np.std([error(rows) for rows in sample.resamples(_RESAMPLES)])
    return _around(error(np.arange(len(sample))), spread, sample)


def r_squared(observed: Array, predicted: Array, sample: Sample) -> Estimate:
    """One less the unexplained share of the variance, by the delta method on that share's log."""
    if not (np.ptp(observed, axis=0).any() and np.isfinite(predicted).all()):
        return Estimate()
    errors = np.square(predicted - observed).sum(axis=1)
    spreads = np.square(observed - sample.average(observed)).sum(axis=1)
    error, spread = float(sample.average(errors)), float(sample.average(spreads))
    if error == 0:
        return Estimate(1.0)
    influence = sample.influence(errors / error - spreads / spread)
    factor = math.exp(min(sample.critical_value * sample.standard_error(influence), 700))
    share = error / spread
    return Estimate(1 - share, 1 - share * factor, 1 - share / factor)


def bootstrapped(statistic: Callable[[Array], float], sample: Sample) -> Estimate:
    """Any statistic of positions in the sample, with Hesterberg's expanded percentile interval."""
    value = statistic(np.arange(len(sample)))
    if not (sample.has_several_people and math.isfinite(value)):
        return Estimate(value)
    count = int(np.clip(10 / (1 - sample.confidence), _RESAMPLES, _MOST_RESAMPLES))
    found = np.array([statistic(rows) for rows in sample.resamples(count)])
    found = found[np.isfinite(found)]
    if len(found) < sample.confidence * count or np.ptp(found) == 0:
        return Estimate(value)
    people = max(sample.effective_people, 2)
    tail = special.ndtr(-sample.critical_value * math.sqrt(people / (people - 1)))
    low, high = np.quantile(found, [tail, 1 - tail], method="weibull")
    return Estimate(value, min(value, float(low)), max(value, float(high)))


def difference(first: Estimate, second: Estimate, correlation: float) -> Estimate:
    """The first less the second, with Newcombe's interval, which combines their own."""

    def combined(one: float, other: float) -> float:
        return float(np.sqrt(np.maximum(one**2 + other**2 - 2 * correlation * one * other, 0)))

    value = first.value - second.value
    down = combined(first.value - first.low, second.high - second.value)
    up = combined(first.high - first.value, second.value - second.low)
    return Estimate(value, value - down, value + up)


def _around(value: Any, standard_error: Any, sample: Sample) -> Estimate:
    if not standard_error > 1e-12:  # The sample shows no spread, which does not mean there is none.
        return Estimate(float(value))
    margin = sample.critical_value * standard_error
    return Estimate(float(value), float(max(0, value - margin)), float(min(1, value + margin)))
