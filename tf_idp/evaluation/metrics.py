"""Estimates with confidence intervals, for the records of one group."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from tf_idp.privacy import arguments

Array = NDArray[Any]
_BINS, _RESAMPLES = 10, 200


class Estimate(NamedTuple):
    """A value and its confidence interval. NaN stands for what the records cannot tell."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def checked_confidence(confidence: object) -> float:
    wanted = "a number between 0 and 1, such as 0.95"
    return arguments.number("confidence", confidence, wanted, lambda v: 0 < v < 1)


def proportion(hits: Array, confidence: float) -> Estimate:
    """With Wilson's interval."""
    interval = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(confidence, "wilson")
    return Estimate(float(hits.mean()), float(interval.low), float(interval.high))


def mean(values: Array, confidence: float) -> Estimate:
    """With Student's interval."""
    if len(values) < 2 or not np.isfinite(values).all():
        return Estimate(float(values.mean()))
    value = float(values.mean())
    margin = float(stats.t.ppf((1 + confidence) / 2, len(values) - 1) * stats.sem(values))
    return Estimate(value, value - margin, value + margin)


def auc(labels: Array, probabilities: Array, confidence: float) -> Estimate:
    """The mean one-against-rest AUC of the classes that occur, with DeLong's interval."""
    classes = np.unique(labels)
    if len(classes) < 2 or not np.isfinite(probabilities).all():
        return Estimate()
    areas, influence = [], np.zeros(len(labels))
    for each in classes:
        scores, positive = probabilities[:, each], labels == each
        ranks = stats.rankdata(scores)
        # For each record, the share of the other side that is on the right side of it.
        above = (ranks[positive] - stats.rankdata(scores[positive])) / (~positive).sum()
        below = 1 - (ranks[~positive] - stats.rankdata(scores[~positive])) / positive.sum()
        areas.append(above.mean())
        influence[positive] += (above - areas[-1]) / len(above)
        influence[~positive] += (below - areas[-1]) / len(below)
    return _around(np.mean(areas), np.linalg.norm(influence) / len(classes), confidence)


def calibration_error(labels: Array, probabilities: Array, confidence: float) -> Estimate:
    """The expected calibration error of the top class over ten bins, with a bootstrap interval."""
    if not np.isfinite(probabilities).all():
        return Estimate()
    sure = probabilities.max(axis=1)
    excess = sure - (probabilities.argmax(axis=1) == labels)
    bins = np.minimum((sure * _BINS).astype(int), _BINS - 1)

    def error(rows: Array) -> float:
        return float(np.abs(np.bincount(bins[rows], excess[rows])).sum() / len(rows))

    rng, count = np.random.default_rng(0), len(labels)
    spread = np.std([error(rng.integers(0, count, count)) for _ in range(_RESAMPLES)])
    return _around(error(np.arange(count)), spread, confidence)


def difference(larger: Estimate, smaller: Estimate) -> Estimate:
    """With Newcombe's interval, which combines those of two independent estimates."""
    value = larger.value - smaller.value
    down = math.hypot(larger.value - larger.low, smaller.high - smaller.value)
    up = math.hypot(larger.high - larger.value, smaller.value - smaller.low)
    return Estimate(value, value - down, value + up)


def _around(value: Any, standard_error: Any, confidence: float) -> Estimate:
    if standard_error < 1e-12:  # The sample shows no spread, which does not mean there is none.
        return Estimate(float(value))
    margin = stats.norm.ppf((1 + confidence) / 2) * standard_error
    return Estimate(float(value), float(max(0, value - margin)), float(min(1, value + margin)))
