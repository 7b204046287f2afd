"""The report's own metrics, and predicted beside observed by decile, for one sample."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_idp.evaluation import metrics
from tf_idp.evaluation.forecasts import Forecast
from tf_idp.evaluation.metrics import Array, Estimate
from tf_idp.evaluation.samples import Sample, correlation

_MOST_COLUMNS = 10


class Decile(NamedTuple):
    """The records in one tenth of the predictions. Ties stay together, so some may be missing.

    Attributes:
        column: The class, label or target. It is 0 if the model predicts one number.
        decile: From 1, for the lowest predictions, to 10.
        records: How many there are.
        predicted: Their mean prediction.
        observed: Their mean outcome, whose interval is from `low` to `high`.
    """

    column: int
    decile: int
    records: int
    predicted: float
    observed: float
    low: float
    high: float


def measure(whole: Forecast, sample: Sample, *, by_outcome: bool = False) -> dict[str, Estimate]:
    """`by_outcome` says that the outcome chose the sample, whose calibration then means nothing."""
    forecast, found = whole.of(sample.rows), {}
    width = forecast.observed.shape[1]
    for column in range(width):
        observed, predicted = forecast.observed[:, column], forecast.predicted[:, column]
        pair = _mean(predicted, sample, whole), _observed(observed, sample, whole)
        error = metrics.difference(*pair, correlation(sample, predicted, sample, observed))
        found[column_key("predicted", column, width)] = pair[0]
        found[column_key("observed", column, width)] = pair[1]
        found[column_key("mean_error", column, width)] = Estimate() if by_outcome else error
    found[forecast.score_name] = metrics.mean(forecast.scores, sample, least=0)
    errors = np.abs(forecast.predicted - forecast.observed)
    if forecast.task == "regression":
        return found | {
            "mae": metrics.mean(errors.mean(axis=1), sample, least=0),
            "r2": metrics.r_squared(forecast.observed, forecast.predicted, sample),
        }
    over_columns = np.sum if forecast.task == "multiclass" else np.mean
    found["brier"] = metrics.mean(over_columns(errors**2, axis=1), sample, least=0)
    return found | (_decisions(forecast, sample, by_outcome) if whole.has_hard_labels else {})


def column_key(metric: str, column: int, width: int) -> str:
    return metric if width == 1 else f"{metric}_{column}"


def shown_columns(whole: Forecast, sample: Sample) -> list[int]:
    """All classes, labels or targets; of many, those whose mean prediction is furthest off."""
    errors = np.abs(sample.average((whole.predicted - whole.observed)[sample.rows]))
    return sorted(np.argsort(-errors, kind="stable")[:_MOST_COLUMNS].tolist())


def deciles(whole: Forecast, sample: Sample, columns: Sequence[int]) -> tuple[Decile, ...]:
    found = []
    for column in columns:
        observed, predicted = (
            each[sample.rows, column] for each in (whole.observed, whole.predicted)
        )
        if not np.isfinite(predicted).all():
            continue
        below = metrics.share_below(np.unique(predicted, return_inverse=True)[1], sample.shares)
        numbers = np.minimum((10 * below + 1e-9).astype(int), 9) + 1
        for number in np.unique(numbers).tolist():
            chosen = numbers == number
            part = sample.where(chosen)
            expected = float(part.average(predicted[chosen]))
            outcome = _observed(observed[chosen], part, whole)
            found.append(Decile(column, number, len(part), expected, *outcome))
    return tuple(found)


def _decisions(forecast: Forecast, sample: Sample, by_outcome: bool) -> dict[str, Estimate]:
    hits, labels = forecast.hits, forecast.labels
    area = metrics.mean_auc(forecast.observed, forecast.predicted, sample)
    if labels is None:
        return {"accuracy": metrics.mean(hits, sample, 0, 1), "auc": area}
    sureness = forecast.probabilities.max(axis=1)
    error = Estimate() if by_outcome else metrics.calibration_error(hits, sureness, sample)
    return {
        "accuracy": metrics.proportion(hits, sample),
        "auc": area,
        "calibration_error": error,
        **{
            f"recall_{each}": metrics.proportion(hits[labels == each], sample.where(labels == each))
            for each in np.unique(labels)
        },
    }


def _mean(values: Array, sample: Sample, whole: Forecast) -> Estimate:
    limits = (-math.inf, math.inf) if whole.task == "regression" else (0, 1)
    return metrics.mean(values, sample, *limits)


def _observed(values: Array, sample: Sample, whole: Forecast) -> Estimate:
    if whole.has_hard_labels:
        return metrics.proportion(values, sample)
    return _mean(values, sample, whole)
